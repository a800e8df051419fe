"""One model's share of a run, in the form that the rules ask about."""

from collections.abc import Iterator

import numpy as np

from tb_layerstats.diagnosis.finding import Finding, Severity
from tb_layerstats.record.history import History
from tb_layerstats.record.model import Tensor

LASTING = 3
"""Measurements in a row that make trouble during training worth reporting."""


class Model:
    """`weights`, `kernels` and `activations` are rows of the history, in forward order."""

    def __init__(self, history: History, rows: list[int]) -> None:
        self.history = history
        self.tensors = history.tensors
        self.steps = history.steps
        self.layers = {layer.name: layer for layer in history.layers}
        self.depth = {layer.name: i for i, layer in enumerate(history.layers)}
        self.activations = [i for i in rows if self.tensors[i].role == "activation"]
        self.weights = [
            i for i in rows if self.tensors[i].role == "weight" and self.tensors[i].trainable
        ]
        # Biases and scales often start at zero, or have no gradient by symmetry.
        self.kernels = [i for i in self.weights if sum(n > 1 for n in self.tensors[i].shape) > 1]
        self.untrained = len(history.steps) == 1 and history.steps[0] == 0
        self.lasting = 1 if self.untrained else LASTING

    def values(self, statistic: str, rows: list[int]) -> np.ndarray:
        return self.history.values(statistic)[rows]

    def since(self, holds: np.ndarray, values: np.ndarray) -> int | None:
        """The record from which a condition holds to the end, if that is long enough.

        Records in which `values` is absent neither count nor interrupt.
        """
        known = np.flatnonzero(~np.isnan(values))
        breaks = np.flatnonzero(~holds[known])
        streak = known[breaks[-1] + 1 :] if len(breaks) else known
        return int(streak[0]) if len(streak) >= self.lasting else None

    def finding(
        self,
        rule: str,
        severity: Severity,
        tensor: Tensor,
        statistic: str,
        record: int,
        evidence: str,
        advice: str,
    ) -> Finding:
        step = int(self.steps[record])
        run = self.history.run
        return Finding(
            rule, run, tensor.layer, step, severity, evidence, advice, tensor.name, statistic
        )


def split_models(history: History) -> Iterator[Model]:
    """A model ends where an output has been passed and the models' key changes."""
    rows: list[int] = []
    key, ended = "", False
    keyed = all("/" in tensor.layer for tensor in history.tensors if tensor.role == "activation")
    for row, tensor in enumerate(history.tensors):
        if tensor.role == "run":
            continue
        own = tensor.layer.partition("/")[0]
        if keyed and ended and own != key:
            yield Model(history, rows)
            rows, ended = [], False
        rows.append(row)
        key, ended = own, ended or tensor.is_output
    if rows:
        yield Model(history, rows)


def last(values: np.ndarray) -> float:
    """The latest value that is not absent."""
    known = values[~np.isnan(values)]
    return float(known[-1]) if len(known) else np.nan


def others(names: list[str], verb: str = "is") -> str:
    """A sentence on the further layers that show the same."""
    names = list(dict.fromkeys(names))
    if not names:
        return ""
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return f" The same holds for {', '.join(names[:3])}{more}."
