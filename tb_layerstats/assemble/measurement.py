"""A measurement while it is put together."""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np

from tb_layerstats.faults import Faults
from tb_layerstats.options import Observed, Statistics
from tb_layerstats.record.metadata import histogram_tag
from tb_layerstats.record.model import RUN, Layer, Moment, Record, Tensor
from tb_layerstats.summary import values


class Measurement:
    def __init__(
        self, moment: Moment, faults: Faults, statistics: Statistics, summaries: bool = True
    ) -> None:
        self.moment, self.faults = moment, faults
        self.wants_summaries = summaries
        self.summaries: list[values.Value] = []
        self.layers: dict[str, Layer] = {}
        """In forward order."""
        self._statistics = statistics
        self._tensors: dict[tuple[str, str], Tensor] = {("", ""): RUN}
        self._rows: dict[tuple[str, str], dict[str, float]] = {("", ""): {}}

    def add(self, tensor: Tensor, statistics: Mapping[str, float]) -> None:
        """A value that is not finite is absent."""
        key = tensor.layer, tensor.name
        self._tensors.setdefault(key, tensor)
        finite = {name: value for name, value in statistics.items() if math.isfinite(value)}
        self._rows.setdefault(key, {}).update(finite)

    def add_logs(self, logs: Mapping[str, object] | None) -> None:
        """A NaN stays: it is what training reported."""
        self._rows["", ""] |= {f"logs/{name}": value for name, value in numbers_in(logs).items()}

    def add_histogram(self, kind: str, tensor: Tensor, buckets: np.ndarray | None) -> None:
        if buckets is not None:
            tag = histogram_tag(kind, tensor.layer, tensor.name)
            self.summaries.append(values.histogram(tag, buckets))

    def add_custom(
        self, tensor: Tensor, kind: str, value: np.ndarray, weight: np.ndarray | None = None
    ) -> None:
        """Runs the user's statistics. Where one answers for a variable and for its gradient, the
        second answer is named `<name>/gradient`."""
        if not self._statistics:
            return
        observed = Observed(
            tensor.layer,
            tensor.name,
            _read_only(value),
            kind,
            None if weight is None else _read_only(weight),
        )
        row = self._rows.get((tensor.layer, tensor.name), {})
        for name, function in self._statistics.items():
            with self.faults.guard(f"the statistic {name!r}"):
                if (result := function(observed)) is not None:
                    taken = kind == "gradient" and name in row
                    self.add(tensor, {f"{name}/gradient" if taken else name: float(result)})

    def note(self, sentence: str) -> None:
        if sentence not in self.moment.notes:
            self.moment = dataclasses.replace(self.moment, notes=(*self.moment.notes, sentence))

    def first_nonfinite(self) -> str | None:
        """What holds NaN or Inf, in words; the earliest in forward order."""
        for tensor, row in self._ordered().items():
            for kind, word in (("weight", ""), ("activation", ""), ("grad", "the gradient of ")):
                if row.get(f"{kind}_nonfinite"):
                    return f"{word}{tensor.layer}/{tensor.name}"
        return None if math.isfinite(self._rows["", ""].get("logs/loss", 0)) else "the loss"

    def record(self) -> Record:
        rows = self._ordered()
        names = dict.fromkeys(tensor.layer for tensor in rows if tensor.layer)
        return Record.build(self.moment, (self.layers.get(n, Layer(n)) for n in names), rows)

    def _ordered(self) -> dict[Tensor, dict[str, float]]:
        place = {name: index for index, name in enumerate(["", *self.layers])}

        def position(tensor: Tensor) -> tuple:
            output = () if tensor.role == "weight" else (len(tensor.name), tensor.name)
            return place.get(tensor.layer, len(place)), output

        tensors = sorted(self._tensors.values(), key=position)
        return {tensor: self._rows[tensor.layer, tensor.name] for tensor in tensors}


def numbers_in(logs: Mapping[str, object] | None) -> dict[str, float]:
    """The single numbers among Keras's logs."""
    numbers: dict[str, float] = {}
    for name, value in (logs or {}).items():
        if isinstance(value, Mapping):
            numbers |= numbers_in(value)
        elif (array := np.asarray(value)).size == 1 and array.dtype.kind not in "OSUc":
            numbers[str(name)] = float(array.item())
    return numbers


def _read_only(array: np.ndarray) -> np.ndarray:
    """NumPy's own types only: few functions know bfloat16."""
    view = array.view() if array.dtype.kind in "biuf" and array.dtype.isbuiltin == 1 else None
    view = array.astype(np.float32) if view is None else view
    view.flags.writeable = False
    return view
