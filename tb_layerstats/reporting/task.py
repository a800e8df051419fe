"""The pictures of the task: named rows as plain HTML, and lines as figures."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from tb_layerstats.diagnosis.pictures.charts import Lines, Part, Row, Rows
from tb_layerstats.figures import steps, style
from tb_layerstats.figures.text import literal
from tb_layerstats.reporting.images import image, new_figure
from tb_layerstats.reporting.markup import escaped, titled

_COLORS = {
    "measured": steps.LINE,
    "validation": "#12b5cb",
    "reference": style.GREY,
    "fault": "#d32f2f",
}
_LEVEL_DASHES = ("--", ":", "-.")
_SHORT_TEXT = 14  # Beside texts of so few letters, the labels get more of the width.
_Place = Callable[[float], float]
"""Gives a value's place along the axis, from 0 to 100."""


def sections(parts: Iterable[Part], markup_of: Callable[[Part], str]) -> Iterator[str]:
    """Parts that have nothing to draw take only a line each."""
    for section, group in itertools.groupby(parts, lambda part: part.section):
        own = list(group)
        yield f'{titled(3, escaped(section))}<div class="figures">'
        yield from (f'<div class="card">{markup_of(part)}</div>' for part in own if part.charts)
        yield "</div>"
        for part in own:
            if not part.charts:
                notes = escaped(" ".join(part.notes))
                yield f'<p class="quiet"><b>{escaped(part.title)}:</b> {notes}</p>'


def picture(part: Part) -> str:
    pieces = [f'<figure class="part">{titled(4, escaped(part.title))}']
    for chart in part.charts:
        if chart.caption:
            pieces.append(f'<p class="caption">{escaped(chart.caption)}</p>')
        pieces += _rows(chart) if isinstance(chart, Rows) else [_lines(chart, part.title)]
    words = escaped(" ".join([part.reading, *part.notes]))
    return "".join([*pieces, f'<figcaption class="quiet">{words}</figcaption></figure>'])


def _lines(chart: Lines, title: str) -> str:
    figure = new_figure(5, 2.4)
    ax = style.prepare(figure.add_subplot())
    entries: list[tuple[Line2D, str]] = []
    for line in chart.lines:
        values = style.plottable(np.array(line.values, np.float64))
        look = {"marker": "." * (len(values) <= 12), "markersize": 4, "linewidth": 1.1}
        (drawn,) = ax.plot(line.steps, values, color=_COLORS[line.tone], **look)  # type: ignore[arg-type]
        entries += [(drawn, line.label)] * bool(len(values))
    for level, dash in zip(chart.levels, itertools.cycle(_LEVEL_DASHES)):
        drawn = ax.axhline(level.value, color=style.GREY, linestyle=dash, linewidth=1)
        entries.append((drawn, level.label))
    if chart.is_log:
        style.log_axis(ax)
    style.linear_step_axis(ax)
    style.legend(ax, entries, most_letters=48)
    literal(ax.yaxis.label, chart.axis)
    return image(figure, f"{title}: {chart.axis} against the step")


def _rows(chart: Rows) -> Iterator[str]:
    ticks = _ticks(chart)

    def place(value: float) -> float:
        return float(np.interp(value, (ticks[0], ticks[-1]), (0, 100)))

    levels = "".join(_mark("level", place(level.value)) for level in chart.levels)
    is_terse = all(len(row.text) <= _SHORT_TEXT for row in chart.rows)
    yield f'<table class="rows{" terse" * is_terse}">'
    for row in chart.rows:
        yield f'<tr class="{row.tone}"><th>{escaped(row.label)}<td class="track">'
        yield f"<div>{levels}{_marks(chart, row, place)}</div><td>{escaped(row.text)}"
    labels = "".join(
        f'<span style="left:{place(tick):.1f}%">{_tick(chart, tick)}</span>' for tick in ticks
    )
    yield f'<tr><td><td class="track axis"><div>{labels}</div><td></table>'
    dashes = "".join(
        f" ┆ {escaped(level.label)}: {_tick(chart, float(f'{level.value:.3g}'))}"
        for level in chart.levels
    )
    yield f'<p class="axis-label">{escaped(chart.axis)}{dashes}</p>'


def _marks(chart: Rows, row: Row, place: _Place) -> str:
    has_value = not math.isnan(row.value)
    if chart.mark == "bar":
        return _mark("bar", place(0), place(row.value)) if has_value else ""
    spans = {"range": (row.low, row.high), "box": (row.value - row.std, row.value + row.std)}
    marks = [
        _mark(kind, place(low), place(high))
        for kind, (low, high) in spans.items()
        if not (math.isnan(low) or math.isnan(high))
    ]
    return "".join(marks) + (_mark("dot", place(row.value)) if has_value else "")


def _mark(kind: str, *ends: float) -> str:
    width = f";width:{max(ends) - min(ends):.1f}%" * (len(ends) > 1)
    return f'<i class="{kind}" style="left:{min(ends):.1f}%{width}"></i>'


def _ticks(chart: Rows) -> list[float]:
    """The first and the last are the axis's ends."""
    values = [*chart.includes, *(level.value for level in chart.levels)]
    for row in chart.rows:
        values += [row.value, row.low, row.high, row.value - row.std, row.value + row.std]
    known = [value for value in values if abs(value) < 1e100] + [0.0] * (chart.mark == "bar")
    low, high = min(known, default=0), max(known, default=0)
    # The open end of a range needs room to be told from a closed one.
    room = (high - low) / 8 or abs(high) or 1
    is_open_below = any(row.low == -math.inf for row in chart.rows)
    is_open_above = any(row.high == math.inf for row in chart.rows) or low == high
    locator = MaxNLocator(3, steps=[1, 2, 5, 10], integer=chart.unit == "count")
    return [*locator.tick_values(low - room * is_open_below, high + room * is_open_above)]


def _tick(chart: Rows, value: float) -> str:
    if chart.unit == "share":
        return f"{100 * value:g}%"
    return f"{value:,.0f}" if chart.unit == "count" else f"{value + 0:g}"
