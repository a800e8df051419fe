"""What the routes answer about a run's task. docs/routes.md describes each field."""

import math

from tb_layerstats.diagnosis.pictures import task_parts
from tb_layerstats.diagnosis.pictures.charts import Chart, Lines, Row
from tb_layerstats.plugin.payloads import Json
from tb_layerstats.storage.history import History


def parts(history: History) -> list[Json]:
    return [
        vars(part) | {"charts": [_chart(chart) for chart in part.charts]}
        for part in task_parts(history).values()
    ]


def _chart(chart: Chart) -> Json:
    levels = [vars(level) for level in chart.levels if math.isfinite(level.value)]
    fields = vars(chart) | {"levels": levels}
    if isinstance(chart, Lines):
        lines = [vars(line) | {"values": [*map(_finite, line.values)]} for line in chart.lines]
        return fields | {"mark": "line", "lines": lines, "is_log": chart.is_log}
    return fields | {"rows": [_row(row) for row in chart.rows]}


def _row(row: Row) -> Json:
    """JSON has no infinity, so an open end is `null` in a range that is not."""
    ends = None if math.isnan(row.low) else [_finite(row.low), _finite(row.high)]
    words: Json = {"label": row.label, "text": row.text, "tone": row.tone}
    return words | {"value": _finite(row.value), "std": _finite(row.std), "range": ends}


def _finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
