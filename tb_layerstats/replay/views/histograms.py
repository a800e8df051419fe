"""Histograms by class: of the predicted probability, and of each example's loss."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter

from tb_layerstats.replay import predictions
from tb_layerstats.replay.layout import Snapshot
from tb_layerstats.replay.scene import Scene, Unfit
from tb_layerstats.replay.views import base

BINS = 25
_OVERLAID = 2
"""More classes than this get a row each."""
_DECADES = 6


class _Histograms(base.View):
    """Counts are on a logarithmic scale, where the few hard examples show beside the many."""

    _edges: np.ndarray

    def __init__(self, groups: int) -> None:
        self._groups = groups if groups <= base.NAMED_CLASSES else 1
        self._rows = self._groups > _OVERLAID
        self.classes = list(range(self._groups)) if 1 < self._groups <= _OVERLAID else []
        self._most = 1

    def _counts(self, frame: int) -> np.ndarray:
        """By group and bin."""
        raise NotImplementedError

    def _count(self, labels: np.ndarray | None, values: np.ndarray) -> np.ndarray:
        """Values beyond the edges go into the outer bins."""
        groups = np.zeros(len(values), int) if labels is None or self._groups == 1 else labels
        kept = np.isfinite(values) & (groups >= 0)
        bins = np.searchsorted(self._edges[1:-1], values[kept], side="right")
        cells = np.bincount(groups[kept] * BINS + bins, minlength=self._groups * BINS)
        return cells.reshape(self._groups, BINS)

    def _lay_out_counts(self, ax: Axes, frames: int, noun: str) -> None:
        self._most = max(1, *(int(self._counts(frame).max()) for frame in range(frames)))
        ax.set_xlim(self._edges[0], self._edges[-1])
        if self._rows:
            ax.set(
                ylim=(-0.025 * self._groups, self._groups),
                ylabel="True class (counts on a log scale)",
            )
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

    def draw(self, ax: Axes, frame: int) -> list[Artist]:
        counts = self._counts(frame)
        if not counts.any():
            return [base.notice(ax, "The predictions are NaN or Inf")]
        colors = base.class_colors(self._groups) if self._groups > 1 else [base.ink(0.6)]
        drawn: list[Artist] = []
        for group, (row, color) in enumerate(zip(counts, colors, strict=True)):
            floor = self._groups - 1 - group if self._rows else 0
            tops = floor + self._heights(row) * (0.88 if self._rows else 1)
            common: dict[str, Any] = {"edges": self._edges, "baseline": floor, "color": color}
            drawn.append(
                ax.stairs(
                    tops,
                    fill=True,
                    alpha=0.4 if self._rows else 0.2,
                    linewidth=0,
                    zorder=2,
                    **common,
                )
            )
            outline = tops if self._rows else np.where(row > 0, tops, np.nan)
            drawn.append(ax.stairs(outline, linewidth=1 if self._rows else 1.2, zorder=3, **common))
        return drawn


class Probabilities(_Histograms):
    def __init__(self, scene: Scene, argument: str) -> None:
        self._source = predictions.choose(scene, argument)[0]
        if not self._source.classes:
            raise Unfit("it needs a classifier, and the targets are not classes")
        super().__init__(self._source.classes)
        self._suffix = base.suffix(argument)
        self._edges = np.linspace(0, 1, BINS + 1)
        self._frames: list[np.ndarray] = []

    def collect(self, snapshot: Snapshot) -> None:
        column = 1 if self._source.classes == 2 else None
        self._frames.append(self._count(*self._source.classified(column)))

    def lay_out(self, ax: Axes, alike: Sequence[Any]) -> None:
        if self._source.classes == 2:
            line, of = "Class 0 belongs on the left, class 1 on the right", "class 1"
        else:
            line, of = "Well-classified examples move to the right", "the true class"
        base.dress(ax, f"Predicted probability{self._suffix}", line, f"Probability of {of}")
        noun = "Predictions" if self._source.labels is None else "Examples"
        self._lay_out_counts(ax, len(self._frames), noun)
        ax.set_xticks(np.linspace(0, 1, 5), ["0", "0.25", "0.5", "0.75", "1"])

    def _counts(self, frame: int) -> np.ndarray:
        return self._frames[frame]


class ExampleLosses(_Histograms):
    def __init__(self, scene: Scene, argument: str) -> None:
        self._source = source = predictions.choose(scene, argument)[0]
        try:
            source.example_losses()
        except Unfit:
            raise
        except Exception as error:
            cause = " ".join(str(error).split())[:200]
            raise Unfit(f"the loss cannot be computed for each example ({cause})") from error
        super().__init__(1 if source.labels is None else source.classes)
        self._suffix = base.suffix(argument)
        self._frames: list[np.ndarray] = []

    def collect(self, snapshot: Snapshot) -> None:
        self._frames.append(self._source.example_losses())

    def lay_out(self, ax: Axes, alike: Sequence[Any]) -> None:
        line = "The hardest examples are on the right"
        base.dress(ax, f"Loss of each example{self._suffix}", line, self._source.loss_name)
        finite = [kept for losses in self._frames if len(kept := losses[np.isfinite(losses)])]
        low, high = base.steady_limits([(each.min(), each.max()) for each in finite], 0)
        values = np.concatenate([*finite, [high]])
        if low < 0 or high <= 0:  # such as a cosine similarity
            self._edges = np.linspace(low, high, BINS + 1)
            ax.locator_params(axis="x", nbins=5)
        else:
            top = np.ceil(np.log10(high))
            bottom = np.clip(np.floor(np.log10(max(low, 1e-300))), top - _DECADES, top - 2)
            self._edges = np.logspace(bottom, top, BINS + 1)
            ax.set_xscale("log")
            ax.set_xticks(10.0 ** np.arange(bottom, top + 1))
            ax.set_xticks([], minor=True)
            signs = {bottom: "≤" * bool(values.min() < self._edges[0])}
            signs[top] = "≥" * bool(values.max() > self._edges[-1])
            ax.xaxis.set_major_formatter(
                FuncFormatter(
                    lambda x, _: signs.get(round(np.log10(x)), "") + base.power(x, bottom, top)
                )
            )
        self._lay_out_counts(ax, len(self._frames), "Examples")

    def _counts(self, frame: int) -> np.ndarray:
        return self._count(self._source.labels, self._frames[frame])
