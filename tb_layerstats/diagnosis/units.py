"""Units that carry no signal: dead, saturated, or copies of each other."""

from collections.abc import Iterator

from tb_layerstats.diagnosis.finding import Finding
from tb_layerstats.diagnosis.model import Model, last, others


def dead_units(model: Model) -> Iterator[Finding]:
    hits = _hidden_layers_over(model, "dead_fraction", 0.9)
    if hits:
        tensor, start, value = hits[0]
        yield model.finding(
            "dead_units",
            "error" if value == 1 else "warning",
            tensor,
            "dead_fraction",
            start,
            f"{value:.0%} of its units are zero on every probe example."
            + others([t.layer for t, _, _ in hits[1:]]),
            "Start its bias at zero, lower the learning rate, or use leaky_relu or gelu.",
        )


def saturated_units(model: Model) -> Iterator[Finding]:
    hits = _hidden_layers_over(model, "saturated_fraction", 0.9)
    if hits:
        tensor, start, value = hits[0]
        yield model.finding(
            "saturated_units",
            "warning",
            tensor,
            "saturated_fraction",
            start,
            f"{value:.0%} of its values sit at the ends of the activation's range."
            + others([t.layer for t, _, _ in hits[1:]]),
            "Scale the inputs to about unit variance, or use a smaller initializer.",
        )


def symmetric_init(model: Model) -> Iterator[Finding]:
    hits = []
    for row, spread in zip(model.kernels, model.values("unit_spread", model.kernels), strict=True):
        start = model.since(spread < 1e-5, spread)
        if start is not None and last(model.history.values("weight_norm")[row]) > 0:
            hits.append((model.tensors[row], start))
    if hits:
        tensor, start = hits[0]
        yield model.finding(
            "symmetric_init",
            "error",
            tensor,
            "unit_spread",
            start,
            "All its units have the same weights, so they act as one."
            + others([t.layer for t, _ in hits[1:]]),
            "Use a random kernel_initializer, such as the default.",
        )


def _hidden_layers_over(model: Model, statistic: str, limit: float) -> list:
    rows = [i for i in model.activations if not model.tensors[i].is_output]
    return [
        (model.tensors[row], start, last(values))
        for row, values in zip(rows, model.values(statistic, rows), strict=True)
        if (start := model.since(values >= limit, values)) is not None
    ]
