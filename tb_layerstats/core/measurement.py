"""A measurement while it is put together."""

import contextlib
import dataclasses
import math
from collections.abc import Mapping

import numpy as np

from tb_layerstats.core.model import WeightValues
from tb_layerstats.core.own_statistics import OwnStatistics
from tb_layerstats.faults import Faults
from tb_layerstats.stats.gradients import SquaredNorms, noise_scale
from tb_layerstats.storage import summaries
from tb_layerstats.storage.metadata import histogram_tag
from tb_layerstats.storage.record import RUN, Layer, Moment, Record, Tensor
from tb_layerstats.task.sources import SourceNotes
from tb_layerstats.task.study import Scored
from tb_layerstats.task.summary import Task
from tb_layerstats.words import labelled

Logs = Mapping[str, object] | None
_NONFINITE = (
    ("weight_nonfinite", "weight_masked", ""),
    ("activation_nonfinite", "activation_masked", ""),
    ("grad_nonfinite", "grad_masked", "the gradient of "),
)


class Mean:
    """The mean of a step's losses. It waits for no device until it is read as an array."""

    def __init__(self, values: list[object]) -> None:
        self.values = values

    def __array__(self, dtype: object = None, copy: object = None) -> np.ndarray:
        with np.errstate(all="ignore"):
            means = [np.asarray(value).astype(np.float64).mean() for value in self.values]
            return np.asarray(np.mean(means))


class Measurement:
    def __init__(
        self, moment: Moment, faults: Faults, own: OwnStatistics, wants_summaries: bool = True
    ) -> None:
        self.moment, self.faults, self.own = moment, faults, own
        self.wants_summaries = wants_summaries
        self.is_outline = False
        self.summaries: list[summaries.Value] = []
        self.layers: dict[str, Layer] = {}
        """The layers by name, in forward order."""
        self.scored: list[list[Scored]] = []
        """For each head of the first probe, its first batches."""
        self.values: WeightValues | None = None
        """The weights measured in place of the present ones, until the task is studied."""
        self.task: Task | None = None
        self.sources: SourceNotes | None = None
        self.window_steps = 0
        self.squared_norms: list[SquaredNorms] = []
        """The noise scale is computed from these when the epoch's length is known."""
        self._tensors: dict[tuple[str, str], Tensor] = {("", ""): RUN}
        self._rows: dict[tuple[str, str], dict[str, float]] = {("", ""): {}}

    def add(self, tensor: Tensor, statistics: Mapping[str, float]) -> None:
        """A value that is not finite is absent."""
        key = tensor.layer, tensor.name
        if not self._tensors.setdefault(key, tensor).shape and tensor.shape:
            self._tensors[key] = tensor  # It was first added by name only.
        row = self._rows.setdefault(key, {})
        for name, value in statistics.items():
            if math.isfinite(value):
                row[name] = value

    def add_logs(self, logs: Logs) -> None:
        """A NaN is kept here, because it is what training reported."""
        self._rows["", ""] |= {f"logs/{name}": value for name, value in numbers_in(logs).items()}

    def add_histogram(self, kind: str, tensor: Tensor, buckets: np.ndarray | None) -> None:
        if buckets is not None:
            tag = histogram_tag(kind, tensor.layer, tensor.name)
            self.summaries.append(summaries.histogram(tag, buckets))

    def note(self, sentence: str) -> None:
        if sentence not in self.moment.notes:
            self.moment = dataclasses.replace(self.moment, notes=(*self.moment.notes, sentence))

    def first_nonfinite(self) -> str | None:
        """Names the earliest tensor in forward order that holds NaN or Inf, other than a mask."""
        for tensor, row in self._ordered().items():
            for nonfinite, masked, word in _NONFINITE:
                if row.get(nonfinite) and masked not in row:
                    return word + self._label(tensor)
        return None if math.isfinite(self._rows["", ""].get("logs/loss", 0)) else "the loss"

    def has_nonfinite_result(self) -> bool:
        """Whether an output of the model holds NaN or Inf, other than a mask."""
        rows = (self._rows[key] for key, tensor in self._tensors.items() if tensor.is_output)
        return any(r.get("activation_nonfinite") and "activation_masked" not in r for r in rows)

    def record(self) -> Record:
        scale = noise_scale(self.squared_norms, self.moment.batch_size, self.moment.population)
        self._rows["", ""].pop("noise_scale", None)
        self.add(RUN, {"noise_scale": scale})
        rows = self._ordered()
        names = dict.fromkeys(tensor.layer for tensor in rows if tensor.layer)
        moment = dataclasses.replace(self.moment, task=self.task.encoded() if self.task else "")
        layers = (self.layers.get(name) or Layer(name) for name in names)
        return Record.build(moment, layers, rows, self.sources.encoded() if self.sources else "")

    def _label(self, tensor: Tensor) -> str:
        kind = self.layers.get(tensor.layer, Layer(tensor.layer)).kind
        return labelled(f"{tensor.layer}/{tensor.name}", kind)

    def _ordered(self) -> dict[Tensor, dict[str, float]]:
        place = {name: index for index, name in enumerate(["", *self.layers])}

        def position(tensor: Tensor) -> tuple:
            output = () if tensor.role == "weight" else (len(tensor.name), tensor.name)
            return place.get(tensor.layer, len(place)), output

        tensors = sorted(self._tensors.values(), key=position)
        return {tensor: self._rows[tensor.layer, tensor.name] for tensor in tensors}


def numbers_in(logs: Logs) -> dict[str, float]:
    """The single numbers among the logs. A value of any other kind is passed over."""
    numbers: dict[str, float] = {}
    for name, value in (logs or {}).items():
        if isinstance(value, Mapping):
            numbers |= numbers_in(value)
            continue
        with contextlib.suppress(Exception):  # Ragged and sparse values cannot become arrays.
            if (array := np.asarray(value)).size == 1 and array.dtype.kind not in "OSUc":
                numbers[str(name)] = float(array.item())
    return numbers
