"""One statistic for every layer and measurement."""

import sys

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.ticker import PercentFormatter

from tb_layerstats.figures import style
from tb_layerstats.figures.selection import Plotted, Source
from tb_layerstats.figures.text import drawable, literal, shorten
from tb_layerstats.selection import Patterns

_MAX_ROW_LABELS, _MAX_COLUMN_LABELS = 16, 5


def heatmap(
    logdir: Source, statistic: str, *, layers: Patterns = None, ax: Axes | None = None
) -> Axes:
    """Draws a row for each layer, the first at the top, and a column for each measurement.

    Absent values are blank. On a logarithmic scale, zero is grey.

    Args:
        logdir: The directory of one run.
        statistic: A name, such as "grad_norm".
        layers: Patterns as for `include=`. By default, all kernels or outputs.
        ax: The axes to draw on and return. By default, those of a new figure.
    """
    shown = Plotted(logdir, [statistic], layers, limit=sys.maxsize)
    table, described, names = shown.table(statistic), shown.statistics[0], shown.labels()
    measured = ~np.isnan(table).all(axis=0)
    table, steps = style.plottable(table[:, measured]), shown.history.steps[measured]

    ax = style.prepare(ax)
    ax.grid(False)
    colors = style.ramp("magma", 0.98, 0.12).with_extremes(under=style.GREY)
    is_share, is_blank = described.unit == "%", not np.nan_to_num(table).any()
    norm, zeros = Normalize(0, 1) if is_share or is_blank else Normalize(), False
    if is_blank and not is_share and (table == 0).any():
        ax.text(0.5, 0.5, "Every value is 0", transform=ax.transAxes, ha="center", color="black")
    elif not is_share and style.wants_log(table):
        positive = table[table > 0]
        norm, zeros = LogNorm(positive.min(), positive.max()), bool((table == 0).any())
        table = np.where(table == 0, positive.min() / 10, table)
    image = ax.imshow(table, colors, norm, aspect="auto", interpolation="none")
    label = described.axis_label + " (grey: 0)" * zeros
    bar = style.colorbar(ax, image, label, "min" if zeros else "neither")
    if is_share:
        bar.yaxis.set_major_formatter(PercentFormatter(1))
    elif isinstance(norm, LogNorm):
        style.plain_log_ticks(bar)

    columns = _spaced(len(steps), _MAX_COLUMN_LABELS)
    ax.set_xticks(columns, [f"{steps[column]:,}" for column in columns])
    name_rows(ax, names)
    ax.set_xlabel("Training step of each measurement")
    return ax


def name_rows(ax: Axes, names: list[str]) -> None:
    rows = _spaced(len(names), _MAX_ROW_LABELS)
    ax.set_yticks(rows, [drawable(shorten(names[row]))[0] for row in rows], fontsize="small")
    for tick in ax.get_yticklabels():
        literal(tick)


def _spaced(count: int, limit: int) -> range:
    return range(0, count, -(-count // limit))
