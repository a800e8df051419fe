"""The steps of a trace that deserve a closer look, as the dashboard and the report mark them."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np

from tb_layerstats.diagnosis.evidence.episodes import AROUND, episodes_of
from tb_layerstats.diagnosis.finding import Finding
from tb_layerstats.storage.trace import Trace


class Mark(NamedTuple):
    kind: Literal["spike", "diverged", "nonfinite"]
    """The name of the rule that reports such a step."""
    step: int
    first: int
    last: int
    """From `first` to `last`, the steps show what was ordinary before it and what followed."""


def marks_of(trace: Trace, findings: Iterable[Finding]) -> list[Mark]:
    """Every leap, the first step that is not finite, and the one that a finding blames."""
    found = [
        Mark(
            "diverged" if e.has_diverged else "spike", e.step, *_around(trace, e.step, e.peak_step)
        )
        for e in episodes_of(trace)
    ]
    bad = trace.steps[trace.nonfinite("loss") | trace.nonfinite("grad_global_norm")]
    blamed = bad[np.isin(bad, [f.step for f in findings if f.rule == "nonfinite"])]
    for step in {*bad[:1].tolist(), *blamed.tolist()}:
        found.append(Mark("nonfinite", step, *_around(trace, step, step)))
    return sorted(found, key=lambda mark: mark.step)


def _around(trace: Trace, step: int, peak: int) -> tuple[int, int]:
    last = min(peak, step + 3 * AROUND) + AROUND
    return max(step - AROUND, int(trace.steps[0])), min(last, int(trace.steps[-1]))
