"""What a view is, and the look that all of them share."""

import abc
import re
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.text import Text
from matplotlib.ticker import ScalarFormatter
from numpy.typing import ArrayLike

from tb_layerstats.figures import style
from tb_layerstats.figures.text import literal, shorten
from tb_layerstats.replay.stage import Stage

# Readers with any common colour-vision deficiency can tell Petroff's ten colours apart.
_CLASS_COLORS = (
    *("#3f90da", "#ffa90e", "#bd1f01", "#94a4a2", "#832db6"),
    *("#a96b59", "#e76300", "#b9ac70", "#717581", "#92dadd"),
)
NAMED_CLASSES = len(_CLASS_COLORS)
_RAISED = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
_Frame = TypeVar("_Frame")


class View(abc.ABC, Generic[_Frame]):
    """It is made with the last snapshot loaded, and raises `Unfit` if it does not fit the model."""

    classes: Sequence[int] = ()
    """The classes whose colours the figure's legend must explain."""
    footroom = 0.0
    """The inches that its tick labels need beyond the usual."""
    peers: Sequence["View"] = ()
    """The figure's views of the same type, this one among them."""

    def __init__(self, stage: Stage, argument: str) -> None:
        self.stage, self.suffix = stage, suffix(argument)
        self.frames: list[_Frame] = []
        """What `collect` has returned for each snapshot."""

    def prepare(self) -> None:
        """Does costly work, once all views are known to fit. It may load any snapshot."""

    @abc.abstractmethod
    def collect(self) -> _Frame:
        """Returns what one frame needs, while its snapshot's weights are in the models."""

    @abc.abstractmethod
    def lay_out(self, ax: Axes) -> None:
        """Draws what all frames share."""

    @abc.abstractmethod
    def draw(self, ax: Axes, frame: _Frame) -> list[Artist]:
        """Draws one of `frames`, and returns what it added."""


class _FullNumbers(ScalarFormatter):
    """Leaves out the common factor or offset, which would cover the panel's other text."""

    def __init__(self) -> None:
        super().__init__(useOffset=False)
        self.set_scientific(False)

    def format_ticks(self, values: list[float]) -> list[str]:
        if len(values) < 2 or 1e-3 <= max(map(abs, values)) < 1e5:
            return super().format_ticks(values)
        step = abs(values[1] - values[0])
        return [scientific(x, 5) if abs(x) > step / 2 else "0" for x in values]


def scientific(value: float, digits: int) -> str:
    mantissa, exponent = f"{value:.{digits - 1}e}".split("e")
    return f"{float(mantissa):g}e{int(exponent)}".replace("-", "−")


def abbreviate(name: str, limit: int) -> str:
    """Cuts its longest words short, since numbers and first letters are what tell names apart."""
    parts = re.split(r"([A-Za-z]+)", shorten(name, 10 * limit))
    while len("".join(parts)) > limit and len(parts) > 3:
        longest = max(range(1, len(parts), 2), key=lambda index: len(parts[index]))
        if len(parts[longest]) <= 3:
            break
        parts[longest] = parts[longest][:-1]
    return shorten("".join(parts), limit)


def ink(strength: float = 1.0) -> tuple[float, float, float]:
    """The text colour, faded towards the background. With a strength of 0 it is the background."""
    return tuple(faded(to_rgb(matplotlib.rcParams["text.color"]), strength))


def faded(color: ArrayLike, strength: float | np.ndarray) -> np.ndarray:
    name = matplotlib.rcParams["axes.facecolor"]
    background = np.array(to_rgb("white" if name == "none" else name))
    return background + strength * (np.asarray(color) - background)


def class_colors(count: int) -> np.ndarray:
    if count <= NAMED_CLASSES:
        return np.array([to_rgb(color) for color in _CLASS_COLORS[:count]])
    # Steps of the golden ratio keep neighbouring classes apart.
    return np.asarray(style.ramp("turbo", 0.08, 0.95)(np.arange(count) * 0.618 % 1))[:, :3]


def label(ax: Axes, title: str, line: str, xlabel: str = "", ylabel: str = "") -> None:
    """Styles a panel, and writes its title, the caption `line` and the labels of its axes."""
    style.prepare(ax)
    ax.spines[:].set(color=ink(0.35), linewidth=0.8)
    ax.tick_params(which="both", color=ink(0.35), labelcolor=ink(0.7), labelsize=8.5)
    ax.tick_params(length=3)
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter(_FullNumbers())
    heading = ax.set_title("-", loc="left", pad=20, size=11, weight="bold", color=ink(0.9))
    literal(heading, title)
    caption(ax, line)
    for artist, text in ((ax.xaxis.label, xlabel), (ax.yaxis.label, ylabel)):
        literal(artist, text).set(size=9, color=ink(0.8))


def caption(ax: Axes, line: str, left: float = 0) -> Text:
    """Writes one line under the title, on how to read the panel."""
    text = ax.annotate("", (0, 1), (left, 7), "axes fraction", "offset points", size=8.5)
    text.set(color=ink(0.62), in_layout=False)
    return literal(text, line)


def notice(ax: Axes, text: str) -> Text:
    """Writes a message in place of what cannot be drawn."""
    box = {"facecolor": ink(0), "edgecolor": ink(0.3), "boxstyle": "round,pad=0.5", "lw": 0.6}
    placing: dict[str, Any] = {"transform": ax.transAxes, "ha": "center", "va": "center"}
    return ax.text(0.5, 0.5, text, size=9, color=ink(0.8), bbox=box, zorder=9, **placing)


def steady_limits(
    ranges: Sequence[Sequence[float]] | np.ndarray, margin: float = 0.05, outlying: float = 50
) -> tuple[float, float]:
    """Covers each frame's (low, high), except those `outlying` times as far out as the median."""
    pairs = style.plottable(np.asarray(ranges, np.float64).reshape(-1, 2))
    pairs = pairs[np.isfinite(pairs).all(axis=1)]
    if not len(pairs):
        return -1.0, 1.0
    reach = np.abs(pairs).max(axis=1)
    usual = np.quantile(reach, 0.5, method="higher")
    pairs = pairs[reach <= outlying * usual] if usual else pairs
    low, high = pairs[:, 0].min(), pairs[:, 1].max()
    room = margin * (high - low) if high - low > 1e-9 * abs(high) else 0.1 * abs(high) or 1
    return float(low - room), float(high + room)


def suffix(argument: str) -> str:
    """Returns the end of the title of a view that was given an argument."""
    return f": {abbreviate(argument, 16)}" if argument else ""


def power(value: float, least: float, greatest: float) -> str:
    """Formats zero or a power of ten, for an axis with exponents from `least` to `greatest`."""
    if value == 0 or (least >= -3 and greatest <= 3):
        return f"{value:g}".replace("-", "−")
    exponent = str(round(np.log10(abs(value)))).translate(_RAISED)
    return f"{'−' * bool(value < 0)}10{exponent}"
