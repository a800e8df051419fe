"""The look that all figures of a run share."""

from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, to_rgba
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Text
from matplotlib.ticker import LogFormatterSciNotation
from matplotlib.typing import ColorType

from tb_layerstats.figures.text import MAX_LABEL, literal, shorten
from tb_layerstats.storage.record import Layer

GREY = "#808080"
LIGHT_SHADES, DARK_SHADES = (0.05, 0.85), (0.3, 1.0)
"""The stretch of viridis that layers take on a light ground, and on a dark one."""
Point = tuple[float, float]


def prepare(ax: Axes | None) -> Axes:
    if ax is None:
        ax = Figure(figsize=(6.4, 4), layout="constrained").add_subplot()
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(color=GREY, alpha=0.2, linewidth=0.5)
    ax.set_axisbelow(True)
    return ax


def layer_colors(layers: Sequence[Layer], ax: Axes) -> dict[str, ColorType]:
    """Colours layers by depth, as the dashboard does. The whole model takes the text colour."""
    *rgb, opacity = to_rgba(ax.get_facecolor())
    dark = opacity > 0 and np.mean(rgb) < 0.4
    shades = np.linspace(*(DARK_SHADES if dark else LIGHT_SHADES), len(layers))
    colors = matplotlib.colormaps["viridis"](shades)
    named = {layer.name: tuple(c) for layer, c in zip(layers, colors, strict=True)}
    return {"": matplotlib.rcParams["text.color"], **named}


def ramp(name: str, start: float, end: float) -> ListedColormap:
    """Part of a colour map. Viridis stands for depth, so other quantities take other maps."""
    return ListedColormap(matplotlib.colormaps[name](np.linspace(start, end, 256)))


def colorbar(ax: Axes, shades: ScalarMappable, label: str, extend: str = "neither") -> Axes:
    """Adds a colour scale beside `ax`, and returns the scale's own axes."""
    bar = ax.figure.colorbar(shades, ax=ax, extend=extend, pad=0.02)
    bar.outline.set_visible(False)
    literal(bar.ax.yaxis.label, label)
    return bar.ax


def note(ax: Axes, text: str, at: Point, offset: Point, **look: Any) -> Text:
    """Writes small grey text, `offset` points away from `at`, which is in shares of the axes."""
    usual: dict[str, Any] = {"xycoords": "axes fraction", "fontsize": "x-small", "color": GREY}
    return literal(ax.annotate(text, at, offset, textcoords="offset points", **usual | look))


def step_axis(ax: Axes, steps: np.ndarray) -> None:
    """A long run gets a logarithmic axis, or its early measurements would fall on one spot."""
    positive = steps[steps > 0]
    if not len(positive) or positive[-1] < 100 * positive[0]:
        return linear_step_axis(ax)
    if len(positive) == len(steps):
        ax.set_xscale("log")
    else:
        ax.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(positive[0])), linscale=0.5)
        ax.set_xlim(0, 1.2 * positive[-1])
    ax.set_xlabel("Training step")


def linear_step_axis(ax: Axes) -> None:
    ax.locator_params(axis="x", integer=True, nbins=5, min_n_ticks=1)
    ax.xaxis.set_major_formatter("{x:,.0f}")
    ax.set_xlabel("Training step")


def plottable(values: np.ndarray) -> np.ndarray:
    """Leaves out sizes at which matplotlib's own axis arithmetic overflows."""
    return np.where(np.abs(values) < 1e100, values, np.nan)


def wants_log(values: np.ndarray) -> bool:
    """Whether the values are sizes that span more than a decade and a half."""
    finite = values[np.isfinite(values)]
    positive = finite[finite > 0]
    return bool(len(positive) and finite.min() >= 0 and positive.max() / 30 > positive.min())


def log_axis(ax: Axes) -> None:
    """Makes the y axis logarithmic. Zeros become gaps in the lines."""
    ax.set_yscale("log", nonpositive="mask")
    plain_log_ticks(ax)


def plain_log_ticks(ax: Axes) -> None:
    ax.yaxis.set_major_formatter(_PlainWhenNarrow())
    ax.yaxis.set_minor_formatter(_PlainWhenNarrow())


class _PlainWhenNarrow(LogFormatterSciNotation):
    """Writes 0.6 in place of 6 × 10⁻¹, where all of the axis has everyday sizes."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        label = super().__call__(x, pos)
        low, high = self.axis.get_view_interval() if self.axis else (0, 0)
        return f"{x:g}" if label and low > 1e-3 and high < 1e4 else label


def legend(
    ax: Axes,
    entries: Sequence[tuple[Line2D, str]],
    title: str | None = None,
    most_letters: int = MAX_LABEL,
) -> None:
    """Puts the legend beside the axes, where it hides no data."""
    # The names go in afterwards, because matplotlib drops a label that starts with an underscore.
    box = ax.legend(
        [line for line, _ in entries],
        ["-"] * len(entries),
        title=title,
        loc="upper left",
        bbox_to_anchor=(1.01, 1),
        borderaxespad=0,
        frameon=False,
        fontsize="small",
        title_fontsize="small",
        alignment="left",
        handlelength=1.6,
    )
    for artist, (_, name) in zip(box.get_texts(), entries, strict=True):
        literal(artist, shorten(name, most_letters))
