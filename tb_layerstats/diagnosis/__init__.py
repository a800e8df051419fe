"""Says which layer is in trouble, since when, on what evidence, and what to try."""

import os

from tb_layerstats.diagnosis.finding import Finding, format_findings
from tb_layerstats.diagnosis.verdict import Diagnosis, diagnose_history
from tb_layerstats.storage.logdir import load_runs

__all__ = ["Diagnosis", "Finding", "diagnose", "diagnose_history", "format_findings"]


def diagnose(logdir: str | os.PathLike[str], *, hints: bool = False) -> list[Finding]:
    """Checks every run under `logdir`. Damaged data is skipped with a warning.

    Args:
        logdir: The `log_dir` of one run, or a folder above several.
        hints: Adds entries of severity "hint", for what is often but not always wrong, and of
            severity "not checked", for each rule that could not run.

    Returns:
        A `Finding` for each cause of trouble, or an empty list if none was found. Each has
        `.rule`, `.run`, `.layer`, `.step`, `.severity`, `.evidence`, `.advice` and `.source`.
    """
    findings = []
    for history in load_runs(logdir):
        history.warn_of_notices(stacklevel=2)
        findings += diagnose_history(history, hints)
    return findings
