"""The two kinds of chart that the pictures of the task are made of. NaN is what is not known."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from tb_layerstats.diagnosis.answer import NotChecked
from tb_layerstats.diagnosis.evidence.numbers import number, span
from tb_layerstats.diagnosis.evidence.run import RunView
from tb_layerstats.diagnosis.picture import TaskPart
from tb_layerstats.stats.thinning import thinned
from tb_layerstats.task.summary import OutputSummary, Values

Tone = Literal["measured", "validation", "reference", "fault"]
"""It sets the colour. A reference is what to compare with, and a fault is where trouble begins."""

_STRETCHES = 200  # A line is thinned to the extremes of so many stretches.
_WIDE = 50  # Positive values that differ by this factor get a logarithmic axis.


@dataclass(frozen=True)
class Row:
    """A row without any number has only its `text`, which then says why."""

    label: str
    text: str
    """The numbers in words, to be written beside the mark."""
    value: float = math.nan
    """The bar's length, or the dot's place. In a range it is the mean."""
    tone: Tone = "measured"
    low: float = math.nan
    high: float = math.nan
    """The ends of a range. They are infinite where it is open."""
    std: float = math.nan

    @property
    def has_number(self) -> bool:
        return not (math.isnan(self.value) and math.isnan(self.low))


@dataclass(frozen=True)
class Level:
    """A value to compare with, drawn as a dashed line across the chart."""

    label: str
    value: float


@dataclass(frozen=True)
class Rows:
    """Named rows, one under the other, along one horizontal axis."""

    axis: str
    rows: Sequence[Row]
    mark: Literal["bar", "range", "dot"] = "bar"
    """A range is a line from `low` to `high`, with a box of one `std` around a dot at `value`."""
    caption: str = ""
    levels: Sequence[Level] = ()
    unit: Literal["", "share", "count"] = ""
    """Shares are written as percentages, and counts have only whole ticks."""
    includes: Sequence[float] = ()
    """The axis reaches at least to these."""

    @property
    def has_number(self) -> bool:
        return any(row.has_number for row in self.rows)


@dataclass(frozen=True)
class Line:
    label: str
    steps: Sequence[int]
    values: Sequence[float]
    tone: Tone = "measured"


@dataclass(frozen=True)
class Lines:
    """Values against the step."""

    axis: str
    lines: Sequence[Line]
    caption: str = ""
    levels: Sequence[Level] = ()

    @property
    def has_number(self) -> bool:
        return any(np.isfinite(line.values).any() for line in self.lines)

    @property
    def is_log(self) -> bool:
        values = np.array([x for line in self.lines for x in line.values if math.isfinite(x)])
        least = min([*values, *(level.value for level in self.levels)], default=0)
        return bool(least > 0 and values.max(initial=0) > _WIDE * least)


Chart = Rows | Lines


class Drawn(NamedTuple):
    charts: Sequence[Chart]
    notes: Sequence[str]


@dataclass(frozen=True)
class Part:
    name: TaskPart
    section: str
    title: str
    reading: str
    """One sentence on how to read it."""
    charts: Sequence[Chart]
    notes: Sequence[str]
    """Sentences to stand under the charts. Where there is no chart, they say why."""


class Subject(NamedTuple):
    title: str
    reading: str
    draw: Callable[[RunView], Drawn]


def drawn(charts: Iterable[Chart], otherwise: str, notes: Iterable[str] = ()) -> Drawn:
    """Leaves out the charts that have no number. `otherwise` says why, if that leaves none."""
    kept = [chart for chart in charts if chart.has_number]
    return Drawn(kept, [*dict.fromkeys(filter(None, notes))]) if kept else nothing(otherwise)


def nothing(reason: str) -> Drawn:
    return Drawn([], [reason])


def unknown(gap: NotChecked) -> Drawn:
    return nothing(f"{gap.reason} {gap.cure}".strip())


def range_row(label: str, values: Values, tone: Tone = "measured") -> Row:
    if math.isnan(values.mean):
        return Row(label, "all NaN or Inf" if values.nonfinite else "not recorded")
    text = f"mean {number(values.mean or 0)} ± {number(values.std)}"
    if not math.isnan(values.low):
        text = f"{span(values).removeprefix('from ')}, {text}"
    text += ", and some NaN or Inf" * bool(values.nonfinite)
    return Row(label, text, values.mean, tone, values.low, values.high, values.std)


def number_row(label: str, value: float, tone: Tone = "measured") -> Row:
    if not math.isfinite(value):
        return Row(label, "not recorded")
    return Row(label, number(value), value, tone)


def count_row(label: str, count: int, tone: Tone = "measured") -> Row:
    return Row(label, f"{count:,}", count, tone)


def share_row(label: str, share: float, tone: Tone = "measured") -> Row:
    if math.isnan(share):
        return Row(label, "not recorded")
    return Row(label, f"{100 * share:.3g}%" if share < 10 else f"{share:,.0%}", share, tone)


def line(label: str, points: Iterable[tuple[int, float]], tone: Tone = "measured") -> Line:
    steps, values = np.array([*points], np.float64).reshape(-1, 2).T
    kept = thinned(values, _STRETCHES)
    return Line(label, steps[kept].astype(int).tolist(), values[kept].tolist(), tone)


def caption_of(run: RunView, output: OutputSummary) -> str:
    return f"{run.label(output.layer) or 'The output'} → {output.loss_name}"


def summaries_of(run: RunView, output: OutputSummary) -> list[tuple[int, OutputSummary]]:
    """All that was recorded of this output under its loss, earliest first."""
    key = output.layer, output.loss_name
    own = [(step, o) for step, o in run.progress.outputs if (o.layer, o.loss_name) == key]
    # A loop may call one loss several times on a layer, and then each call keeps its place.
    twins = [o for o in run.progress.latest_outputs if (o.layer, o.loss_name) == key]
    place = next(i for i, twin in enumerate(twins) if twin is output)
    by_step: dict[int, list[OutputSummary]] = {}
    for step, each in own:
        by_step.setdefault(step, []).append(each)
    return [(step, calls[place]) for step, calls in by_step.items() if place < len(calls)]
