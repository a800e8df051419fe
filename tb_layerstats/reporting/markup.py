"""Pieces of HTML that the parts of the page share."""

import html
from collections.abc import Iterable, Iterator

from tb_layerstats.diagnosis import Finding
from tb_layerstats.diagnosis.checklist import title_of
from tb_layerstats.words import printable


def escaped(text: str) -> str:
    return html.escape(printable(text))


def titled(level: int, markup: str) -> str:
    """The class keeps the heading out of a notebook's table of contents."""
    return f'<h{level} class="jp-toc-ignore">{markup}</h{level}>'


def heading(finding: Finding) -> str:
    where = f" in <code>{escaped(finding.label)}</code>" if finding.layer else ""
    title = escaped(title_of(finding.rule))
    return f'<span class="severity">{finding.severity}</span> {title}{where}'


def fold(summary: str, contents: Iterable[str], is_open: bool = False) -> Iterator[str]:
    yield f'<details class="card"{" open" * is_open}><summary>{summary}</summary>'
    yield from contents
    yield "</details>"
