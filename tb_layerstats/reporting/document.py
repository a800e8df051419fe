"""`report`, and the object that it returns."""

import functools
import os
import secrets
from collections.abc import Callable, Iterable, Mapping

from tb_layerstats.diagnosis import format_findings
from tb_layerstats.reporting import page, sheet
from tb_layerstats.reporting.panels import RunReport
from tb_layerstats.storage import hparams
from tb_layerstats.storage.history import History
from tb_layerstats.storage.logdir import load_runs
from tb_layerstats.storage.output_file import checked_output, replacing
from tb_layerstats.words import by_name, counted, printable

SUFFIXES = (".html", ".png", ".pdf", ".svg")


def report(logdir: str | os.PathLike[str]) -> "Report":
    """Gives the findings and figures of every run under `logdir`, as they are now.

    ```python
    ls.report("runs")  # As the last line of a notebook's cell, it shows itself.
    ls.report("runs").save("report.html")
    ```

    Args:
        logdir: The `log_dir` of one run, or a folder above several. Training may still go on.

    Raises:
        FileNotFoundError: The directory does not exist.
        ValueError: It holds no records.
    """
    logged: dict[str, bytes] = {}
    return Report(logdir, list(load_runs(logdir, hparams=logged)), logged)


class Report:
    """What `report` returns. It shows itself in a notebook, and prints as its verdicts."""

    def __init__(
        self,
        logdir: str | os.PathLike[str],
        histories: Iterable[History],
        logged: Mapping[str, bytes],
    ) -> None:
        """`logged` has what TensorBoard's HParams logged in each folder."""
        name = os.path.basename(os.path.abspath(logdir))
        self._runs = [RunReport(h, name) for h in sorted(histories, key=lambda h: by_name(h.run))]
        decoded = {folder: hparams.decode(content) for folder, content in logged.items()}
        self._hparams = hparams.assign(decoded, {run.history.run for run in self._runs})

    def save(
        self, path: str | os.PathLike[str], *, progress: Callable[[float], object] | None = None
    ) -> None:
        """Writes the whole report, with every run's figures.

        Args:
            path: Its suffix sets the format: .html for a page; .pdf, .svg or .png for print.
            progress: It is called with the share of the work that is done.
        """
        output, advance = checked_output(path, SUFFIXES), progress or (lambda share: None)
        with replacing(output) as partial:
            if partial.suffix == ".html":
                partial.write_text(page.whole(self._runs, self._hparams, advance), "utf-8")
            else:
                sheet.write(self._runs, partial, advance)

    def _repr_html_(self) -> str:
        """One report may be shown twice in a page, so each showing has anchors of its own."""
        return page.with_own_anchors(self._inline, secrets.token_hex(4))

    @functools.cached_property
    def _inline(self) -> str:
        return page.inline(self._runs, self._hparams)

    def __repr__(self) -> str:
        if len(self._runs) > 1:
            lines = [f"{run.history.run}: {run.verdict}" for run in self._runs]
            lines.insert(0, f"Layer Stats report on {counted(len(self._runs), 'run')}")
            return "\n".join(map(printable, lines))
        (run,) = self._runs
        head = [f"Layer Stats report. {run.title}: {run.summary}.", *run.remarks, run.conclusion]
        findings = [format_findings(run.findings)] * bool(run.findings)
        return "\n\n".join(["\n".join(map(printable, head)), *findings])
