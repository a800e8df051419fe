"""The examples and the probe of each observed model."""

import contextlib
import dataclasses
import functools
from collections.abc import Container, Iterator, Mapping

from tb_layerstats.collector import young_collections_only
from tb_layerstats.core.activations import PART, ProbeStatistics
from tb_layerstats.core.calls import Output
from tb_layerstats.core.examples import Examples
from tb_layerstats.core.heard import HeardPass
from tb_layerstats.core.jobs import Jobs
from tb_layerstats.core.measurement import Measurement
from tb_layerstats.core.model import Node, WeightValues
from tb_layerstats.core.options import Options
from tb_layerstats.core.protocols import CannotProbe, CannotProbeNow, Network, Probe
from tb_layerstats.faults import Faults, caught, cause_of, is_out_of_memory
from tb_layerstats.stats.labels import UNKNOWN
from tb_layerstats.storage.record import FROM_PROBE
from tb_layerstats.task.experiments.experimenter import PART as EXPERIMENTING
from tb_layerstats.task.experiments.experimenter import Experimenter
from tb_layerstats.task.outcomes import NO_EXAMPLES, Experiments
from tb_layerstats.words import listed

_ENOUGH_TO_TELL = 8
"""With fewer examples than this, all may well be of one class by chance."""
_FROM_TRAINING = (
    "Activations are those of training's own forward pass, without information, attention or "
    "precision-recall."
)
_NOT_FORESEEN = "Activations are absent, as this step was over before they could be listened for."
NO_ROOM = "there is no room in memory to run a copy of it"
_NOT_PROBED = "The probe could not run, as the run's notes or warnings say."
_NOT_HEARD = "Activations are absent, as no call of a layer was heard, as inside a compiled graph."


class ProbeSet:
    def __init__(self, network: Network, options: Options) -> None:
        self.examples: dict[str, Examples] = {}
        """By the name of the model to run them through. The name "" offers them to every model."""
        self.awaits_examples = False
        """None have come yet only because the first step was not heard."""
        self.can_listen = False
        """Whether the back end fills `heard` once there is a `reason_to_listen`."""
        self.reason_to_listen = ""
        """Why no probe runs any more, as a clause."""
        self.heard: dict[int, HeardPass] = {}
        """By the step whose measurement they belong to."""
        self._latest_heard: list[Output] = []
        self._has_given_data = self._is_provisional = False
        self.memory = None if options.sizes_the_probe else network.reducer.memory
        """The budget to which the examples keep, unless they are exempt."""
        self._network, self._options = network, options
        self._probes: dict[str, Probe] = {}
        self._statistics: dict[str, ProbeStatistics] = {}
        self._failures: dict[str, str] = {}
        self._experimenter = Experimenter(network.reducer)

    @property
    def ready(self) -> list[Probe]:
        return list(self._probes.values())

    @property
    def outputs(self) -> list[Output]:
        return [output for probe in self.ready for output in probe.outputs] or self._latest_heard

    def stop_probing(self, reason: str) -> None:
        """It is for good, so that a run changes the source of its activations at most once."""
        self.reason_to_listen = self.reason_to_listen or reason
        self.examples, self._probes, self._statistics = {}, {}, {}

    def read(self, data: object, batch_size: int = 0) -> None:
        """Takes the examples from `data=`, or raises. `batch_size` is training's, if known."""
        names = {node.name for node in self._network.probe_roots()}
        roots = {node.name for node in self._network.nodes() if node.parent is None}
        several = len(roots) > 1 or names != roots
        keyed = several and isinstance(data, Mapping) and data and set(data) <= names
        parts = data if keyed and isinstance(data, Mapping) else {"": data}
        size, self._has_given_data = self._options.most_examples, True
        read = self._network.read_examples
        self.examples = {name: read(part, size, self.memory) for name, part in parts.items()}
        for examples in self.examples.values():
            examples.batch_size = batch_size or examples.batch_size

    @property
    def has_all_examples(self) -> bool:
        if not self.examples:
            return not self.awaits_examples
        return all(examples.is_full for examples in self.examples.values())

    @property
    def gathered(self) -> int:
        return max((examples.size for examples in self.examples.values()), default=0)

    def close(self) -> None:
        """Stops taking examples, so that all measurements see the same ones."""
        for examples in self.examples.values():
            examples.close()

    @contextlib.contextmanager
    def as_they_are(self) -> Iterator[None]:
        """Inside, the examples so far can be measured. Later measurements may still have more."""
        self._is_provisional = not self.has_all_examples
        try:
            yield
        finally:
            if self._is_provisional:
                self._probes, self._statistics, self._is_provisional = {}, {}, False

    @young_collections_only()
    def prepare(self) -> None:
        """Makes a probe for each model that is built. Raises if one cannot run its examples."""
        failed: list[str] = []
        waiting: list[str] = []
        with caught() as errors:
            for node in self._network.probe_roots():
                if self._is_covered(node) or (node.parent and node.parent.name in waiting):
                    continue
                try:
                    if not self._prepare(node):
                        waiting.append(node.name)
                except CannotProbe as error:
                    return self.stop_probing(str(error))
                except Exception as error:
                    errors.append(error)
                    if self.can_listen and is_out_of_memory(error):
                        return self.stop_probing(NO_ROOM)
                    if self.can_listen and not self._has_given_data:
                        return self.stop_probing(f"a copy of it failed ({cause_of(error)})")
                    failed.append(node.name)
                    self._failures[node.name] = cause_of(error)
            # Examples that are offered to several models need to fit just one.
            if errors and not ("" in self.examples and self._probes):
                raise ValueError(
                    f"{failed[0]!r} cannot run on the probe's examples. Pass examples that it "
                    f"takes, as data=(x, y). It raised {type(errors[0]).__name__}: {errors[0]}"
                ) from errors[0]

    def try_to_prepare(self, faults: Faults) -> None:
        with faults.guard(PART, "They are left out"):
            self.prepare()

    def measure(
        self, out: Measurement, jobs: Jobs, values: WeightValues | None, trained: Container[int]
    ) -> None:
        """`trained` holds the keys of the weights that had gradients."""
        self.try_to_prepare(out.faults)
        if self._is_provisional and self._probes and not any(p.wants_more for p in self.ready):
            self._is_provisional = False
            self.close()
        if values is None or all(weight.key in values for weight in self._network.weights()):
            with caught() as errors:
                try:
                    self._run_probes(out, jobs, values)
                except CannotProbe as error:
                    errors.append(error)
                    self.stop_probing(str(error))
        if self._probes:
            self._name_the_unseen(out, trained)
        elif self.reason_to_listen:
            with out.faults.guard(PART):
                self._add_heard(out)

    def outline(self, out: Measurement, values: WeightValues) -> None:
        """Names the outputs, and keeps the first scores. `measure` will report any fault."""
        failures = dict(self._failures)
        with caught() as errors:
            try:
                self.prepare()
                if not all(weight.key in values for weight in self._network.weights()):
                    return
                for index, probe in enumerate(self.ready):
                    probe.expect_round(self._experimenter.round_due(out.moment.step))
                    scores = probe.first_scores(values)
                    out.scored = out.scored if index else [[each] for each in scores]
                    for output in probe.outputs:
                        if self._network.selection.selects(*output.key):
                            out.add(output.describe(), {})
            except Exception as error:
                self._failures = failures  # Otherwise it would not be tried again, nor reported.
                return errors.append(error)
        if self._probes:
            out.moment = dataclasses.replace(out.moment, activation_source=FROM_PROBE)

    def expect_stop(self, step: int) -> None:
        """The last round of experiments is then no later than this step."""
        self._experimenter.last_step = step

    def experiment(self, out: Measurement, values: WeightValues | None) -> Experiments:
        """Runs a round if one is due and the probes have served this measurement."""
        experimenter, step = self._experimenter, out.moment.step
        is_probed = out.moment.activation_source == FROM_PROBE
        if self.reason_to_listen:
            experimenter.excuse(f"The model cannot be probed: {self.reason_to_listen}.")
        elif failure := next(iter(self._failures), None):
            experimenter.excuse(f"{failure} cannot run on the probe's examples.")
        elif not is_probed:
            experimenter.excuse(_NOT_PROBED if self._probes else NO_EXAMPLES)
        if is_probed and self._probes and experimenter.round_due(step) is not None:
            subjects = {
                name: functools.partial(probe.subject, values=values)
                for name, probe in self._probes.items()
            }
            with out.faults.guard(EXPERIMENTING):
                experimenter.run(step, subjects)
        return experimenter.summary()

    def _run_probes(self, out: Measurement, jobs: Jobs, values: WeightValues | None) -> None:
        number = self._experimenter.round_due(out.moment.step)
        for index, name in enumerate(self._probes):
            try:
                self._probes[name].expect_round(number)
                each = self._statistics_of(name)
                each.estimates_information = not self._is_provisional
                if not self._is_provisional:
                    self._warn_of_one_class(out, each)
                each.measure(out, jobs, values, is_first=not index)
                out.moment = dataclasses.replace(out.moment, activation_source=FROM_PROBE)
            except CannotProbe:
                raise
            except CannotProbeNow as error:
                out.note(str(error))
            except Exception as error:
                if is_out_of_memory(error):
                    if self.can_listen:
                        raise CannotProbe(NO_ROOM) from error
                    out.note("Activations are absent, as there was no room for them in memory.")
                out.faults.report(PART, error)

    def _add_heard(self, out: Measurement) -> None:
        why = f"The model cannot be probed: {self.reason_to_listen}."
        heard = self.heard.pop(out.moment.step, None)
        if not self.can_listen:
            out.note(message := f"{why} Its activations are absent.")
            out.faults.warn(message)
        elif heard and heard.outputs:
            self._latest_heard = heard.outputs
            heard.write_to(out)
            out.note(f"{why} {_FROM_TRAINING}")
        else:
            out.note(f"{why} {_NOT_HEARD if heard else _NOT_FORESEEN}")

    def _statistics_of(self, name: str) -> ProbeStatistics:
        """These are set up late, as the probe's size may depend on training's batch size."""
        if name not in self._statistics:
            probe = self._probes[name]
            self._statistics[name] = ProbeStatistics(probe, self._network, self._options)
        return self._statistics[name]

    def _prepare(self, node: Node) -> bool:
        """Returns False if the model has to be tried again later."""
        examples = self.examples.get(node.name) or self.examples.get("")
        if not examples or node.name in self._probes or node.name in self._failures:
            return True
        probe = self._network.probe(node, examples, self._options) if examples.size else None
        if probe:
            self._probes[node.name] = probe
        return probe is not None

    def _name_the_unseen(self, out: Measurement, trained: Container[int]) -> None:
        seen = {output.layer.name for output in self.outputs}
        at_rest, weights = out.moment.fixed_weights, self._network.weights()
        trains = (w for w in weights if (w.describe().trainable if at_rest else w.key in trained))
        training = {weight.layer for weight in trains} - seen
        nodes = self._network.nodes()
        training -= {node.parent.name for node in nodes if node.parent and node.name in seen}
        by_reason: dict[str, list[str]] = {}
        for node in nodes:
            wanted = node.parent and self._network.selection.selects(node.name, "output")
            if node.name in training and wanted and not node.looped:
                by_reason.setdefault(self._reason(node), []).append(node.describe().label)
        for reason, names in by_reason.items():
            message = f"No activations are recorded for {listed(names)}: {reason}."
            out.note(message)
            out.faults.warn(message, key=reason)

    def _reason(self, layer: Node) -> str:
        roots = {root.name for root in self._network.probe_roots()}
        node: Node | None = layer
        while node and node.name not in roots:
            node = node.parent
        if node is None or self._is_covered(node) or node.name in self._probes:
            unseen = "the probe's pass does not call them, or only inside a loop or a branch"
            return getattr(layer, "why_unseen", "") or unseen
        # Where the parent failed too, that is the deeper cause.
        failure = self._failures.get(node.parent.name if node.parent else "")
        failure = failure or self._failures.get(node.name)
        why = f"cannot run on the probe's examples ({failure})" if failure else "has no examples"
        return f"{node.name!r} {why}. Give it its own, as in data={{{node.name!r}: inputs}}"

    def _is_covered(self, root: Node) -> bool:
        return root.parent is not None and root.parent.name in self._probes

    @staticmethod
    def _warn_of_one_class(out: Measurement, each: ProbeStatistics) -> None:
        classifies = any(head.task != "regression" for head in each.probe.heads)
        labels = each.labels if classifies and each.size >= _ENOUGH_TO_TELL else None
        if labels is not None and len(set(labels) - {UNKNOWN}) == 1:
            out.faults.warn(
                "the probe holds examples of one class only, so I(T;Y) and precision-recall "
                "say nothing. Pass examples of every class as data=(x, y), or shuffle the "
                "training data."
            )
