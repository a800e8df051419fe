"""One statistic for every layer and measurement."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize

from tb_layerstats.figures import style
from tb_layerstats.figures.selection import Patterns, Source, labels, one_run, select
from tb_layerstats.figures.text import drawable, literal, shorten

_MAX_ROW_LABELS, _MAX_COLUMN_LABELS = 16, 5


def heatmap(
    logdir: Source, statistic: str, *, layers: Patterns = None, ax: Axes | None = None
) -> Axes:
    """A row for each layer, first at the top, and a column for each measurement.

    Absent values are blank. On a logarithmic scale zero is grey. `logdir` holds one run. `layers`
    takes glob patterns on "layer" or "layer/tensor"; the default is all kernels or outputs.
    """
    history = one_run(logdir)
    tensors = select(history, [statistic], layers)
    table = np.array([history.get(statistic, t.layer, t.name) for t in tensors])
    measured = ~np.isnan(table).all(axis=0)
    table, steps = style.plottable(table[:, measured]), history.steps[measured]

    ax = style.prepare(ax)
    ax.grid(False)
    colors = style.ramp("magma", 0.98, 0.12).with_extremes(under=style.GREY)
    norm, zeros = Normalize(), False
    if statistic.endswith("_fraction"):
        norm = Normalize(0, 1)
    elif not np.nan_to_num(table).any():
        norm = Normalize(0, 1)
        _label_all_zero(ax, table)
    elif style.wants_log(table):
        positive = table[table > 0]
        norm, zeros = LogNorm(positive.min(), positive.max()), bool((table == 0).any())
        table = np.where(table == 0, positive.min() / 10, table)
    image = ax.imshow(table, colors, norm, aspect="auto", interpolation="none")
    bar = ax.figure.colorbar(image, ax=ax, extend="min" if zeros else "neither", pad=0.02)
    bar.outline.set_visible(False)
    if isinstance(norm, LogNorm):
        style.plain_log_ticks(bar.ax)
    literal(bar.ax.yaxis.label, style.axis_label(statistic) + " (grey: 0)" * zeros)

    columns, rows = _spaced(len(steps), _MAX_COLUMN_LABELS), _spaced(len(tensors), _MAX_ROW_LABELS)
    names = labels(tensors)
    ax.set_xticks(columns, [f"{steps[column]:,}" for column in columns])
    ax.set_yticks(rows, [drawable(shorten(names[row]))[0] for row in rows], fontsize="small")
    for label in ax.get_yticklabels():
        literal(label)
    ax.set_xlabel("Training step of each measurement")
    return ax


def _label_all_zero(ax: Axes, table: np.ndarray) -> None:
    if (table == 0).any():
        ax.text(0.5, 0.5, "Every value is 0", transform=ax.transAxes, ha="center", color="black")


def _spaced(count: int, limit: int) -> range:
    return range(0, count, -(-count // limit))
