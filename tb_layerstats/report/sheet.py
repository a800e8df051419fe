"""The report for print: one sheet for each run."""

import textwrap
from pathlib import Path

import matplotlib.style
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure, FigureBase

from tb_layerstats.diagnosis import diagnose_history
from tb_layerstats.diagnosis.finding import headline, printable
from tb_layerstats.export import Advance
from tb_layerstats.figures.text import drawable, literal, shorten
from tb_layerstats.record.history import History
from tb_layerstats.report.panels import STYLE, panels, remarks, run_title, summary

MAX_RUNS_IN_IMAGE = 10
_WIDTH, _ROW_HEIGHT, _LINE_HEIGHT = 9.0, 2.7, 0.155  # inches


def write(histories: list[History], path: Path, advance: Advance) -> None:
    """A PDF has a page for each run; in an SVG or PNG they stand one below the other."""
    if path.suffix != ".pdf" and len(histories) > MAX_RUNS_IN_IMAGE:
        raise ValueError(
            f"One image holds at most {MAX_RUNS_IN_IMAGE} runs, and there are {len(histories)}. "
            "Write .pdf or .html, or pass a directory with fewer runs."
        )
    with matplotlib.style.context(STYLE):
        if path.suffix == ".pdf":
            matplotlib.rcParams["pdf.fonttype"] = _font_type(histories)
            with PdfPages(path, metadata={"CreationDate": None}) as pdf:
                for done, history in enumerate(histories, 1):
                    pdf.savefig(_figure([_Sheet(history)]))
                    advance(done / len(histories))
            return
        sheets = []
        for history in histories:
            sheets.append(_Sheet(history))
            advance(0.2 * len(sheets) / len(histories))
        metadata = {"Date": None} if path.suffix == ".svg" else None
        _figure(sheets).savefig(path, dpi=300 if len(sheets) <= 3 else 150, metadata=metadata)


def _font_type(histories: list[History]) -> int:
    """Publishers refuse Type 3, but matplotlib embeds many Asian fonts wrongly as Type 42."""
    names = [name for h in histories for t in h.tensors for name in (h.run, t.layer, t.name)]
    return 3 if drawable("".join(set("".join(names))))[1] else 42


class _Sheet:
    """A run's title, findings and remarks, above its panels."""

    def __init__(self, history: History) -> None:
        self.panels = panels(history)
        self.rows = (len(self.panels) + 1) // 2
        self.lines: list[tuple[str, str]] = []
        self._add(f"{shorten(run_title(history), 80)}: {summary(history)}", "bold")
        for remark in remarks(history):
            self._add(remark)
        findings = diagnose_history(history)
        for finding in findings:
            self._add(headline(finding), "bold")
            self._add(f"{finding.evidence} Try: {finding.advice}")
        if history.records and not findings:
            self._add("No findings.")
        self.heights = [_LINE_HEIGHT * (len(self.lines) + 1.5), _ROW_HEIGHT * self.rows + 0.01]

    def _add(self, text: str, weight: str = "normal") -> None:
        width = 125 if weight == "bold" else 145
        self.lines += [(line, weight) for line in textwrap.wrap(printable(text), width)]

    def draw(self, head: FigureBase, body: FigureBase) -> None:
        for index, (line, weight) in enumerate(self.lines):
            y = 1 - _LINE_HEIGHT * (index + 1.5) / self.heights[0]
            literal(head.text(0.01, y, line, fontweight=weight))
        if self.panels:
            cells = body.add_gridspec(self.rows, 2)
            for index, panel in enumerate(self.panels):
                # A subfigure each, or a legend in one row would narrow the whole column.
                cell = body.add_subfigure(cells[index])
                panel.draw(ax=cell.add_subplot()).set_title(panel.title, loc="left")


def _figure(sheets: list[_Sheet]) -> Figure:
    heights = [height for sheet in sheets for height in sheet.heights]
    figure = Figure(figsize=(_WIDTH, sum(heights)), layout="constrained")
    parts = figure.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    for sheet, head, body in zip(sheets, parts[::2], parts[1::2], strict=True):
        sheet.draw(head, body)
    return figure
