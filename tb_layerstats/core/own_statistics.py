"""Runs the functions that the user gave as `statistics=`."""

from collections.abc import Iterator

import numpy as np

from tb_layerstats.core.options import Observed, Statistics
from tb_layerstats.faults import Faults
from tb_layerstats.stats import Array
from tb_layerstats.stats.reducer import Reducer
from tb_layerstats.storage.record import Tensor


class OwnStatistics:
    """A variable and its gradient share a row, so one name cannot serve both.

    For the whole run, the name belongs to the kind for which the function first returns a value,
    or to weights if it does so for both. The other kind is stored as `<name>/<kind>`.
    """

    def __init__(self, functions: Statistics, reducer: Reducer) -> None:
        self.functions, self._reducer = functions, reducer
        self._owners: dict[str, str] = {}
        self._answers: list[tuple[str, str, Tensor, float]] = []

    def ask(
        self, faults: Faults, tensor: Tensor, kind: str, value: Array, weight: Array = None
    ) -> None:
        if not self.functions:
            return
        variable = None if weight is None else self._read_only(weight, is_live=True)
        shown = self._read_only(value, is_live=kind == "weight")
        observed = Observed(tensor.layer, tensor.name, shown, kind, variable)
        for name, function in self.functions.items():
            with faults.guard(f"the statistic {name!r}"):
                if (result := function(observed)) is not None:
                    self._answers.append((name, kind, tensor, float(result)))

    def finish(self) -> Iterator[tuple[Tensor, dict[str, float]]]:
        """Yields the answers, now that it is known which kinds each function answers for."""
        answers, self._answers = self._answers, []
        for name, kind, tensor, value in sorted(answers, key=lambda answer: answer[1] != "weight"):
            owns = kind == "activation" or self._owners.setdefault(name, kind) == kind
            yield tensor, {name if owns else f"{name}/{kind}": value}

    def _read_only(self, value: Array, is_live: bool) -> np.ndarray:
        """Converts types such as bfloat16 to float32, because few functions know them.

        A function may keep the array, so memory that training goes on to change is copied.
        """
        array = self._reducer.to_numpy(value)
        plain = array.dtype.kind in "biuf" and array.dtype.isbuiltin == 1
        view = array.astype(array.dtype if plain else np.float32, copy=is_live).view()
        view.flags.writeable = False
        return view
