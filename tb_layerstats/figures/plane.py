"""The information plane."""

from typing import Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import SymLogNorm
from matplotlib.lines import Line2D

from tb_layerstats.figures import style
from tb_layerstats.figures.selection import Plotted, Source, thin
from tb_layerstats.figures.text import shorten
from tb_layerstats.selection import Patterns
from tb_layerstats.stats.catalog import STATISTICS

_MAX_CHAINS = 100


def information_plane(
    logdir: Source,
    *,
    by: Literal["layer", "step"] = "layer",
    layers: Patterns = None,
    ax: Axes | None = None,
) -> Axes:
    """Draws I(T;Y) against I(X;T), with the estimator's name and its ceilings.

    Args:
        logdir: The directory of one run.
        by: "layer" draws each layer's path through training. "step" joins the layers at each
            measurement and colours them by step, as Shwartz-Ziv & Tishby (2017) do.
        layers: Patterns as for `include=`. By default, up to ten evenly spaced layers.
        ax: The axes to draw on and return. By default, those of a new figure.
    """
    if by not in ("layer", "step"):
        raise ValueError(f'by must be "layer" or "step"; got {by!r}.')
    shown = Plotted(logdir, ["info_ty"], layers)
    ax = style.prepare(ax)
    (_paths if by == "layer" else _chains)(ax, shown, *map(shown.table, ("info_xt", "info_ty")))
    _ceilings(ax, shown)
    estimators = shorten(", ".join(shown.history.estimators), 48)
    look = {"xycoords": ax.xaxis.label, "ha": "center", "va": "top", "fontsize": "small"}
    style.note(ax, estimators, (0.5, 0), (0, -2), **look)
    ax.set(xlabel=STATISTICS["info_xt"].axis_label, ylabel=STATISTICS["info_ty"].axis_label)
    return ax


def _paths(ax: Axes, shown: Plotted, x: np.ndarray, y: np.ndarray) -> None:
    colors = style.layer_colors(shown.history.layers, ax)
    entries = []
    for tensor, label, xs, ys in zip(shown.tensors, shown.labels(), x, y, strict=True):
        known, color = np.isfinite(xs + ys), colors.get(tensor.layer, style.GREY)
        xs, ys = xs[known], ys[known]
        entries.append((ax.plot(xs, ys, color=color, linewidth=1.3, label=label)[0], label))
        ax.scatter(xs[:1], ys[:1], 22, facecolors="none", edgecolors=color, zorder=3)
        ax.scatter(xs[-1:], ys[-1:], 28, color=color, zorder=4)
    for fill, label in (("none", "start"), (style.GREY, "end")):
        dot = Line2D([], [], linestyle="", marker="o", markersize=5, color=style.GREY, mfc=fill)
        entries.append((dot, label))
    style.legend(ax, entries, shown.title)


def _chains(ax: Axes, shown: Plotted, x: np.ndarray, y: np.ndarray) -> None:
    steps = shown.history.steps
    first = steps[steps > 0].min(initial=max(steps[-1], 1))
    norm = SymLogNorm(10 ** np.floor(np.log10(first)), 0.3, vmin=0, vmax=max(steps[-1], 1))
    shades = ScalarMappable(norm, style.ramp("plasma", 0.05, 0.88))
    for i in thin(range(len(steps)), _MAX_CHAINS):
        ax.plot(x[:, i], y[:, i], color=shades.to_rgba(steps[i]), linewidth=0.5, alpha=0.25)
    # The tables are transposed, so that later measurements lie on top of earlier ones.
    ax.scatter(x.T, y.T, 12, steps.repeat(len(x)), cmap=shades.cmap, norm=norm, lw=0, zorder=3)
    style.colorbar(ax, shades, "Training step")


def _ceilings(ax: Axes, shown: Plotted) -> None:
    """Draws dotted lines at log₂ N and H(Y), and says how many layers reach either."""
    size, entropy = (np.fmax.reduce(shown.history.get(s)) for s in ("probe_size", "label_entropy"))
    if size > 0:
        ax.axvline(np.log2(size), color=style.GREY, linestyle=":", linewidth=1)
        look = {"xycoords": ax.get_xaxis_transform(), "ha": "right", "va": "bottom"}
        style.note(ax, "log₂ N", (np.log2(size), 0), (-2, 2), **look)
    if entropy > 0:
        ax.axhline(entropy, color=style.GREY, linestyle=":", linewidth=1)
        style.note(ax, "H(Y)", (0, entropy), (3, 1), xycoords=ax.get_yaxis_transform(), va="bottom")
    flags = [shown.table(f"info_{axis}_at_ceiling") == 1 for axis in ("xt", "ty")]
    if count := int(np.any(flags, axis=(0, 2)).sum()):
        text = f"{count} of {len(shown.tensors)} layers reach\na ceiling of the probe."
        box = {"facecolor": ax.get_facecolor(), "alpha": 0.7, "linewidth": 0, "pad": 1}
        ax.text(0.93, 0.08, text, transform=ax.transAxes, ha="right", size="x-small", bbox=box)
