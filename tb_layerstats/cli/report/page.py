"""The report as one HTML page, with no script and nothing to fetch."""

import base64
import io
from collections.abc import Iterator, Mapping
from importlib import resources
from pathlib import Path

import matplotlib.style
import numpy as np
from matplotlib.figure import Figure

from tb_layerstats import __version__
from tb_layerstats.cli.report import runs
from tb_layerstats.cli.report.markup import escaped, heading
from tb_layerstats.cli.report.panels import STYLE, RunReport, draw_evidence
from tb_layerstats.cli.terminal import Advance
from tb_layerstats.diagnosis import Finding
from tb_layerstats.diagnosis.catalog import RULES
from tb_layerstats.diagnosis.marks import Mark
from tb_layerstats.figures import steps
from tb_layerstats.storage.history import History
from tb_layerstats.storage.hparams import HParams

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Layer Stats report</title>
<style>{style}</style>
<header><h1>Layer Stats report</h1></header>
<main>"""
_MOST_MARKS = 5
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


def write(
    histories: list[History], path: Path, advance: Advance, hparams: Mapping[str, HParams]
) -> None:
    reports = [RunReport(history) for history in histories]
    style = resources.files(__package__).joinpath("page.css").read_text("utf-8")
    parts = [_HEAD.format(style=style)]
    if len(histories) > 1:
        parts += runs.table(reports, hparams)
    with matplotlib.style.context(STYLE):
        for index, report in enumerate(reports):
            parts += [f'<section id="run-{index}">', *_run(report), "</section>"]
            advance((index + 1) / len(histories))
    parts.append(f"</main><footer>Written by tb-layerstats {__version__}</footer></html>\n")
    path.write_text("\n".join(parts), encoding="utf-8")


def _run(report: RunReport) -> Iterator[str]:
    history, findings = report.history, report.findings
    yield f'<h2>{escaped(report.title)}</h2><p class="quiet">{report.summary}</p>'
    for remark in report.remarks:
        yield f'<p class="card notice">{escaped(remark)}</p>'
    if not history.records:
        return
    for finding in findings:
        yield from _finding(history, finding, report.mark_of(finding))
    if report.gaps:
        items = "".join(f"<li>{escaped(gap)}</li>" for gap in report.gaps)
        yield f'<div class="card notice">{"No findings. " * (not findings)}'
        yield f"These rules were not checked:<ul>{items}</ul></div>"
    elif not findings:
        yield '<div class="card clean">No findings.</div>'
    yield '<div class="figures">'
    for panel in report.panels:
        figure = Figure(figsize=(5, 3), layout="constrained")
        panel.draw(history, figure.add_subplot())
        yield f'<figure class="card"><h3>{panel.title}</h3>{_image(figure, panel.title)}'
        yield f'<figcaption class="quiet">{panel.caption}</figcaption></figure>'
    yield "</div>"
    yield from _other_marks(report)
    yield from _table(history)


def _finding(history: History, finding: Finding, mark: Mark | None) -> Iterator[str]:
    yield f'<article class="card finding {finding.severity}"><div>'
    yield f"<h3>{heading(finding)}</h3>"
    yield f'<p class="quiet">Since step {finding.step:,} · rule {finding.rule}</p>'
    if finding.source:
        yield f"<p><b>Line:</b> <samp>{escaped(finding.source)}</samp></p>"
    yield f"<p>{escaped(finding.evidence)}</p><p><b>Try:</b> {escaped(finding.advice)}</p></div>"
    if mark:
        yield _around(history, mark)
    elif finding.statistic:
        figure = Figure(figsize=(4.2, 1.9), layout="constrained")
        draw_evidence(history, finding, figure.add_subplot())
        yield _image(figure, f"{finding.statistic} of {finding.label} against the step")
    yield "</article>"


def _other_marks(report: RunReport) -> Iterator[str]:
    """The marks that no finding shows, each folded away."""
    shown = [report.mark_of(finding) for finding in report.findings]
    others = [mark for mark in report.marks if mark not in shown]
    for mark in others[:_MOST_MARKS]:
        yield f'<details class="card steps"><summary>{RULES[mark.kind].title} at step {mark.step:,}'
        yield f"</summary><p>{escaped(mark.about)}</p>{_around(report.history, mark)}</details>"
    if others[_MOST_MARKS:]:
        yield f'<p class="quiet">The dashboard shows {len(others) - _MOST_MARKS} more.</p>'


def _around(history: History, mark: Mark) -> str:
    figure = Figure(figsize=(5, 4.6), layout="constrained")
    steps.around(history, mark, figure)
    return _image(figure, f"The steps around step {mark.step:,}")


def _table(history: History) -> Iterator[str]:
    """Lists each tensor's latest values. For a large model, the table starts folded away."""
    columns = {s: _latest(history, s) for s in _TABLE_STATISTICS if s in history.statistics}
    yield f'<details class="card"{" open" * (len(history.tensors) <= 60)}>'
    yield '<summary>Latest values of each layer</summary><div class="scroll"><table class="values">'
    yield "<tr><th>layer<th>tensor" + "".join(f"<th>{statistic}" for statistic in columns)
    above = None
    for row, tensor in enumerate(history.tensors):
        values = [column[row] for column in columns.values()]
        if not np.isnan(values).all():
            cells = "".join("<td>" if np.isnan(value) else f"<td>{value:.3g}" for value in values)
            start = '<tr class="more">' if tensor.layer == above else "<tr>"
            yield f"{start}<td>{escaped(tensor.layer)}<td>{escaped(tensor.name)}{cells}"
            above = tensor.layer
    yield "</table></div></details>"


def _latest(history: History, statistic: str) -> np.ndarray:
    """Takes all values from one record, so that one that has ceased does not pass for new."""
    table = history.values(statistic)
    return table[:, -1 - np.argmin(np.isnan(table).all(axis=0)[::-1])]


def _image(figure: Figure, description: str) -> str:
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    data = base64.b64encode(svg.getvalue()).decode()
    return f'<img alt="{escaped(description)}" src="data:image/svg+xml;base64,{data}">'
