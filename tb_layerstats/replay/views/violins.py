"""Violins by layer: of weights, pre-activations, activations and gradients."""

import abc
import math
from collections.abc import Callable, Container, Sequence

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.typing import ColorType

from tb_layerstats.core.model import Key
from tb_layerstats.figures import style
from tb_layerstats.figures.selection import thin
from tb_layerstats.figures.text import drawable, literal
from tb_layerstats.replay.preactivations import PreactivationPass
from tb_layerstats.replay.stage import Stage, Unfit, gather, quoted
from tb_layerstats.replay.views import base
from tb_layerstats.selection import Selection, matches
from tb_layerstats.storage.record import Layer

MOST_VIOLINS = 12
QUANTILES = 1001
_TAIL = QUANTILES // 20
_SAMPLE = 200_000
_HALF_WIDTH = 0.42
_DECADES = 5


class _Violins(base.View[list[np.ndarray | None]]):
    """A frame keeps `QUANTILES` of each tensor, from the least value to the greatest."""

    _title: str
    _quantity: str
    _line: str

    def __init__(self, stage: Stage, pattern: str, usual: Sequence[Key], every: Sequence[Key]):
        super().__init__(stage, pattern)
        keys = list(usual)
        if pattern:
            keys = [key for key in usual if matches(pattern, *key)]
            keys = keys or [key for key in every if matches(pattern, *key)]
        if not keys:
            names = quoted(layer for layer, _ in every)
            raise Unfit(f"{pattern!r} matches no layer with {self._title.lower()}: {names}")
        tensors = [output.key for probe in stage.probes for output in probe.outputs]
        tensors += [(weight.layer, weight.name) for weight in stage.network.weights()]
        selection = Selection(stage.manifest["include"], stage.manifest["exclude"])
        recorded = {layer for layer, name in tensors if selection.selects(layer, name)}
        place = {name: index for index, name in enumerate(stage.instrument.layers())}
        self._recorded = [name for name in place if name in recorded]
        keys.sort(key=lambda key: place.get(key[0], len(place)))
        self._available = len(keys)
        self._keys = thin(keys, MOST_VIOLINS)
        self._names = _short_names(self._keys)
        if (longest := max(map(len, self._names))) * len(self._keys) > 42:  # They will slant.
            self.footroom = 0.042 * longest

    @abc.abstractmethod
    def _values(self) -> Sequence[np.ndarray | None]:
        """Returns the values for each of `_keys`, or None where there are none."""

    def collect(self) -> list[np.ndarray | None]:
        return [None if values is None else _quantiles(values) for values in self._values()]

    def lay_out(self, ax: Axes) -> None:
        count = len(self._keys)
        some = f" ({count} of {self._available}, evenly spaced)" * (count < self._available)
        base.label(ax, self._title + self.suffix, self._line, f"Layer{some}", self._quantity)
        ax.grid(False, axis="x")
        ax.set_xlim(-0.6, count - 0.4)
        ax.set_xticks(range(count), [drawable(name)[0] for name in self._names])
        for label, name in zip(ax.get_xticklabels(), self._names, strict=True):
            literal(label, name)
            if self.footroom:
                label.set(rotation=40, ha="right", rotation_mode="anchor")
        ax.tick_params(axis="x", length=0, pad=5)
        # Panels of one kind are there to be compared, so they share a scale.
        _scale(ax, [frame for view in self.peers for frame in view.frames])
        # A run's layers have the dashboard's colours. Without a run, each model gets the whole
        # range, so that models can be compared.
        colors: dict[str, ColorType] = {}
        for key in [""] if self.stage.reader else self.stage.network.models:
            own = [name for name in self._recorded if not key or f"{name}/".startswith(f"{key}/")]
            colors |= style.layer_colors([Layer(name) for name in own], ax)
        self._colors = [colors.get(layer, style.GREY) for layer, _ in self._keys]

    def draw(self, ax: Axes, frame: list[np.ndarray | None]) -> list[Artist]:
        drawn: list[Artist] = []
        low, high = ax.get_ylim()
        for place, values in enumerate(frame):
            if values is None:
                word = "none"
            elif not len(values):
                word = "NaN or Inf"
            elif values[-_TAIL - 1] > 2 * high - low or values[_TAIL] < 2 * low - high:
                word = "off the scale"
            else:
                drawn += _violin(ax, place, values, self._colors[place])
                continue
            drawn.append(ax.text(place, 0.5, word, rotation=90, size=8.5, color=base.ink(0.62)))
            drawn[-1].set(transform=ax.get_xaxis_transform(), ha="center", va="center")
        return drawn


class Weights(_Violins):
    _title, _quantity, _line = "Weights", "Weight", "The dot is the median, the bar the quartiles"

    def __init__(self, stage: Stage, pattern: str, among: Container[int] | None = None) -> None:
        """`among` holds the keys of the variables to show where no pattern names others."""
        weights = [w for w in stage.network.weights() if "float" in str(w.variable.dtype)]
        if not weights:
            raise Unfit("the model has no weights")
        self._weights = {(weight.layer, weight.name): weight for weight in weights}
        usual = [weight for weight in weights if among is None or weight.key in among]
        # Initialisers differ in their kernels, so biases and scales are left out.
        kernels = [w for w in usual if len(w.variable.shape) > 1 and w.name != "bias"]
        keys = [(weight.layer, weight.name) for weight in kernels or usual]
        super().__init__(stage, pattern, keys, list(self._weights))

    def _values(self) -> Sequence[np.ndarray | None]:
        return [self._weights[key].on_host() for key in self._keys]


class Gradients(Weights):
    _title, _quantity = "Gradients", "Gradient"

    def __init__(self, stage: Stage, pattern: str) -> None:
        stage.required_probes()
        if not (trained := stage.at_rest().gradients().sums):
            raise Unfit("it needs a Keras model with trainable weights")
        super().__init__(stage, pattern, trained)
        of = "the loss" if stage.at_rest().uses_loss else "a random projection"
        self._line = f"Of {of}, at fixed weights"

    def _values(self) -> Sequence[np.ndarray | None]:
        found = self.stage.at_rest().gradients().sums
        keys = [self._weights[key].key for key in self._keys]
        sums = [found[key]() if key in found else None for key in keys]
        return [None if each is None else each.total / each.count for each in sums]


class Activations(_Violins):
    _title, _quantity, _line = "Activations", "Activation", "What each layer puts out"

    def __init__(self, stage: Stage, pattern: str) -> None:
        self._outputs = {o.key: (p, o) for p in stage.required_probes() for o in p.outputs}
        if not self._outputs:
            raise Unfit("no layer has a floating-point output")
        own = [output for _, output in self._outputs.values() if output.same_as == output.key]
        weighted = {weight.layer for weight in stage.network.weights()}
        active = [o.key for o in own if o.activation or o.is_output]
        usual = [o.key for o in own if o.key in active or o.layer.name.split("#")[0] in weighted]
        usual = active if len(usual) > MOST_VIOLINS and len(active) > 1 else usual
        super().__init__(stage, pattern, usual or list(self._outputs), list(self._outputs))

    def _values(self) -> Sequence[np.ndarray | None]:
        found: dict[Key, np.ndarray] = {}
        for probe in self.stage.probes:
            if own := [o for p, o in map(self._outputs.__getitem__, self._keys) if p is probe]:
                values = gather(probe, own, _thinning(probe.size))
                found |= zip((output.key for output in own), values, strict=True)
        return [found[key] for key in self._keys]


class Preactivations(_Violins):
    _title, _quantity = "Pre-activations", "Pre-activation"
    _line = "What goes into each activation function"

    def __init__(self, stage: Stage, pattern: str) -> None:
        passes = [PreactivationPass(stage.network, probe, ()) for probe in stage.required_probes()]
        keys = list(dict.fromkeys((name, "output") for each in passes for name in each.layers))
        if not keys:
            raise Unfit("no layer applies an activation function outside a recurrent loop")
        super().__init__(stage, pattern, keys, keys)

    def prepare(self) -> None:
        wanted = {layer for layer, _ in self._keys}
        self._passes = [PreactivationPass(self.stage.network, p, wanted) for p in self.stage.probes]

    def _values(self) -> Sequence[np.ndarray | None]:
        found: dict[str, np.ndarray] = {}
        for each in self._passes:
            found |= each.gather(_thinning(each.probe.size))
        return [found[layer] for layer, _ in self._keys]


def _short_names(keys: Sequence[Key]) -> list[str]:
    """Leaves out the enclosing layers that all share, and a tensor's name where it is obvious."""
    layers = [layer for layer, _ in keys]
    paths = [
        [*layer.split("/"), *[name] * (layers.count(layer) > 1 or name == "bias")]
        for layer, name in keys
    ]
    while len(paths) > 1 and all(len(path) > 1 and path[0] == paths[0][0] for path in paths):
        paths = [path[1:] for path in paths]
    return [base.abbreviate("/".join(path), 20) for path in paths]


def _thinning(examples: int) -> Callable[[np.ndarray], np.ndarray]:
    """Takes each chunk's part of a sample of about `_SAMPLE` values."""
    return lambda value: _sample(value, math.ceil(_SAMPLE * min(len(value) / examples, 1)))


def _sample(value: np.ndarray, count: int) -> np.ndarray:
    flat = value.ravel()
    if len(flat) <= count:
        return flat.copy()
    return np.asarray(flat[np.random.default_rng(0).integers(len(flat), size=count)])


def _quantiles(value: np.ndarray) -> np.ndarray:
    """The result is empty if no value is finite."""
    values = style.plottable(_sample(np.asarray(value), 2 * _SAMPLE).astype(np.float64))
    values = np.sort(values[np.isfinite(values)])
    if not len(values):
        return values
    ranks = np.minimum(np.arange(QUANTILES) * len(values) // (QUANTILES - 1), len(values) - 1)
    return np.asarray(values[ranks])


def _scale(ax: Axes, frames: Sequence[Sequence[np.ndarray | None]]) -> None:
    """Makes the axis logarithmic on both sides of zero if a linear one would flatten violins."""
    tensors = [kept for f in frames if (kept := [v for v in f if v is not None and len(v)])]
    ranges = [(min(v[0] for v in frame), max(v[-1] for v in frame)) for frame in tensors]
    low, high = base.steady_limits(ranges)
    sizes = np.array([max(-v[_TAIL], v[-_TAIL - 1]) for frame in tensors for v in frame])
    sizes = sizes[sizes > 0]
    if not len(sizes) or np.quantile(sizes, 0.2) * 25 > max(-low, high):
        ax.set_ylim(low, high)
        ax.locator_params(axis="y", nbins=6)
        return
    reach = max(max(-a, b) for a, b in ranges)
    top = math.ceil(math.log10(min(reach, 1e6 * max(-low, high))))
    bottom = int(np.clip(round(math.log10(np.quantile(sizes, 0.1))), top - 2 * _DECADES, top - 1))
    # Unlike "symlog" it has no kink, which would put false bulges into a violin.
    ax.set_yscale("asinh", linear_width=10.0**bottom / 2)
    powers = 10.0 ** np.arange(top, bottom - 1, -1 if top - bottom < _DECADES else -2)
    ticks = [*-powers, 0, *powers[::-1]]
    ax.set_yticks(ticks, [base.power(tick, bottom, top) for tick in ticks])
    ax.set_yticks([], minor=True)
    ax.yaxis.label.set_text(f"{ax.get_ylabel()} (log scale)")
    signed = min(a for a, _ in ranges) < 0
    limit = min(1.5 * reach, 10.0**top * 1.5)
    ax.set_ylim(-limit if signed else -(10.0**bottom) / 5, limit)


def _violin(ax: Axes, place: int, values: np.ndarray, color: ColorType) -> list[Artist]:
    """The width is the density of the values, from the least to the greatest.

    That holds on a logarithmic axis too: the density of logarithms would split a Gaussian in two.
    """
    scale = ax.yaxis.get_transform()
    limits = scale.transform(np.array(ax.get_ylim()))
    ends = scale.transform(values[[0, -1]]).clip(*limits)
    line = np.ptp(limits) / 300
    ends = ends if np.ptp(ends) > line else ends[0] + line * np.array([-0.5, 0.5])
    y = scale.inverted().transform(np.linspace(ends[0], ends[1], 200))
    low, middle, high = values[[QUANTILES // 4, QUANTILES // 2, 3 * QUANTILES // 4]]
    # The bandwidth follows Silverman's rule, but is never finer than the picture.
    spread = min(values.std(), np.ptp(np.quantile(values, [0.1, 0.9])) / 2.56)
    finest = scale.inverted().transform(np.array([2 * line]))[0]
    bandwidth = max(0.9 * spread * len(np.unique(values)) ** -0.2, finest, np.diff(y).min())
    density = np.exp(-0.5 * ((y[:, None] - values) / bandwidth) ** 2).sum(axis=1)
    slots = np.ptp(ax.get_xlim())
    half = _HALF_WIDTH * min(slots / 4, 1) * density / (density.max() or 1)
    fill = base.faded(to_rgb(color), 0.72)
    body = ax.fill_betweenx(y, place - half, place + half, fc=fill, ec=color, lw=0.8, zorder=2)
    bar = ax.plot([place] * 2, [low, high], color=base.ink(0.85), lw=1.8, solid_capstyle="butt")
    dot = ax.plot(place, middle, "o", ms=4, mfc=base.ink(0), mec=base.ink(0.85), mew=0.7)
    return [body, *bar, *dot]
