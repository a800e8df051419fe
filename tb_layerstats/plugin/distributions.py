"""A layer's histograms over time, with the percentiles that the dashboard draws as bands."""

import numpy as np

from tb_layerstats.plugin.payloads import Json
from tb_layerstats.plugin.source import Source
from tb_layerstats.storage.history import History
from tb_layerstats.storage.metadata import histogram_tag

PERCENTILES = (0.0, 6.68, 15.87, 30.85, 50.0, 69.15, 84.13, 93.32, 100.0)
"""These are TensorBoard's own. In a Gaussian, the inner ones are half a deviation apart."""
_ROLES = {"weight": "weight", "gradient": "weight", "activation": "activation"}


def distributions(source: Source, history: History, layer: str) -> Json:
    wanted = {
        histogram_tag(kind, layer, tensor.name): {"kind": kind, "tensor": tensor.name}
        for kind, role in _ROLES.items()
        for tensor in history.tensors
        if tensor.layer == layer and tensor.role == role
    }
    found = source.histograms(history.run, list(wanted)) if wanted else {}
    results = []
    for tag, names in wanted.items():
        # Going by the history's steps leaves out what a restarted run has overwritten.
        latest = {point.step: point.numpy for point in found.get(tag, [])}
        steps = [s for s in history.steps.tolist() if s in latest and _is_histogram(latest[s])]
        if steps:
            values = [percentiles(latest[step]).tolist() for step in steps]
            buckets = [latest[step].tolist() for step in steps]
            results.append(names | {"steps": steps, "values": values, "buckets": buckets})
    return {"percentiles": PERCENTILES, "distributions": results}


def percentiles(buckets: np.ndarray) -> np.ndarray:
    """Takes rows of (left, right, count), and spreads the values evenly within each bucket."""
    left, right, count = buckets[buckets[:, 2] > 0].astype(np.float64).T
    below = np.cumsum(count)
    ranks = np.array(PERCENTILES) / 100 * below[-1]
    i = np.searchsorted(below, ranks)
    share = 1 - (below[i] - ranks) / count[i]
    return left[i] * (1 - share) + right[i] * share


def _is_histogram(value: np.ndarray) -> bool:
    return (
        value.dtype.kind == "f"
        and value.shape[1:] == (3,)
        and bool(np.isfinite(value).all() and (value[:, 2] > 0).any())
    )
