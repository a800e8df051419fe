"""The report's table of runs: verdicts, losses and metrics, and the settings that differ."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tb_layerstats.comparison import summary
from tb_layerstats.reporting.markup import escaped, heading
from tb_layerstats.reporting.panels import RunReport
from tb_layerstats.storage.hparams import HParams

_WIDTH, _HEIGHT, _INSET = 104, 30, 3
_CEILING = 3
"""One run that explodes would flatten all, so the scale ends at this multiple of a usual start."""
_FAR = 100
"""A run that is off by this factor from the middle one has no say in the scale."""


def table(
    reports: Sequence[RunReport], hparams: Mapping[str, HParams], anchors: Mapping[RunReport, str]
) -> Iterator[str]:
    """A run's name leads to its anchor, if it has one."""
    histories = [report.history for report in reports]
    metrics = [summary.metrics_of(history) for history in histories]
    settings = [
        {summary.SETTINGS[name]: value for name, value in summary.settings_of(history).items()}
        | hparams.get(history.run, {})
        for history in histories
    ]
    measured = [own for own, history in zip(settings, histories, strict=True) if history.records]
    names = list(dict.fromkeys(name for own in metrics for name in own))
    known = dict.fromkeys(name for own in settings for name in own)
    varied = [name for name in known if len({own.get(name) for own in measured}) > 1]
    columns = [
        _sparklines([summary.loss_outline(history) for history in histories]),
        *([_metric(own.get(name)) for own in metrics] for name in names),
        *(map(escaped, summary.setting_texts(own.get(n, "") for own in settings)) for n in varied),
    ]

    yield '<nav class="card"><div class="scroll"><table class="runs"><tr><th>Run<th>Verdict'
    yield '<th title="On one scale for all runs">Loss'
    yield "".join(f"<th>{escaped(name)}" for name in [*names, *varied])
    for report, *cells in zip(reports, *columns, strict=True):
        name = escaped(report.history.run)
        name = f'<a href="#{anchors[report]}">{name}</a>' if report in anchors else name
        name = f'<span class="name">{name}</span>'
        yield "<tr>" + "".join(f"<td>{cell}" for cell in [name, _verdict(report), *cells])
    yield "</table></div></nav>"


def _verdict(report: RunReport) -> str:
    if not (first := report.gravest):
        text = escaped(report.verdict)
        return f'<b class="flaw">{text}</b>' if report.history.flaw else text
    return f'<span class="{first.severity}">{heading(first)}</span>{escaped(report.besides)}'


def _metric(metric: summary.Metric | None) -> str:
    if metric is None:
        return ""
    final, best = f"{metric.final:.4g}", f"{metric.best:.4g}"
    return final if best in (final, "nan") else f'{final}<br><span class="quiet">best {best}</span>'


def loss_scale(losses: Sequence[np.ndarray]) -> tuple[float, float, bool]:
    """The ends of the sparklines' scale, and whether it is logarithmic, as in the dashboard."""
    if not (runs := [own for each in losses if len(own := each[np.isfinite(each)])]):
        return 1, 1, True
    low, high = min(map(min, runs)), max(map(max, runs))
    positive = [own for own in runs if own.min() > 0]
    if 2 * len(positive) < len(runs):
        size = statistics.median_low(max(abs(own[0]), -own.min()) for own in runs)
        reach = _CEILING * (size or math.inf)
        return max(low, -reach), min(high, reach), False
    most = _FAR * statistics.median_low(own[0] for own in positive)
    start = statistics.median(own[0] for own in positive if own[0] <= most)
    floor = min(statistics.median(own.min() for own in positive), start) / _FAR
    return max(low, floor), min(high, _CEILING * start), True


def _sparklines(outlines: list[tuple[np.ndarray, np.ndarray]]) -> list[str]:
    """All share both scales. A cross marks the first NaN or Inf."""
    low, high, is_log = loss_scale([losses for _, losses in outlines])
    lift = np.log if is_log else np.positive
    last = max((steps[-1] for steps, _ in outlines if len(steps)), default=0) or 1

    def drawn(steps: np.ndarray, losses: np.ndarray) -> str:
        xs = np.interp(steps, (0, last), (_INSET, _WIDTH - _INSET))
        shares = (lift(losses.clip(low, high)) - lift(low)) / (lift(high) - lift(low) or 1)
        ys = np.interp(shares, (0, 1), (_HEIGHT - _INSET, _INSET))
        known = np.isfinite(losses)
        pens = np.where(np.r_[False, known[:-1]], "L", "M")
        points = zip(pens[known], xs[known], ys[known], strict=True)
        path = "".join(f"{pen}{x:.1f} {y:.1f}{'h0' * (pen == 'M')}" for pen, x, y in points)
        cross = "".join(
            f'<path class="broken" d="M{x - 3:.1f} 1l6 6m0-6l-6 6"/>' for x in xs[~known][:1]
        )
        return f'<svg width="{_WIDTH}" height="{_HEIGHT}"><path d="{path}"/>{cross}</svg>'

    return [drawn(steps, losses) if len(steps) else "" for steps, losses in outlines]
