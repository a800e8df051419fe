"""Pieces of HTML that the parts of the page share."""

import html

from tb_layerstats.diagnosis import Finding
from tb_layerstats.diagnosis.catalog import RULES
from tb_layerstats.words import printable


def escaped(text: str) -> str:
    return html.escape(printable(text))


def heading(finding: Finding) -> str:
    where = f"<code>{escaped(finding.label)}</code>" if finding.layer else "the model"
    title = RULES[finding.rule].title
    return f'<span class="severity">{finding.severity}</span> {title} in {where}'
