"""What the routes answer about the trace. docs/routes.md describes each field."""

import numpy as np

from tb_layerstats.plugin.payloads import Json, packed
from tb_layerstats.stats.thinning import thinned
from tb_layerstats.storage.history import History
from tb_layerstats.storage.table import nullable
from tb_layerstats.storage.trace import STATISTICS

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


def layer_norms(history: History, first: int, last: int) -> Json:
    steps, layers, norms = history.trace.layer_norms(first, last)
    shown = slice(MAX_LAYER_STEPS)
    return {
        "count": len(steps),
        "steps": steps[shown].tolist(),
        "series": [
            {"layer": layer, "values": values}
            for layer, values in zip(layers, packed(norms[shown].T), strict=True)
        ],
    }
