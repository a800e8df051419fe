"""Histograms by class: of the predicted probability, and of each example's loss."""

import functools

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from tb_layerstats.replay.predictions import named_predictions
from tb_layerstats.replay.stage import Stage, Unfit
from tb_layerstats.replay.views import base

BINS = 25
_OVERLAID = 2
"""More classes than this get a row each."""
_DECADES = 6


class _Histograms(base.View[np.ndarray]):
    """Counts are on a logarithmic scale, where the few hard examples show beside the many."""

    def __init__(self, stage: Stage, argument: str, by_prediction: bool) -> None:
        """With `by_prediction`, classes are told apart even where an example has several."""
        super().__init__(stage, argument)
        self._source = named_predictions(stage, argument)[0]
        groups = self._source.classes if by_prediction or self._source.labels is not None else 1
        self._groups = groups if groups <= base.NAMED_CLASSES else 1
        self._rows = self._groups > _OVERLAID
        self.classes = list(range(self._groups)) if 1 < self._groups <= _OVERLAID else []
        self._edges = np.linspace(0, 1, BINS + 1)

    def _count(self, labels: np.ndarray | None, values: np.ndarray) -> np.ndarray:
        """Counts by group and bin. Values beyond the edges go into the outer bins."""
        groups = np.zeros(len(values), int) if labels is None else labels.clip(max=self._groups - 1)
        kept = np.isfinite(values) & (groups >= 0)
        bins = np.searchsorted(self._edges[1:-1], values[kept], side="right")
        cells = np.bincount(groups[kept] * BINS + bins, minlength=self._groups * BINS)
        return cells.reshape(self._groups, BINS)

    def _lay_out_counts(self, ax: Axes, noun: str) -> None:
        self._most = max(1, int(np.max(self.frames)))
        ax.set_xlim(self._edges[0], self._edges[-1])
        if self._rows:
            ax.set_ylim(-0.025 * self._groups, self._groups)
            ax.set_ylabel("True class (counts on a log scale)")
            ax.set_yticks(np.arange(self._groups)[::-1] + 0.4, map(str, range(self._groups)))
            ax.tick_params(axis="y", length=0)
            ax.grid(False, axis="y")
            ax.spines["left"].set_visible(False)
            return
        ticks = np.outer(10 ** np.arange(10), (1, 3) if self._most < 1000 else (1,)).ravel()
        ticks = ticks[ticks <= self._most]
        ax.set(ylim=(0, 1.04), ylabel=f"{noun} (log scale)")
        ax.set_yticks(self._heights(ticks), [f"{tick:,}" for tick in ticks])
        ax.grid(False, axis="x")

    def _heights(self, counts: np.ndarray) -> np.ndarray:
        return np.asarray(np.log(np.maximum(2 * counts, 1)) / np.log(2 * self._most))

    def draw(self, ax: Axes, counts: np.ndarray) -> list[Artist]:
        if not counts.any():
            return [base.notice(ax, "The predictions are NaN or Inf")]
        colors = base.class_colors(self._groups) if self._groups > 1 else [base.ink(0.6)]
        drawn: list[Artist] = []
        for group, (row, color) in enumerate(zip(counts, colors, strict=True)):
            floor = self._groups - 1 - group if self._rows else 0
            tops = floor + self._heights(row) * (0.88 if self._rows else 1)
            stairs = functools.partial(ax.stairs, edges=self._edges, baseline=floor, color=color)
            outline = tops if self._rows else np.where(row > 0, tops, np.nan)
            drawn.append(stairs(tops, fill=True, alpha=0.4 if self._rows else 0.2, lw=0, zorder=2))
            drawn.append(stairs(outline, lw=1 if self._rows else 1.2, zorder=3))
        return drawn


class Probabilities(_Histograms):
    def __init__(self, stage: Stage, argument: str) -> None:
        super().__init__(stage, argument, by_prediction=True)
        if not self._source.classes:
            raise Unfit("it needs a classifier, and the targets are not classes")

    def collect(self) -> np.ndarray:
        return self._count(*self._source.classified(1 if self._source.classes == 2 else None))

    def lay_out(self, ax: Axes) -> None:
        if self._source.classes == 2:
            line, of = "Class 0 belongs on the left, class 1 on the right", "class 1"
        else:
            line, of = "Well-classified examples move to the right", "the true class"
        base.label(ax, f"Predicted probability{self.suffix}", line, f"Probability of {of}")
        noun = "Predictions" if self._source.labels is None else "Examples"
        self._lay_out_counts(ax, noun)
        ax.set_xticks(np.linspace(0, 1, 5), ["0", "0.25", "0.5", "0.75", "1"])


class ExampleLosses(_Histograms):
    def __init__(self, stage: Stage, argument: str) -> None:
        super().__init__(stage, argument, by_prediction=False)
        try:
            self._source.example_losses()
        except Unfit:
            raise
        except Exception as error:
            cause = " ".join(str(error).split())[:200]
            raise Unfit(f"the loss cannot be computed for each example ({cause})") from error

    def collect(self) -> np.ndarray:
        """Returns the losses, which `lay_out` counts once all frames have set the bins."""
        return self._source.example_losses()

    def lay_out(self, ax: Axes) -> None:
        line = "The hardest examples are on the right"
        base.label(ax, f"Loss of each example{self.suffix}", line, self._source.loss_name)
        finite = [kept for losses in self.frames if len(kept := losses[np.isfinite(losses)])]
        low, high = base.steady_limits([(each.min(), each.max()) for each in finite], 0)
        values = np.concatenate([*finite, [high]])
        if low < 0 or high <= 0:  # A cosine similarity, for one, is negative.
            self._edges = np.linspace(low, high, BINS + 1)
            ax.locator_params(axis="x", nbins=5)
        else:
            top = np.ceil(np.log10(high))
            bottom = np.clip(np.floor(np.log10(max(low, 1e-300))), top - _DECADES, top - 2)
            self._edges = np.logspace(bottom, top, BINS + 1)
            ax.set_xscale("log")
            powers = 10.0 ** np.arange(bottom, top + 1)
            labels = [base.power(power, bottom, top) for power in powers]
            labels[0] = "≤" * bool(values.min() < self._edges[0]) + labels[0]
            labels[-1] = "≥" * bool(values.max() > self._edges[-1]) + labels[-1]
            ax.set_xticks(powers, labels)
            ax.set_xticks([], minor=True)
        self.frames = [self._count(self._source.labels, losses) for losses in self.frames]
        self._lay_out_counts(ax, "Examples")
