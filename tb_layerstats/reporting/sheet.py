"""The report for print: one sheet for each run."""

import itertools
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path

import matplotlib.style
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure, FigureBase
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.text import Text

from tb_layerstats.diagnosis.catalog import RULES
from tb_layerstats.figures import heatmap
from tb_layerstats.figures.style import note
from tb_layerstats.figures.text import drawable, literal, shorten
from tb_layerstats.reporting.panels import STYLE, TONES, RunReport
from tb_layerstats.storage.history import History
from tb_layerstats.words import printable

MAX_RUNS_IN_IMAGE = 10
_WIDTH, _ROW_HEIGHT, _MARGIN = 9.0, 2.8, 0.12  # inches
_QUIET = "#616161"


def write(reports: Sequence[RunReport], path: Path, advance: Callable[[float], object]) -> None:
    """A PDF has a page for each run. In an SVG or PNG, the sheets stand one below the other."""
    if path.suffix != ".pdf" and len(reports) > MAX_RUNS_IN_IMAGE:
        raise ValueError(
            f"One image holds at most {MAX_RUNS_IN_IMAGE} runs, and there are {len(reports)}. "
            "Write .pdf or .html, or pass a directory with fewer runs."
        )
    with matplotlib.style.context(STYLE):
        if path.suffix == ".pdf":
            matplotlib.rcParams["pdf.fonttype"] = _font_type([each.history for each in reports])
            with PdfPages(path, metadata={"CreationDate": None}) as pdf:
                for done, report in enumerate(reports, 1):
                    pdf.savefig(_figure([_Sheet(report)]))
                    advance(done / len(reports))
            return
        figure = _figure([_Sheet(report) for report in reports])
        advance(0.5)
        metadata = {"Date": None} if path.suffix == ".svg" else None
        figure.savefig(path, dpi=300 if len(reports) <= 3 else 150, metadata=metadata)


def _font_type(histories: list[History]) -> int:
    """Publishers refuse Type 3, but matplotlib embeds many Asian fonts wrongly as Type 42."""
    names = [name for h in histories for t in h.tensors for name in (h.run, t.layer, t.name)]
    return 3 if drawable("".join(set("".join(names))))[1] else 42


class _Sheet:
    """A run's title, findings and remarks, above its panels."""

    def __init__(self, report: RunReport) -> None:
        self.history = history = report.history
        # Line charts and heat maps each get a column, so that its charts share their margins.
        kinds = itertools.groupby(report.panels, lambda panel: panel.function is heatmap)
        self.columns = [list(column) for _, column in kinds]
        self.rows = max(map(len, self.columns), default=0)
        self.lines: list[tuple[float, Text]] = []
        """Each line of text, with its baseline in inches from the top of the sheet."""
        self._add(shorten(report.title, 70), 13, gap=0.15, weight="bold")
        self._add(report.summary, gap=0.03, color=_QUIET)
        for remark in report.remarks:
            self._add(remark, color=_QUIET)
        for f in report.findings:
            heading = f"{f.severity.capitalize()}: {RULES[f.rule].title} {f.place}"
            self._add(heading, 9, gap=0.1, weight="bold", color=TONES[f.severity])
            if f.source:
                self._add(f"Line: {f.source}")
            self._add(f.evidence)
            self._add(f"Try: {f.advice}")
        if history.flaw or not report.findings:
            self._add(report.conclusion, gap=0.1)
        for i, gap in enumerate(report.gaps):
            self._add(f"Not checked: {gap}", gap=0.1 * (i == 0), color=_QUIET)
        self.heights = [self.lines[-1][0] + 0.15, _ROW_HEIGHT * self.rows + 0.01]

    def _add(
        self,
        text: str,
        size: float = 8,
        gap: float = 0,
        weight: str = "normal",
        color: str = "black",
    ) -> None:
        baseline = gap + (self.lines[-1][0] if self.lines else 0)
        letters = (960 if weight == "bold" else 1100) / size
        for line in textwrap.wrap(printable(text), int(letters)):
            baseline += 1.4 * size / 72
            self.lines.append(
                (baseline, literal(Text(size=size, weight=weight, color=color), line))
            )

    def draw(self, head: FigureBase, body: FigureBase) -> None:
        for baseline, line in self.lines:
            line.set_position((_MARGIN / _WIDTH, 1 - baseline / self.heights[0]))
            head.add_artist(line)
        across = len(self.columns)
        for x, column in enumerate(self.columns):
            for y, panel in enumerate(column):
                ax = body.add_subplot(self.rows, across, across * y + x + 1)
                panel.draw(self.history, ax).set_title(panel.title, loc="left", pad=16)
                caption = note(ax, panel.caption, (0, 1), (0, 6), fontsize="small", color=_QUIET)
                caption.set_in_layout(False)
        body.align_ylabels()


def _figure(sheets: list[_Sheet]) -> Figure:
    heights = [height for sheet in sheets for height in sheet.heights]
    layout = ConstrainedLayoutEngine(w_pad=_MARGIN, h_pad=0.1, wspace=0, hspace=0)
    figure = Figure(figsize=(_WIDTH, sum(heights)), layout=layout)
    parts = figure.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    for sheet, head, body in zip(sheets, parts[::2], parts[1::2], strict=True):
        sheet.draw(head, body)
    return figure
