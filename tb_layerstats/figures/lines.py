"""Statistics against time."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from tb_layerstats.diagnosis.rule import Cited
from tb_layerstats.figures import style
from tb_layerstats.figures.selection import Plotted, Source
from tb_layerstats.figures.text import literal
from tb_layerstats.selection import Patterns
from tb_layerstats.stats.catalog import LOGS, Statistic
from tb_layerstats.storage.history import History

_DASHES: tuple[Literal["-", "--", ":", "-."], ...] = ("-", "--", ":", "-.")


def curves(
    logdir: Source,
    statistics: str | Sequence[str],
    *,
    layers: Patterns = None,
    ax: Axes | None = None,
) -> Axes:
    """Draws statistics against the step, with colour for the layer and dash for the statistic.

    Args:
        logdir: The directory of one run.
        statistics: One to four names, such as "grad_norm" or "logs/loss".
        layers: Patterns as for `include=`. By default, up to ten evenly spaced kernels or outputs.
        ax: The axes to draw on and return. By default, those of a new figure.
    """
    names = [statistics] if isinstance(statistics, str) else list(statistics)
    if not 1 <= len(names) <= len(_DASHES):
        raise ValueError(f"Pass 1 to {len(_DASHES)} statistics, one for each dash; got {names}.")
    return draw(Plotted(logdir, names, layers), ax)


def gradient_snr(logdir: Source, *, layers: Patterns = None, ax: Axes | None = None) -> Axes:
    """Draws each layer's gradient signal-to-noise ratio, and the level that pure noise would show.

    Args:
        logdir: The directory of one run.
        layers: Patterns as for `include=`. By default, up to ten evenly spaced kernels.
        ax: The axes to draw on and return. By default, those of a new figure.
    """
    shown = Plotted(logdir, ["grad_snr"], layers)
    # Variables that are updated on only some steps have a shorter window, so a higher floor.
    floors = (shown.history.noise_floor(*tensor.key) for tensor in shown.tensors)
    ax = draw(shown, ax, {floor.tobytes(): floor for floor in floors if (floor > 0).any()}.values())
    if (shown.table("grad_snr") > 0).any():
        style.log_axis(ax)
    return ax


def draw(shown: Plotted, ax: Axes | None, floors: Iterable[np.ndarray] = ()) -> Axes:
    """Draws a line for each selected tensor and statistic, and a dashed one for each floor."""
    ax, steps, statistics = style.prepare(ax), shown.history.steps, shown.statistics
    colors = style.layer_colors(shown.history.layers, ax)
    tables = np.array([shown.table(statistic.name) for statistic in statistics])
    entries = []
    for row, (tensor, label) in enumerate(zip(shown.tensors, shown.labels(), strict=True)):
        color = colors.get(tensor.layer, style.GREY)
        for values, dash in zip(tables[:, row], _DASHES, strict=False):
            if not np.isnan(values).all():
                _line(ax, steps, values, color=color, linestyle=dash, label=label)
        if tensor.role != "run":
            entries.append((Line2D([], [], color=color), label))
    if len(statistics) > 1:
        ink = style.GREY if entries else colors[""]
        for statistic, dash in zip(statistics, _DASHES, strict=False):
            sample = Line2D([], [], color=ink, linestyle=dash)
            entries.append((sample, statistic.name.removeprefix(LOGS)))
    look = {"color": style.GREY, "linestyle": "--", "marker": "", "linewidth": 1}
    lines = [_line(ax, steps, floor, label="noise floor", **look) for floor in floors]
    if entries := entries + [(line, "noise floor") for line in lines[:1]]:
        style.legend(ax, entries, shown.title)

    style.step_axis(ax, steps[~np.isnan(tables).all(axis=(0, 1))])
    if all(statistic.unit == "%" for statistic in statistics):
        ax.yaxis.set_major_formatter(PercentFormatter(1))
    elif style.wants_log(style.plottable(tables)):
        style.log_axis(ax)
    literal(ax.yaxis.label, _quantity(statistics))
    return ax


def against_threshold(history: History, cited: Cited, layer: str, ax: Axes) -> None:
    """Draws what a finding cites, for its layer and the last one, with the rule's threshold."""
    ax, colors = style.prepare(ax), style.layer_colors(history.layers, ax)
    own = next(line for line in cited.series if line[0].layer == layer)
    entries = [
        (_line(ax, history.steps, values, color=colors[tensor.layer]), tensor.layer)
        for tensor, values in (own, cited.series[-1])
    ]
    limit = ax.axhline(cited.threshold, color=style.GREY, linestyle="--", linewidth=1)
    style.legend(ax, [*entries, (limit, "threshold")])
    style.step_axis(ax, history.steps[~np.isnan(own[1])])
    if cited.scale == "log":
        style.log_axis(ax)
    ax.set_ylabel(cited.label.replace(" the ", " the\n"))


def _line(ax: Axes, steps: np.ndarray, values: np.ndarray, **look: Any) -> Line2D:
    """Joins the measurements that have a value. A short line gets dots, so that one value shows."""
    known = ~np.isnan(values)
    look = {"marker": "." if known.sum() <= 12 else "", "markersize": 4, "linewidth": 1.3} | look
    return ax.plot(steps[known], style.plottable(values[known]), **look)[0]


def _quantity(statistics: list[Statistic]) -> str:
    if len(statistics) == 1:
        return statistics[0].axis_label
    for ending in ("loss", "norm"):
        if all(statistic.name.endswith(ending) for statistic in statistics):
            return ending.capitalize()
    return "Value"
