"""What the routes answer about the trace. docs/routes.md describes each field."""

import numpy as np

from tb_layerstats.plugin.payloads import Json, packed
from tb_layerstats.stats.thinning import thinned
from tb_layerstats.storage.history import History
from tb_layerstats.storage.table import nullable
from tb_layerstats.storage.trace import STATISTICS, Flag, Trace

STRETCHES = 1000
MAX_LAYER_STEPS = 512


def trace(history: History, first: int, last: int) -> Json:
    whole = history.trace
    start, stop = np.searchsorted(whole.steps, [first, last + 1])
    rows = whole.rows[start:stop]
    bad = {name: whole.nonfinite(name)[start:stop] for name in STATISTICS}
    kept = [thinned(rows[name], STRETCHES) for name in STATISTICS]
    # An absent value is NaN too, so a true NaN could otherwise be thinned away in its favour.
    kept += [thinned(flags, STRETCHES) for flags in bad.values() if flags.any()]
    # The slider shows the loss at each measurement.
    kept.append(np.flatnonzero(np.isin(rows["step"], history.steps)))
    chosen = np.unique(np.concatenate(kept))
    sent = rows[chosen]
    return {
        "count": len(rows),
        "steps": sent["step"].tolist(),
        "epochs": sent["epoch"].tolist(),
        "batches": sent["batch"].tolist(),
        "values": {name: nullable(sent[name]) for name in STATISTICS},
        "nonfinite": {name: sent["step"][flags[chosen]].tolist() for name, flags in bad.items()},
    }


def _onset(trace: Trace, step: int) -> int | None:
    """The first leap, NaN or Inf in the unbroken stretch of kept steps that holds `step`."""
    kept = trace.layer_norms().steps
    stretches = np.split(kept, np.flatnonzero(np.diff(kept) > 1) + 1)
    stretch = next(each for each in stretches if each[-1] >= step)
    bad = trace.nonfinite("loss") | trace.nonfinite("grad_global_norm")
    leaps = np.intersect1d(
        trace.steps[trace.flagged(Flag.LOSS_LEAP | Flag.NORM_LEAP) | bad], stretch
    )
    return int(leaps[0]) if len(leaps) else None


def layer_norms(history: History, first: int, last: int) -> Json:
    steps, layers, norms = history.trace.layer_norms(first, last)
    shown = slice(MAX_LAYER_STEPS)
    return {
        "count": len(steps),
        "onset": _onset(history.trace, steps[0]) if len(steps) else None,
        "steps": steps[shown].tolist(),
        "series": [
            {"layer": layer, "values": values}
            for layer, values in zip(layers, packed(norms[shown].T), strict=True)
        ],
    }
