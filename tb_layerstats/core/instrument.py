"""Takes one whole measurement. Training, `inspect` and replay all come this way."""

import contextlib
import dataclasses
import math
from typing import Generic, TypeVar

import numpy as np

from tb_layerstats.collector import young_collections_only
from tb_layerstats.core.frozen import Frozen
from tb_layerstats.core.information import estimator_name, is_built_in
from tb_layerstats.core.jobs import running_jobs
from tb_layerstats.core.measurement import Measurement
from tb_layerstats.core.model import WeightValues
from tb_layerstats.core.options import Options
from tb_layerstats.core.own_statistics import OwnStatistics
from tb_layerstats.core.probes import ProbeSet
from tb_layerstats.core.protocols import NanTracer, Network
from tb_layerstats.core.tap import Gradients
from tb_layerstats.core.variables import Reduced, measure_variables
from tb_layerstats.faults import Faults
from tb_layerstats.selection import matches
from tb_layerstats.storage.record import Layer, Moment
from tb_layerstats.task import study as task_study
from tb_layerstats.task.targets.audit import PART as AUDITING_TARGETS
from tb_layerstats.words import listed

_MOST_NAMES = 100
_N = TypeVar("_N", bound=Network, covariant=True)


class Instrument(Generic[_N]):
    def __init__(self, network: _N, options: Options, faults: Faults) -> None:
        self.network, self.options, self.faults = network, options, faults
        self.probes = ProbeSet(network, options)
        self._own = OwnStatistics(options.statistics, network.reducer)
        self._patterns_checked = self._has_traced_nan = False
        self._frozen = Frozen[Reduced](network.reducer)

    @young_collections_only()
    def measure(
        self,
        moment: Moment,
        gradients: Gradients | None = None,
        values: WeightValues | None = None,
        summaries: bool = True,
        is_outline: bool = False,
    ) -> Measurement:
        """Measures the present weights, or `values` in their place. A part that fails is absent.

        An outline names the tensors, for the study of the task, and holds no statistic.
        """
        network, options, gradients = self.network, self.options, gradients or Gradients()
        moment = dataclasses.replace(
            moment, framework=network.framework, own_statistics=tuple(options.statistics)
        )
        out = Measurement(moment, self.faults, self._own, summaries)
        out.is_outline = is_outline
        runs_user_code = options.statistics or not is_built_in(options.estimator)
        streams = network.own_random_streams() if runs_user_code else contextlib.nullcontext()
        device = contextlib.closing(network.reducer.queue)
        memory = network.reducer.memory.measuring()
        with np.errstate(all="ignore"), streams, memory, device, running_jobs(self.faults) as jobs:
            if is_outline:
                for weight in network.weights():
                    if network.selection.selects(weight.layer, weight.name):
                        out.add(weight.describe(), {})
                self.probes.outline(out, values or {})
            else:
                measure_variables(out, jobs, network, gradients, values, self._frozen)
                self.probes.measure(out, jobs, values, gradients.sums)
        out.values = values if self.probes.ready else None
        for tensor, statistics in self._own.finish():
            out.add(tensor, statistics)
        name = estimator_name(options.estimator) if self.probes.ready else ""
        out.moment = dataclasses.replace(out.moment, estimator=name)
        out.layers, out.sources = self.layers(), network.sources
        if not self._has_traced_nan and out.has_nonfinite_result():
            self._trace_nan(values)
        for note in network.notes():
            out.note(note)
        if not is_outline:
            self._warn_of_idle_patterns()
        return out

    @young_collections_only()
    def study_task(
        self, out: Measurement, study: task_study.TaskStudy, recent_loss: float = math.nan
    ) -> None:
        """Adds the summary of the task to a measurement that has just been taken."""
        scored, values, out.scored, out.values = out.scored, out.values, [], None
        probe = next(iter(self.probes.ready), None)
        reducer = self.network.reducer
        memory, device = reducer.memory.measuring(), contextlib.closing(reducer.queue)
        with self.faults.guard(task_study.PART), np.errstate(all="ignore"), memory, device:
            task = study.describe(probe, scored, out.moment.step, recent_loss)
            out.task = dataclasses.replace(task, layers_left_out=self._layers_left_out())
            if not out.is_outline:  # The audit takes a baseline from the scores only once.
                with self.faults.guard(AUDITING_TARGETS):
                    out.task = study.with_targets(out.task, probe, scored, out.moment.step)
            del scored  # The experiments may need its memory.
            experiments = self.probes.experiment(out, values)
            out.task = dataclasses.replace(out.task, experiments=experiments)

    def layers(self) -> dict[str, Layer]:
        """In call order. A layer that was not called follows the one declared before it."""
        called = {output.layer.name: output.layer for output in self.probes.outputs}
        following: dict[str, list[Layer]] = {}
        anchor = ""
        for node in self.network.nodes():
            if node.name not in called:
                following.setdefault(anchor, []).append(node.describe())
            elif node.parent is not None:
                anchor = node.name
        ordered = following.get("", [])
        for name, layer in called.items():
            ordered += [layer, *following.get(name, [])]
        return {layer.name: layer for layer in ordered}

    def _trace_nan(self, values: WeightValues | None) -> None:
        """Once is enough, since the weights are soon spoilt too."""
        self._has_traced_nan = True
        with self.faults.guard("finding the line of a NaN"):
            for probe in self.probes.ready:
                if isinstance(probe, NanTracer):
                    probe.trace_nan(values)

    def _layers_left_out(self) -> int:
        if not any(selection := self.network.selection):
            return 0
        weights = (weight.describe() for weight in self.network.weights())
        keys = [tensor.key for tensor in weights if tensor.trainable and tensor.is_kernel]
        keys += [output.key for output in self.probes.outputs]
        return len({layer for layer, name in keys if not selection.selects(layer, name)})

    def _warn_of_idle_patterns(self) -> None:
        network = self.network
        if self._patterns_checked or not any(network.selection):
            return
        pairs = [(weight.layer, weight.name) for weight in network.weights()]
        self._patterns_checked = bool(pairs)
        pairs += [output.key for output in self.probes.outputs]
        pairs += [(node.name, "output") for node in network.nodes() if node.parent]
        names = listed(sorted(map("/".join, pairs)), _MOST_NAMES)
        for argument, patterns in network.selection._asdict().items():
            for pattern in patterns if self._patterns_checked else ():
                if not any(matches(pattern, *pair) for pair in pairs):
                    self.faults.warn(
                        f"the {argument} pattern {pattern!r} matches nothing. Patterns apply to "
                        f'"layer" or "layer/tensor". The names are: {names}.'
                    )
