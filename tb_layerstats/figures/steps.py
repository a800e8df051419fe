"""The trace: a statistic at every step, and each layer's gradient around a leap."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import FigureBase
from matplotlib.lines import Line2D

from tb_layerstats.diagnosis.marks import Mark
from tb_layerstats.figures import style
from tb_layerstats.figures.grid import name_rows
from tb_layerstats.stats.thinning import thinned
from tb_layerstats.storage.history import History
from tb_layerstats.storage.trace import ABSENT, STATISTICS, Trace

_STRETCHES = 400
LINE, _ALARM, _BROKEN = "#425066", "#f57c00", "#d32f2f"
_LABELS = dict(zip(STATISTICS, ("Loss", "Global norm", "Rate"), strict=True))
_MARKERS = {
    "spike": ("Spike", "v", _ALARM),
    "diverged": ("Diverged", "v", _BROKEN),
    "nonfinite": ("NaN or Inf", "x", _BROKEN),
}


def true_loss(history: History, marks: Sequence[Mark], *, ax: Axes) -> Axes:
    """Draws each step's own loss over the whole run, with the marks along the top."""
    _curve(history.trace, "loss", np.ones(len(history.trace), bool), ax)
    entries: list[tuple[Line2D, str]] = []
    for kind, (label, marker, color) in _MARKERS.items():
        if steps := [mark.step for mark in marks if mark.kind == kind]:
            top = ax.get_xaxis_transform()
            (line,) = ax.plot(steps, [1] * len(steps), marker, color=color, transform=top)
            line.set_clip_on(False)
            entries.append((line, label))
    if entries:
        style.legend(ax, entries)
    style.linear_step_axis(ax)
    return ax


def around(history: History, mark: Mark, figure: FigureBase) -> None:
    """Draws loss, norm and rate around a mark, above each layer's gradient norm."""
    trace = history.trace
    chosen = (mark.first <= trace.steps) & (trace.steps <= mark.last)
    shown = _known(trace, chosen)
    has_layers = bool(len(trace.layer_norms(mark.first, mark.last).steps))
    heights = [1] * len(shown) + [2] * has_layers
    axes = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for name, ax in zip(shown, axes, strict=False):
        _curve(trace, name, chosen, ax)
        ax.axvline(mark.step, color=_ALARM, linewidth=1, zorder=1)
    if has_layers:
        _layers(history, mark, axes[-1])
    axes[-1].set_xlim(mark.first - 0.5, mark.last + 0.5)
    style.linear_step_axis(axes[-1])
    figure.align_ylabels()


def whole(history: History, step: int, figure: FigureBase) -> None:
    """Draws loss, norm and rate over the whole run, and marks one step."""
    chosen = np.ones(len(history.trace), bool)
    shown = _known(history.trace, chosen) or ["loss"]
    axes = figure.subplots(len(shown), sharex=True, squeeze=False)[:, 0]
    for name, ax in zip(shown, axes, strict=True):
        _curve(history.trace, name, chosen, ax)
        ax.axvline(step, color=_ALARM, linewidth=1, zorder=1)
    style.linear_step_axis(axes[-1])
    figure.align_ylabels()


def _known(trace: Trace, chosen: np.ndarray) -> list[str]:
    return [name for name in STATISTICS if (trace.has(name) | (trace.rows[name] > 0))[chosen].any()]


def _curve(trace: Trace, statistic: str, chosen: np.ndarray, ax: Axes) -> None:
    style.prepare(ax)
    steps = trace.steps[chosen]
    values = trace.rows[statistic][chosen].astype(float)
    kept = thinned(values, _STRETCHES)
    ax.plot(steps[kept], style.plottable(values[kept]), color=LINE, linewidth=0.9)
    if style.wants_log(values):
        style.log_axis(ax)
    if not np.isfinite(values).any():
        ax.set_yticks([])
    bad = trace.nonfinite(statistic)[chosen]
    if bad.any():
        kept = thinned(bad, _STRETCHES)
        across = ax.get_xaxis_transform()
        ax.fill_between(steps[kept], 0, 1, bad[kept], transform=across, color=_BROKEN, alpha=0.12)
    ax.set_ylabel(_LABELS[statistic])


def _layers(history: History, mark: Mark, ax: Axes) -> None:
    """Divides each layer by its usual norm, as the layers' differences would hide the leap."""
    steps, layers, norms = history.trace.layer_norms(mark.first, mark.last)
    depth = {layer.name: i for i, layer in enumerate(history.layers)}
    order = sorted(range(len(layers)), key=lambda i: depth.get(layers[i], len(depth)))
    table = np.full((len(layers), mark.last - mark.first + 1), ABSENT)
    table[:, steps - mark.first] = norms.T[order]
    sizes = np.ma.masked_where(~(np.isfinite(table) & (table > 0)), table)
    calm = sizes[:, : mark.step - mark.first]
    is_relative = bool(calm.count())
    if is_relative:
        sizes = sizes / np.ma.median(calm, axis=1, keepdims=True)
    extent = (mark.first - 0.5, mark.last + 0.5, len(layers) - 0.5, -0.5)
    if sizes.count():
        # The scale starts at the usual norm and spans a decade or more, so that only rises show.
        low = 1 if is_relative else sizes.min()
        norm = LogNorm(low, max(sizes.max(), 10 * low))
        colors = style.ramp("magma", 0.98, 0.12)
        image = ax.imshow(sizes, colors, norm, aspect="auto", interpolation="none", extent=extent)
        label = "Gradient norm" + " ÷ usual" * is_relative
        style.plain_log_ticks(style.colorbar(ax, image, label))
    broken = np.ma.masked_where(np.isfinite(table), np.ones_like(table))
    if broken.count():
        grey = style.ramp("Greys", 0.5, 0.5)
        ax.imshow(broken, grey, aspect="auto", interpolation="none", extent=extent)
        style.note(ax, "Grey: NaN or Inf", (1, 1), (0, 2), ha="right")
    name_rows(ax, [layers[i] for i in order])
