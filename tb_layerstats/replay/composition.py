"""Several views side by side in one figure, at one snapshot after another."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from matplotlib.artist import Artist
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.typing import ColorType

from tb_layerstats.backends.keras.snapshots.layout import Snapshot
from tb_layerstats.figures.png import figure_png
from tb_layerstats.replay.stage import Stage, Unfit
from tb_layerstats.replay.views import base, curves, histograms, spaces, violins

_VIEWS: dict[str, Callable[[Stage, str], base.View]] = {
    "boundary": spaces.Boundary,
    "features": spaces.Features,
    "probabilities": histograms.Probabilities,
    "example_losses": histograms.ExampleLosses,
    "loss": curves.Loss,
    "metric": curves.Metric,
    "weights": violins.Weights,
    "preactivations": violins.Preactivations,
    "activations": violins.Activations,
    "gradients": violins.Gradients,
}
_PANEL = (4.0, 3.7)
_HEADER, _LEGEND_ROW, _EDGE = 0.54, 0.24, 0.16
"""These sizes, and those of a panel, are in inches."""
_ACCENT = "#f57c00"


class _Figure(Figure):
    def _repr_png_(self) -> bytes:
        """A notebook shows it even where pyplot was never imported."""
        return figure_png(self)


class Composition:
    """Make it while the stage is in use, with the last snapshot loaded. Drawing needs no model."""

    def __init__(
        self,
        stage: Stage,
        requests: Sequence[tuple[str, str]],
        steps: Sequence[int],
        columns: int | None,
        progress: Callable[[float], object],
    ) -> None:
        self._views = [_make(stage, *request) for request in requests]
        for view in self._views:
            view.prepare()
        self.snapshots: list[Snapshot] = []
        for snapshot in stage.visit(steps):
            for view in self._views:
                view.frames.append(view.collect())
            self.snapshots.append(snapshot)
            progress(len(self.snapshots) / len(steps))
        if not self.snapshots:
            raise ValueError(f"The snapshot of step {steps[0]} is damaged. Choose another step.")
        self._last_step = max(stage.snapshots) if stage.reader else None
        self._lay_out(columns)

    def show(self, frame: int) -> list[Artist]:
        """Adds one snapshot to the figure, and returns what it added."""
        drawn = self._header(self.snapshots[frame])
        for view, ax in zip(self._views, self._axes, strict=True):
            drawn += view.draw(ax, view.frames[frame])
        for artist in drawn:
            artist.set_in_layout(False)
        return drawn

    def render(
        self, frames: Sequence[int], dpi: float, progress: Callable[[float], object]
    ) -> Iterator[np.ndarray]:
        """Yields RGB pictures. What all frames share is drawn once, so it cannot shift."""
        self.figure.set_dpi(dpi)
        canvas = FigureCanvasAgg(self.figure)
        canvas.draw()
        self.figure.set_layout_engine("none")
        background = canvas.copy_from_bbox(self.figure.bbox)
        spines = [spine for ax in self._axes for spine in ax.spines.values()]
        for done, frame in enumerate(frames, 1):
            drawn = self.show(frame)
            canvas.restore_region(background)
            for artist in sorted([*drawn, *spines], key=Artist.get_zorder):
                self.figure.draw_artist(artist)
            for artist in drawn:
                artist.remove()
            yield np.array(canvas.buffer_rgba())[..., :3]
            progress(done / len(frames))

    def _lay_out(self, columns: int | None) -> None:
        count = len(self._views)
        rows = math.ceil(count / (columns or (3 if count in (5, 6, 9) else 4)))
        columns = min(columns or math.ceil(count / rows), count)
        width = columns * _PANEL[0] + 2 * _EDGE
        classes = max((view.classes for view in self._views), key=len)
        # The legend goes beside the step if there is room, and else below it.
        beside = 0.86 * len(classes) + 2.8 < width
        across = len(classes) if beside else min(len(classes), int(width / 0.85))
        legend_rows = 0 if beside or not classes else math.ceil(len(classes) / across)
        header = _HEADER + legend_rows * _LEGEND_ROW
        header = header if classes or self._last_step is not None else _EDGE / 2
        lines = [self._views[start : start + columns] for start in range(0, count, columns)]
        body = sum(_PANEL[1] + max(view.footroom for view in line) for line in lines)
        height = body + header + _EDGE / 2
        self._size = width, height
        self.figure = _Figure(figsize=self._size, facecolor=base.ink(0))
        rect = (_EDGE / 2 / width, _EDGE / 2 / height, 1 - _EDGE / width, body / height)
        self.figure.set_layout_engine("constrained", rect=rect, w_pad=0.12, h_pad=0.13)
        grid = self.figure.add_gridspec(rows, columns)
        self._axes = [self.figure.add_subplot(grid[index]) for index in range(count)]
        for view, ax in zip(self._views, self._axes, strict=True):
            view.peers = [other for other in self._views if type(other) is type(view)]
            view.lay_out(ax)
            ax.set_autoscale_on(False)
        self.figure.align_ylabels()
        if header >= _HEADER:
            self._rule(1, base.ink(0.12))
        if classes:
            self._legend(classes, across, beside)

    def _header(self, snapshot: Snapshot) -> list[Artist]:
        if self._last_step is None:
            return []
        title = f"Step {snapshot.step:,}"
        if not snapshot.step:
            title += ", before training"
        elif snapshot.epoch and not snapshot.epoch_step:
            title += f", after epoch {snapshot.epoch:,}"
        text = self.figure.text(*self._at(0, 0.31), title, size=11, color=base.ink(0.9))
        return [text, self._rule(snapshot.step / (self._last_step or 1), _ACCENT)]

    def _rule(self, share: float, color: ColorType) -> Artist:
        """Draws the line under the header, which fills as training goes on."""
        ends = np.array([self._at(0, 0.44), self._at(share, 0.44)])
        line = Line2D(*ends.T, color=color, linewidth=2, solid_capstyle="butt")
        return self.figure.add_artist(line)

    def _legend(self, classes: Sequence[int], across: int, beside: bool) -> None:
        colors = base.class_colors(len(classes))
        rows = math.ceil(len(classes) / across)
        across = math.ceil(len(classes) / rows)
        order = sorted(classes, key=lambda label: label % across)  # Legends fill by column.
        self.figure.legend(
            [Line2D([], [], marker="o", ms=6, linestyle="", color=colors[c]) for c in order],
            [f"class {label}" for label in order],
            loc="center right" if beside else "upper left",
            bbox_to_anchor=self._at(1, 0.26) if beside else self._at(0, 0.56),
            ncols=across,
            frameon=False,
            fontsize=9,
            labelcolor=[base.ink(0.8)],
            borderpad=0,
            borderaxespad=0,
            handlelength=0.8,
            handletextpad=0.4,
            columnspacing=1.4,
        )

    def _at(self, share: float, depth: float) -> tuple[float, float]:
        """A point `share` of the way between the margins, and `depth` inches below the top."""
        width, height = self._size
        margin = _EDGE / 2 + 0.12
        return (margin + share * (width - 2 * margin)) / width, 1 - depth / height


def _make(stage: Stage, name: str, argument: str) -> base.View:
    try:
        return _VIEWS[name](stage, argument)
    except Unfit as reason:
        fitting = []
        for other, view in _VIEWS.items():
            with contextlib.suppress(Unfit):
                view(stage, "")
                fitting.append(other)
        request = f"{name}:{argument}" if argument else name
        raise ValueError(
            f"The view {request!r} does not fit this model: {reason}. "
            f"The views that fit: {', '.join(fitting) or 'none'}."
        ) from None
