"""Says which layer is in trouble, since when, on what evidence, and what to try."""

import os
import warnings

import numpy as np

from tb_layerstats.diagnosis import gradients, units
from tb_layerstats.diagnosis.finding import Finding, format_findings
from tb_layerstats.diagnosis.model import split_models
from tb_layerstats.diagnosis.nonfinite import nonfinite
from tb_layerstats.record.history import History
from tb_layerstats.record.logdir import load_runs

__all__ = ["Finding", "diagnose", "diagnose_history", "format_findings"]

_RULES = (
    gradients.no_gradient,
    units.symmetric_init,
    units.dead_units,
    units.saturated_units,
    gradients.vanishing_gradient,
)


def diagnose(logdir: str | os.PathLike[str]) -> list[Finding]:
    """The findings of every run under `logdir`. Damaged data is skipped with a warning."""
    findings = []
    for history in load_runs(logdir):
        for notice in history.notices:
            warnings.warn(f"tb_layerstats: {history.run}: {notice}", stacklevel=2)
        findings += diagnose_history(history)
    return findings


def diagnose_history(history: History) -> list[Finding]:
    """The findings of one run."""
    if not history.records:
        return []
    with np.errstate(all="ignore"):
        if broken := nonfinite(history):
            return [broken]
        return [f for model in split_models(history) for rule in _RULES for f in rule(model)]
