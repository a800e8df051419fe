"""Activations from training's own forward pass, for a model that no probe can run."""

import dataclasses
import math

from tb_layerstats.core.activations import note_lack_of_room, statistics_of
from tb_layerstats.core.calls import Output
from tb_layerstats.core.measurement import Measurement
from tb_layerstats.core.model import Key
from tb_layerstats.faults import caught, is_out_of_memory
from tb_layerstats.selection import Selection
from tb_layerstats.stats import Array
from tb_layerstats.stats.activations import RANGES, ReducedActivation
from tb_layerstats.stats.device.activations import MOST_WAITING
from tb_layerstats.stats.reducer import Reducer
from tb_layerstats.storage.record import FROM_TRAINING, RUN


class HeardPass:
    """The outputs of the first call that training made of each model in one step."""

    def __init__(self, reducer: Reducer, selection: Selection) -> None:
        self.outputs: list[Output] = []
        self.size = 0
        """The examples in the first of these calls."""
        self._reducer, self._selection = reducer, selection
        self._reduced: dict[Key, ReducedActivation] = {}
        self._left_out: list[str] = []

    def add(self, output: Output, value: Array, examples: int) -> None:
        """`value` may be a view of training's own tensor. `examples` is 0 if it is unknown."""
        self.outputs.append(output)
        self.size = self.size or examples
        if output.same_as not in self._reduced and self._selection.selects(*output.key):
            with caught() as errors:
                try:
                    self._reduced[output.same_as] = self._reduce(output, value, examples)
                except Exception as error:
                    if not is_out_of_memory(error):
                        raise
                    errors.append(error)
                    self._left_out.append(output.layer.label)

    def _reduce(self, output: Output, value: Array, examples: int) -> ReducedActivation:
        bounds = RANGES.get(output.activation)
        # There is no second pass, so allowance is made for extreme values from the start.
        reduced = self._reducer.activation(
            value, False, bounds, output.unit_axis, is_extreme=True, is_trainings=True
        )
        reduced.add(value, examples)
        reduced.end_of_examples()
        if self._reducer.queue.waiting >= MOST_WAITING:
            for each in (*self._reduced.values(), reduced):
                each.finish()
        return reduced

    def write_to(self, out: Measurement) -> None:
        finished = {key: each for key, each in self._reduced.items() if each.finish()}
        for output in self.outputs:
            reduced = finished.get(output.same_as)
            if reduced and self._selection.selects(*output.key):
                out.add(tensor := output.describe(), statistics_of(output, reduced))
                if out.wants_summaries:
                    out.add_histogram("activation", tensor, reduced.histogram())
        note_lack_of_room(out, self._left_out)
        if finished:
            out.add(RUN, {"probe_size": self.size or math.nan})
            out.moment = dataclasses.replace(out.moment, activation_source=FROM_TRAINING)
