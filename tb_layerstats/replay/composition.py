"""Several views side by side in one figure, at one snapshot after another."""

import io
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from matplotlib.artist import Artist
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from tb_layerstats.replay import views
from tb_layerstats.replay.layout import Snapshot
from tb_layerstats.replay.names import Wanted
from tb_layerstats.replay.scene import Scene, Unfit
from tb_layerstats.replay.views import base

_PANEL = (4.0, 3.7)
_HEADER, _LEGEND_ROW, _EDGE = 0.54, 0.24, 0.16
"""In inches, as is `_PANEL`."""
_ACCENT = "#f57c00"


class _Figure(Figure):
    def _repr_png_(self) -> bytes:
        """A notebook shows it even where pyplot was never imported."""
        file = io.BytesIO()
        self.savefig(file, format="png")
        return file.getvalue()


class Composition:
    """Make it while the stage is in use, with the last snapshot loaded. Drawing needs no model."""

    def __init__(
        self,
        scene: Scene,
        wanted: Sequence[Wanted],
        steps: Sequence[int],
        columns: int | None,
        progress: Callable[[float], None],
    ) -> None:
        self._views = [_make(scene, each) for each in wanted]
        for view in self._views:
            view.prepare()
        self.snapshots: list[Snapshot] = []
        for snapshot in scene.stage.visit(steps):
            for view in self._views:
                view.collect(snapshot)
            self.snapshots.append(snapshot)
            progress(len(self.snapshots) / len(steps))
        if not self.snapshots:
            raise ValueError(f"The snapshot of step {steps[0]} is damaged. Choose another step.")
        self._last_step = max(scene.stage.snapshots) if scene.stage.archive else None
        self._lay_out(columns)

    def show(self, frame: int) -> list[Artist]:
        """Adds one snapshot to the figure, and returns what it added."""
        drawn = self._header(self.snapshots[frame])
        for view, ax in zip(self._views, self._axes, strict=True):
            drawn += view.draw(ax, frame)
        for artist in drawn:
            artist.set_in_layout(False)
        return drawn

    def render(self, frames: Sequence[int], dpi: float) -> Iterator[np.ndarray]:
        """RGB pictures. What all frames share is drawn once, which also holds it still."""
        self.figure.set_dpi(dpi)
        canvas = FigureCanvasAgg(self.figure)
        canvas.draw()
        self.figure.set_layout_engine("none")
        background = canvas.copy_from_bbox(self.figure.bbox)
        spines = [spine for ax in self._axes for spine in ax.spines.values()]
        for frame in frames:
            drawn = self.show(frame)
            canvas.restore_region(background)
            for artist in sorted([*drawn, *spines], key=Artist.get_zorder):
                self.figure.draw_artist(artist)
            for artist in drawn:
                artist.remove()
            yield np.array(canvas.buffer_rgba())[..., :3]

    def _lay_out(self, columns: int | None) -> None:
        count = len(self._views)
        rows = math.ceil(count / (columns or (3 if count in (5, 6, 9) else 4)))
        columns = min(columns or math.ceil(count / rows), count)
        width = columns * _PANEL[0] + 2 * _EDGE
        classes = max((view.classes for view in self._views), key=len)
        # The legend goes beside the step if there is room, and else below it.
        beside = 0.86 * len(classes) + 2.8 < width
        across = len(classes) if beside else min(len(classes), int(width / 0.85))
        header = _HEADER + (
            0 if beside or not classes else math.ceil(len(classes) / across) * _LEGEND_ROW
        )
        header = header if classes or self._last_step is not None else _EDGE / 2
        lines = [self._views[start : start + columns] for start in range(0, count, columns)]
        body = sum(_PANEL[1] + max(view.footroom for view in line) for line in lines)
        height = body + header + _EDGE / 2
        self._size = width, height
        self.figure = _Figure(figsize=self._size, facecolor=tuple(base.paper()))
        rect = (_EDGE / 2 / width, _EDGE / 2 / height, 1 - _EDGE / width, body / height)
        self.figure.set_layout_engine("constrained", rect=rect, w_pad=0.12, h_pad=0.13)
        grid = self.figure.add_gridspec(rows, columns)
        self._axes = [self.figure.add_subplot(grid[index]) for index in range(count)]
        for view, ax in zip(self._views, self._axes, strict=True):
            view.lay_out(ax, [other for other in self._views if type(other) is type(view)])
            ax.set_autoscale_on(False)
        self.figure.align_ylabels()
        if header >= _HEADER:
            self._rule(1, base.ink(0.12))
        if classes:
            self._legend(classes, across, beside)

    def _header(self, snapshot: Snapshot) -> list[Artist]:
        if self._last_step is None:
            return []
        if not snapshot.step:
            moment = "Step 0, before training"
        elif snapshot.epoch and not snapshot.epoch_step:
            moment = f"Step {snapshot.step:,}, after epoch {snapshot.epoch:,}"
        else:
            moment = f"Step {snapshot.step:,}"
        text = self.figure.text(
            *self._at(0, 0.31), moment, size=11, color=base.ink(0.9), va="baseline"
        )
        return [text, self._rule(snapshot.step / (self._last_step or 1), _ACCENT)]

    def _rule(self, share: float, color: object) -> Artist:
        """The line under the header, which fills as training goes on."""
        ends = np.array([self._at(0, 0.44), self._at(share, 0.44)])
        line = Line2D(*ends.T, color=color, linewidth=2, solid_capstyle="butt")  # type: ignore[arg-type]
        return self.figure.add_artist(line)

    def _legend(self, classes: Sequence[int], across: int, beside: bool) -> None:
        colors = base.class_colors(len(classes))
        rows = math.ceil(len(classes) / across)
        across = math.ceil(len(classes) / rows)
        order = sorted(classes, key=lambda label: label % across)  # matplotlib fills columns first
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


def _make(scene: Scene, wanted: Wanted) -> base.View:
    try:
        return views.BY_NAME[wanted.name](scene, wanted.argument)
    except Unfit as reason:
        fitting = ", ".join(name for name in views.BY_NAME if _fits(scene, name)) or "none"
        raise ValueError(
            f"The view {str(wanted)!r} does not fit this model: {reason}. "
            f"The views that fit: {fitting}."
        ) from None


def _fits(scene: Scene, name: str) -> bool:
    try:
        views.BY_NAME[name](scene, "")
    except Unfit:
        return False
    return True
