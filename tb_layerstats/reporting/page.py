"""The report as HTML, with no script and nothing to fetch: a whole page, or a part of another."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib import resources

import matplotlib.style
import numpy as np

from tb_layerstats import __version__
from tb_layerstats.diagnosis.catalog import RULES
from tb_layerstats.reporting import evidence, runs, task
from tb_layerstats.reporting.images import image, new_figure
from tb_layerstats.reporting.markup import escaped, fold, titled
from tb_layerstats.reporting.panels import STYLE, RunReport
from tb_layerstats.storage.history import History
from tb_layerstats.storage.hparams import HParams

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Layer Stats report</title>
<body style="margin: 0">"""
_MOST_MARKS = 5
MOST_WHOLE_RUNS, MOST_INLINE_RUNS = 3, 10
"""A notebook stores what it shows. So a sweep there has only the findings of a few runs."""
_TABLE_STATISTICS = (
    "weight_norm",
    "grad_norm",
    "grad_snr",
    "update_ratio",
    "activation_std",
    "dead_fraction",
    "saturated_fraction",
    "info_xt",
    "info_ty",
)


def whole(
    reports: Sequence[RunReport],
    hparams: Mapping[str, HParams],
    advance: Callable[[float], object],
) -> str:
    anchors = {report: f"run-{index}" for index, report in enumerate(reports)}
    parts = [*runs.table(reports, hparams, anchors)] if len(reports) > 1 else []
    with matplotlib.style.context(STYLE):
        for done, (report, anchor) in enumerate(anchors.items(), 1):
            parts += [f'<section id="{anchor}">', titled(2, escaped(report.title))]
            parts += [*_run(report, anchor, is_open=True), "</section>"]
            advance(done / len(reports))
    return f"{_HEAD}{_framed('page', parts)}</html>\n"


def inline(reports: Sequence[RunReport], hparams: Mapping[str, HParams]) -> str:
    """All but the findings starts folded away."""
    chosen = sorted(reports, key=lambda r: r.gravest.severity if r.gravest else "~")
    anchors = {r: f"run-{i}" for i, r in enumerate(reports) if r in chosen[:MOST_INLINE_RUNS]}
    is_brief = len(reports) > MOST_WHOLE_RUNS
    parts = [*runs.table(reports, hparams, anchors)] if len(reports) > 1 else []
    with matplotlib.style.context(STYLE):
        for report, anchor in anchors.items():
            title, contents = escaped(report.title), _run(report, anchor, is_brief=is_brief)
            if len(reports) == 1:
                parts += [titled(2, title), *contents]
            else:
                summary = f'{title} <span class="quiet">{escaped(report.verdict)}</span>'
                folded = fold(summary, contents, is_open=bool(report.findings))
                parts += [f'<section id="{anchor}">', *folded, "</section>"]
    if is_brief:
        others = " and the other runs" * (len(reports) > len(anchors))
        parts.append(
            f'<p class="quiet">For the figures{others}, call <samp>.save("report.html")</samp> on '
            "this report, or pass the directory of one run.</p>"
        )
    return _framed("inline", parts)


def with_own_anchors(markup: str, token: str) -> str:
    """Users' text holds no quotation mark once it is escaped, so this finds only our own."""
    return re.sub(r'( id="| href="#)run-', rf"\1layerstats-{token}-run-", markup)


def _framed(kind: str, parts: list[str]) -> str:
    """The last two classes keep MathJax from reading names as mathematics."""
    style = resources.files(__package__).joinpath("page.css").read_text("utf-8")
    start = (
        f'<div class="tb-layerstats {kind} tex2jax_ignore mathjax_ignore"><style>{style}</style>'
    )
    header = f"<header>{titled(1, 'Layer Stats report')}</header>"
    footer = f"<footer>Written by tb-layerstats {__version__}</footer>"
    return "\n".join([start, header, '<div class="contents">', *parts, footer, "</div></div>"])


def _run(
    report: RunReport, anchor: str, is_open: bool = False, is_brief: bool = False
) -> Iterator[str]:
    history = report.history
    yield f'<p class="quiet">{report.summary}</p>'
    for remark in report.remarks:
        yield f'<p class="card notice">{escaped(remark)}</p>'
    if not history.records:
        return
    if history.flaw or not report.findings:
        tone = "warning" if history.flaw else "notice" if report.gaps else "clean"
        yield f'<p class="card verdict {tone}">{escaped(report.conclusion)}</p>'
    part = functools.cache(lambda name: task.picture(report.parts[name]))
    yield from evidence.cards(report, anchor, part)
    yield from evidence.checks(report, anchor, is_open)
    if is_brief:
        return
    if any(each.charts for each in report.parts.values()):
        yield from fold("Task", task.sections(report.parts.values(), lambda p: part(p.name)))
    if report.panels:
        yield from fold("Figures", _figures(report), is_open)
    yield from _other_marks(report)
    is_short = is_open and len(history.tensors) <= 60
    yield from fold("Latest values of each layer", _table(history), is_short)


def _figures(report: RunReport) -> Iterator[str]:
    yield '<div class="figures">'
    for panel in report.panels:
        figure = new_figure()
        panel.draw(report.history, figure.add_subplot())
        yield f'<figure class="card">{titled(4, panel.title)}{image(figure, panel.title)}'
        yield f'<figcaption class="quiet">{panel.caption}</figcaption></figure>'
    yield "</div>"


def _other_marks(report: RunReport) -> Iterator[str]:
    """The marks that no finding shows, each folded away."""
    shown = [report.mark_of(finding) for finding in report.findings]
    others = [mark for mark in report.marks if mark not in shown]
    for mark in others[:_MOST_MARKS]:
        picture = f'<div class="evidence">{evidence.around(report.history, mark)}</div>'
        title = f"{RULES[mark.kind].title} at step {mark.step:,}"
        yield from fold(title, [f"<p>{escaped(mark.about)}</p>", picture])
    if others[_MOST_MARKS:]:
        yield f'<p class="quiet">The dashboard shows {len(others) - _MOST_MARKS} more.</p>'


def _table(history: History) -> Iterator[str]:
    """Lists each tensor's latest values."""
    columns = {s: _latest(history, s) for s in _TABLE_STATISTICS if s in history.statistics}
    yield '<div class="scroll"><table class="values">'
    yield "<tr><th>layer<th>tensor" + "".join(f"<th>{statistic}" for statistic in columns)
    above = None
    for row, tensor in enumerate(history.tensors):
        values = [column[row] for column in columns.values()]
        if not np.isnan(values).all():
            cells = "".join("<td>" if np.isnan(value) else f"<td>{value:.3g}" for value in values)
            start = '<tr class="more">' if tensor.layer == above else "<tr>"
            yield f"{start}<td>{escaped(tensor.layer)}<td>{escaped(tensor.name)}{cells}"
            above = tensor.layer
    yield "</table></div>"


def _latest(history: History, statistic: str) -> np.ndarray:
    """Takes all values from one record, so that one that has ceased does not pass for new."""
    table = history.values(statistic)
    return table[:, -1 - np.argmin(np.isnan(table).all(axis=0)[::-1])]
