"""Findings and hints, each beside the picture that it rests on, and the checklist of all rules."""

from collections.abc import Callable, Iterator

import numpy as np

from tb_layerstats.diagnosis import Finding
from tb_layerstats.diagnosis.catalog import HINTS, RULES
from tb_layerstats.diagnosis.checklist import Check, checklist, title_of
from tb_layerstats.diagnosis.marks import Mark
from tb_layerstats.diagnosis.picture import TaskPart
from tb_layerstats.figures import curves, steps
from tb_layerstats.reporting.images import image, new_figure
from tb_layerstats.reporting.markup import escaped, fold, heading, titled
from tb_layerstats.reporting.panels import RunReport, draw_evidence, mark_onset
from tb_layerstats.storage.history import History

_MOST_CURVES = 2
_SIGNS = {"found": "●", "explained": "○", "not checked": "?", "clear": "✓"}


def cards(run: RunReport, anchor: str, part: Callable[[TaskPart], str]) -> Iterator[str]:
    """`anchor` starts each card's id, and `part` draws a picture of the task."""
    for number, finding in enumerate(run.reported):
        yield f'<article class="card finding {finding.severity}" id="{anchor}-{number}"><div>'
        yield titled(3, heading(finding))
        yield f'<p class="quiet">Since step {finding.step:,} · rule {finding.rule}</p>'
        if finding.source:
            yield f"<p><b>Line:</b> <samp>{escaped(finding.source)}</samp></p>"
        yield f"<p>{escaped(finding.evidence)}</p>"
        yield f"<p><b>Try:</b> {escaped(finding.advice)}</p></div>"
        if picture := _picture(run, finding, part):
            yield f'<div class="evidence">{picture}</div>'
        yield "</article>"


def around(history: History, mark: Mark) -> str:
    figure = new_figure(5, 4.6)
    steps.around(history, mark, figure)
    return image(figure, f"The steps around step {mark.step:,}")


def _picture(run: RunReport, finding: Finding, part: Callable[[TaskPart], str]) -> str:
    history, picture = run.history, finding.picture
    if picture == "":
        return ""
    if picture == "layer":
        figure = new_figure(5, 2.2)
        draw_evidence(history, finding, figure.add_subplot())
        return image(figure, f"{finding.statistic} of {finding.label} against the step")
    if picture == "curves":
        return "".join(_curves(history, finding))
    if picture != "steps":
        return part(picture) if run.parts[picture].charts else ""
    if mark := run.mark_of(finding):
        return around(history, mark)
    figure = new_figure(5, 3.4)
    steps.whole(history, finding.step, figure)
    return image(figure, "Every step's loss, gradient norm and learning rate")


def _curves(history: History, finding: Finding) -> Iterator[str]:
    named = dict.fromkeys([finding.statistic, *(RULES | HINTS)[finding.rule].needs])
    known = [name for name in named if np.isfinite(history.values(name)).any()]
    for statistic in known[:_MOST_CURVES]:
        figure = new_figure(5, 2.2)
        mark_onset(curves(history, statistic, ax=figure.add_subplot()), finding.step)
        yield image(figure, f"{statistic} against the step")


def checks(run: RunReport, anchor: str, is_open: bool) -> Iterator[str]:
    """What was found leads to its card. Rules that share a reason stand together."""
    listed = checklist(run.diagnosis)
    groups: dict[tuple[str, str], list[Check]] = {}
    for check in sorted(listed, key=lambda check: list(_SIGNS).index(check.state)):
        groups.setdefault((check.state, check.reason), []).append(check)
    contents = []
    for (state, reason), own in groups.items():
        contents.append(f'<p class="state"><b>{state.capitalize()}.</b> {escaped(reason)}</p>')
        items = "".join(_item(run, check, anchor) for check in own)
        contents.append(f'<ul class="checks {state.replace(" ", "-")}">{items}</ul>')
    counts = {state: sum(check.state == state for check in listed) for state in _SIGNS}
    tally = " · ".join(f"{count} {state}" for state, count in counts.items() if count)
    yield from fold(f'Checklist <span class="quiet">{tally}</span>', contents, is_open)


def _item(run: RunReport, check: Check, anchor: str) -> str:
    title, tone = escaped(title_of(check.rule)), ""
    if check.state == "found":
        title = f'<a href="#{anchor}-{run.reported.index(check.findings[0])}">{title}</a>'
        tone = f' class="{check.findings[0].severity}"'
    hint = ' <span class="quiet">(hint)</span>' * check.is_hint
    sign = f'<span class="sign">{_SIGNS[check.state]}</span>'
    return f'<li{tone} title="{check.rule}">{sign} {title}{hint}'
