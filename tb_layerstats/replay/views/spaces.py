"""The examples in the space of the inputs, and in that of a layer."""

import contextlib
import math
from typing import NamedTuple

import contourpy
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection
from matplotlib.colors import Normalize

from tb_layerstats.backends.keras.engines.choice import engine
from tb_layerstats.backends.keras.primitives import primitives
from tb_layerstats.backends.keras.probe.chunked import ChunkedProbe
from tb_layerstats.backends.keras.probe.examples import TensorExamples
from tb_layerstats.core.calls import Output
from tb_layerstats.core.options import Options
from tb_layerstats.figures import style
from tb_layerstats.replay.predictions import Predictions, all_predictions, named_predictions
from tb_layerstats.replay.projection import Projection
from tb_layerstats.replay.stage import Stage, Unfit, gather, output_name, quoted
from tb_layerstats.replay.views import base

SIDE = 145
"""The number of points along each axis of the input grid."""
_MARGIN = 0.08
_GRID_STRIDE = (SIDE - 1) // 12
_GRID_ROOM = 0.3
_TINT = 0.32
_Regions = tuple[np.ndarray, list[np.ndarray]]
"""The colour of each point of the grid, and the lines between the classes."""


class _InputGrid:
    """A grid over the inputs of a model that has two."""

    def __init__(self, stage: Stage, probe: ChunkedProbe) -> None:
        chunks = [primitives().nest.flatten(chunk.x) for chunk in probe.chunks()]
        leaves = chunks[0]
        if not all(isinstance(leaf, np.ndarray) and leaf.dtype.kind in "iuf" for leaf in leaves):
            raise Unfit("it needs a model with two numbers as its input")
        widths = [leaf[0].size for leaf in leaves]
        if sum(widths) != 2:
            raise Unfit(f"it needs a model with two inputs, and this one has {sum(widths):,}")
        self.points = np.vstack([np.hstack([a.reshape(len(a), -1) for a in c]) for c in chunks])
        """The two inputs of each example."""
        finite = self.points[np.isfinite(self.points).all(axis=1)].astype(np.float64)
        if not len(finite):
            raise Unfit("the examples' inputs are not finite")
        margins = _MARGIN * np.where((spans := np.ptp(finite, axis=0)) > 0, spans, 1)
        low, high = finite.min(axis=0) - margins, finite.max(axis=0) + margins
        self.x, self.y = np.linspace(low, high, SIDE).T
        self.inputs = np.stack(np.meshgrid(self.x, self.y), axis=-1)
        columns = np.split(self.inputs.reshape(-1, 2), np.cumsum(widths)[:-1], axis=1)
        parts = [
            part.reshape(-1, *leaf.shape[1:]).astype(leaf.dtype if leaf.dtype.kind == "f" else "f4")
            for part, leaf in zip(columns, leaves, strict=True)
        ]
        grid = TensorExamples(SIDE**2)
        grid.add((primitives().nest.pack_sequence_as(probe.examples.batches[0].x, parts),))
        self.probe = engine().call_probe(stage.network, probe.root, grid, Options(SIDE**2))
        if self.probe.size != SIDE**2:
            raise Unfit(f"the model takes only batches of {self.probe.fixed_size}")

    @classmethod
    def of(cls, stage: Stage, probe: ChunkedProbe) -> "_InputGrid":
        return stage.shared((cls, probe), lambda: cls(stage, probe))

    def probabilities(self, source: Predictions) -> np.ndarray:
        [scores] = gather(self.probe, [source.head.output])
        return source.probabilities(scores).reshape(SIDE, SIDE, -1)


class Boundary(base.View[_Regions | None]):
    def __init__(self, stage: Stage, argument: str) -> None:
        super().__init__(stage, argument)
        reasons = []
        for source in named_predictions(stage, argument):
            try:
                self._grid = _InputGrid.of(stage, source.probe)
                if source.labels is None:
                    raise Unfit("it needs a classifier that gives each example one class")
            except Unfit as reason:
                reasons.append(reason)
                continue
            self._source, self._labels, self.classes = source, source.labels, _legend(source)
            return
        raise reasons[0]

    def collect(self) -> _Regions | None:
        shares = self._grid.probabilities(self._source)
        if not np.isfinite(shares).all():
            return None
        return _shading(shares), _borders(self._grid.inputs, shares)

    def lay_out(self, ax: Axes) -> None:
        title = f"Decision boundary{self.suffix}"
        base.label(ax, title, "The deeper the shade, the surer the model", "Input 1", "Input 2")
        ax.grid(False)
        ax.set(xlim=self._grid.x[[0, -1]], ylim=self._grid.y[[0, -1]])
        ax.locator_params(nbins=5)

    def draw(self, ax: Axes, frame: _Regions | None) -> list[Artist]:
        known, colors = self._labels >= 0, base.class_colors(self._source.classes)
        dots = _dots(ax, self._grid.points[known], colors[self._labels[known]])
        if frame is None:
            return [dots, base.notice(ax, "The predictions are NaN or Inf")]
        x, y = self._grid.x, self._grid.y
        dx, dy = (x[1] - x[0]) / 2, (y[1] - y[0]) / 2
        box = (x[0] - dx, x[-1] + dx, y[0] - dy, y[-1] + dy)
        shade = ax.imshow(frame[0], aspect="auto", origin="lower", extent=box)
        shade.set_interpolation("bilinear")
        return [dots, shade, _border_lines(ax, frame[1])]


class _Frame(NamedTuple):
    points: np.ndarray
    explained: float
    grid: list[np.ndarray]
    borders: list[np.ndarray]
    sheet: tuple[np.ndarray, np.ndarray] | None
    """Where the input plane lands, and its colours in the boundary view."""


class Features(base.View[_Frame]):
    def __init__(self, stage: Stage, argument: str) -> None:
        super().__init__(stage, argument)
        self._probe, self._output = _choose(stage, argument)
        self._width = math.prod(self._output.shape)
        self._projection = None
        if self._width > 2:
            self._projection = Projection(stage, self._probe, self._output)
        self._grid: _InputGrid | None = None
        with contextlib.suppress(Unfit):
            self._grid = _InputGrid.of(stage, self._probe)
        own = [each for each in all_predictions(stage) if each.probe is self._probe]
        self._source = own[0] if own else None
        self._scale: ScalarMappable | None = None
        self._colors = self._choose_colors()

    def prepare(self) -> None:
        if self._projection:
            self._projection.fit()

    def collect(self) -> _Frame:
        if self._projection:
            points, explained = self._projection.of_probe()
        else:
            points, explained = gather(self._probe, [self._output])[0].reshape(-1, 2), 1.0
        grid, lines, sheet = [], [], None
        if self._grid:
            reduce = self._projection.place if self._projection else np.array
            places = gather(self._grid.probe, [self._output], reduce)[0].reshape(SIDE, SIDE, 2)
            places = style.plottable(places.astype(np.float64))
            grid = list(np.vstack([places[::_GRID_STRIDE], places.swapaxes(0, 1)[::_GRID_STRIDE]]))
            # In a projection the boundary would seem to run through examples that it separates.
            if self._source and self._source.labels is not None and not self._projection:
                shares = self._grid.probabilities(self._source)
                lines = _borders(places, shares)
                if np.isfinite(places).all():
                    sheet = places[::2, ::2].copy(), _shading(shares[::2, ::2])
        return _Frame(points.astype(np.float64), explained, grid, lines, sheet)

    def lay_out(self, ax: Axes) -> None:
        title = f"Feature space{base.suffix(output_name(self._output))}"
        if self._projection:
            step = self._projection.step
            labels = [f"Principal component {n}" + f" of step {step:,}" * bool(step) for n in "12"]
            base.label(ax, title, "", *labels)
        else:
            bent = "The input grid, as the layer bends it"
            reading = bent if self._grid else "The examples, as the layer places them"
            base.label(ax, title, reading, "Unit 1", "Unit 2")
        ax.grid(not self._grid)
        spans = np.array([[self._span(frame, axis) for frame in self.frames] for axis in (0, 1)])
        ax.set_xlim(base.steady_limits(spans[0], outlying=8))
        ax.set_ylim(base.steady_limits(spans[1], outlying=8))
        ax.locator_params(nbins=5)
        if self._scale:
            bar = ax.figure.colorbar(self._scale, ax=ax, aspect=35, pad=0.02)
            bar.set_label("Target", size=9, color=base.ink(0.8))
            bar.ax.tick_params(color=base.ink(0.35), labelcolor=base.ink(0.7), labelsize=8.5)
            bar.ax.spines[:].set_visible(False)

    def draw(self, ax: Axes, frame: _Frame) -> list[Artist]:
        points, explained, grid, lines, sheet = frame
        drawn: list[Artist] = []
        if self._projection:
            share = f", {explained:.0%} of their variance" if math.isfinite(explained) else ""
            drawn.append(base.caption(ax, f"{self._width:,} units{share}"))
        if not np.isfinite(points).all(axis=1).any():
            return [*drawn, base.notice(ax, "The layer's output is NaN or Inf")]
        low, high = np.transpose([ax.get_xlim(), ax.get_ylim()])
        if ((points >= low) & (points <= high)).all(axis=1).mean() < 0.5:
            return [*drawn, base.notice(ax, "The layer's output is off the scale")]
        if sheet:
            x, y = np.moveaxis(sheet[0], -1, 0)
            drawn.append(ax.pcolormesh(x, y, sheet[1] / 255, shading="gouraud", rasterized=True))
        mesh = LineCollection(grid, colors=[(*base.ink(), 0.22)], linewidths=0.5, zorder=2)
        drawn += [ax.add_collection(mesh, autolim=False), _border_lines(ax, lines)]
        return [*drawn, _dots(ax, points, self._colors)]

    def _span(self, frame: _Frame, axis: int) -> tuple[float, float]:
        """Returns the range of the examples, and of the grid where it does not dwarf them."""
        values = frame.points[np.isfinite(frame.points[:, axis]), axis]
        if not len(values):
            return np.nan, np.nan
        room = _GRID_ROOM * np.ptp(values)
        grid = np.concatenate([frame.points, *frame.grid])[:, axis]
        grid = grid.clip(values.min() - room, values.max() + room)
        return np.nanmin(grid), np.nanmax(grid)

    def _choose_colors(self) -> np.ndarray:
        source = self._source
        if source and source.labels is not None:
            self.classes = _legend(source)
            colors = np.vstack([base.class_colors(source.classes), base.ink(0.4)])
            return np.asarray(colors[source.labels])
        if source and (targets := source.targets()) is not None:
            limits = base.steady_limits([np.nanmin(targets), np.nanmax(targets)], 0)
            self._scale = ScalarMappable(Normalize(*limits), style.ramp("plasma", 0.05, 0.88))
            return np.asarray(self._scale.to_rgba(targets))
        return np.array([base.ink(0.6)])


def _choose(stage: Stage, name: str) -> tuple[ChunkedProbe, Output]:
    """Without a name, takes the last hidden layer with two units, or else the last hidden one."""
    outputs = [(probe, output) for probe in stage.required_probes() for output in probe.outputs]
    usable = [(p, o) for p, o in outputs if min(o.shape, default=0) > 0 and math.prod(o.shape) > 1]
    need = "it needs a layer with a fixed number of units, at least two"
    if named := [pair for pair in outputs if output_name(pair[1]) == name]:
        if named[0] not in usable:
            raise Unfit(f"{need}: not {name!r}")
        return named[0]
    if not usable:
        raise Unfit(need)
    own = [(probe, output) for probe, output in usable if name in ("", probe.root.name)]
    if not own:
        names = quoted(output_name(output) for _, output in usable)
        raise Unfit(f"no layer is called {name!r}. There are: {names}")
    probe = own[0][0]
    final = {output.same_as for output in probe.outputs if output.is_output}
    order = [o for p, o in own if p is probe and o.key == o.same_as]
    hidden = [output for output in order if output.key not in final]
    # If the softmax is a layer of its own, the one before it holds logits and not features.
    if probe.outputs[-1].layer.kind in ("Softmax", "Activation") and len(hidden) > 1:
        hidden = [output for output in hidden if output is not probe.outputs[-2]]
    # A layer that only rescales the two inputs shows nothing that training changes.
    trained = {w.layer for w in stage.network.weights() if w.variable.trainable}
    first = next((i for i, output in enumerate(hidden) if output.layer.name in trained), 0)
    narrow = [output for output in hidden[first:] if math.prod(output.shape) == 2]
    return probe, (narrow or hidden or order)[-1]


def _legend(source: Predictions) -> list[int]:
    """Returns the classes, unless there are more than a legend can list."""
    return list(range(source.classes)) if source.classes <= base.NAMED_CLASSES else []


def _shading(grid: np.ndarray) -> np.ndarray:
    """Colours each point by its likeliest class, in bytes. A clearer lead gives a deeper shade."""
    colors = base.class_colors(grid.shape[-1])[grid.argmax(axis=-1)]
    lead = np.nan_to_num(np.diff(np.partition(grid, -2)[..., -2:])).clip(0, 1)
    return np.round(255 * base.faded(colors, _TINT * lead)).astype(np.uint8)


def _borders(places: np.ndarray, grid: np.ndarray) -> list[np.ndarray]:
    """Finds the lines along which the likeliest class changes, with the grid laid on `places`."""
    if not (np.isfinite(places).all() and np.isfinite(grid).all()):
        return []
    winner = grid.argmax(axis=-1)
    second, first = np.moveaxis(np.partition(grid, -2)[..., -2:], -1, 0)
    x, y = np.moveaxis(places, -1, 0)
    lines: list[np.ndarray] = []
    for label in np.unique(winner)[:-1]:  # The last one's border is drawn by its neighbours.
        lead = np.where(winner == label, first - second, grid[..., label] - first)
        contours = contourpy.contour_generator(x, y, lead, line_type="Separate")
        lines += [np.asarray(line, np.float32) for line in contours.lines(0)]
    return lines


def _border_lines(ax: Axes, lines: list[np.ndarray]) -> Artist:
    collection = LineCollection(lines, colors=[base.ink(0.85)], linewidths=1.2, zorder=5)
    return ax.add_collection(collection, autolim=False)


def _dots(ax: Axes, points: np.ndarray, colors: np.ndarray) -> Artist:
    size = float(np.clip(9000 / max(len(points), 1), 8, 24))
    x, y = style.plottable(points.astype(np.float64)).T
    return ax.scatter(x, y, size, colors, zorder=4, edgecolors=[base.ink(0)], linewidths=0.35)
