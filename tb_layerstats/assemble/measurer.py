"""Takes one whole measurement."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from tb_layerstats.assemble.activations import PART, ProbeMeasurer
from tb_layerstats.assemble.information import estimator_name
from tb_layerstats.assemble.jobs import running_jobs
from tb_layerstats.assemble.measurement import Measurement
from tb_layerstats.assemble.variables import Gradients, measure_variables
from tb_layerstats.capture.examples import Examples
from tb_layerstats.capture.probe import Probe
from tb_layerstats.capture.randomness import own_random_streams
from tb_layerstats.capture.stateless import WeightValues
from tb_layerstats.capture.walk import Node, Subject, matches
from tb_layerstats.faults import Faults, caught
from tb_layerstats.options import Options
from tb_layerstats.record.model import Layer, Moment
from tb_layerstats.words import listed

_MOST_NAMES = 100


class Measurer:
    def __init__(self, subject: Subject, options: Options, faults: Faults) -> None:
        self.subject, self.options, self.faults = subject, options, faults
        self.examples: dict[str, Examples] = {}
        """By the name of the model to run them through; "" offers them to every model."""
        self.probes: dict[str, ProbeMeasurer] = {}
        self._tried: set[str] = set()
        self._patterns_checked = False

    def read_data(self, data: Any) -> None:
        """Takes the probe's examples from `data=`. Raises if it holds none."""
        names = {node.name for node in self._targets()}
        several = len(self.subject.models) > 1 or names != {self.subject.nodes()[0].name}
        keyed = several and isinstance(data, Mapping) and data and set(data) <= names
        parts = data if keyed else {"": data}
        self.examples = {k: Examples.read(v, self.options.probe_size) for k, v in parts.items()}

    def prepare_probes(self) -> None:
        """Traces the models that are built by now. Raises if one cannot run its examples."""
        failed = []
        with caught() as errors:
            for node in self._targets():
                try:
                    self._prepare_probe(node)
                except Exception as error:
                    errors.append(error)
                    failed.append(node.name)
            # Examples that are offered to several models need to fit just one.
            if errors and not ("" in self.examples and self.probes):
                raise ValueError(
                    f"{failed[0]!r} cannot run on the probe's examples. Pass examples that it "
                    f"takes, as data=(x, y). It raised {type(errors[0]).__name__}: {errors[0]}"
                ) from errors[0]

    def measure(
        self,
        moment: Moment,
        gradients: Gradients | None = None,
        values: WeightValues | None = None,
        summaries: bool = True,
    ) -> Measurement:
        """Measures the present weights, or `values` in their place. A part that fails is absent."""
        out = Measurement(moment, self.faults, self.options.statistics, summaries)
        with np.errstate(all="ignore"), own_random_streams(), running_jobs(self.faults) as jobs:
            checksum = measure_variables(out, jobs, self.subject, gradients or Gradients(), values)
            with self.faults.guard(PART, "They are left out"):
                self.prepare_probes()
            if values is None or all(weight.key in values for weight in self.subject.weights()):
                for index, measurer in enumerate(self.probes.values()):
                    with self.faults.guard(PART):
                        measurer.measure(out, jobs, values, is_first=not index)
        name = estimator_name(self.options.estimator) if self.probes else ""
        out.moment = dataclasses.replace(out.moment, fingerprint=checksum, estimator=name)
        out.layers = self.layers()
        self._warn_of_one_class()
        self._warn_of_idle_patterns()
        return out

    def _prepare_probe(self, node: Node) -> None:
        examples = self.examples.get(node.name) or self.examples.get("")
        built = getattr(node.module, "built", True)
        if examples and examples.size and built and node.name not in self._tried:
            self._tried.add(node.name)
            probe = Probe(self.subject, node, examples, self.options.task)
            self.probes[node.name] = ProbeMeasurer(probe, self.subject, self.options)

    def _targets(self) -> list[Node]:
        """The models to probe. One with no `call`, such as a GAN, stands for the models in it."""
        nodes = self.subject.nodes()
        roots = [node for node in nodes if node.parent is None]
        inner = [
            node
            for node in nodes
            if node.parent in roots
            and not _is_callable(node.parent.module)
            and isinstance(node.module, keras.Model)
        ]
        return [node for node in nodes if node in (*roots, *inner) and _is_callable(node.module)]

    def layers(self) -> dict[str, Layer]:
        """In call order. A layer that was not called follows the one declared before it."""
        called = {o.layer.name: o.layer for m in self.probes.values() for o in m.probe.outputs}
        following: dict[str, list[Layer]] = {}
        anchor = ""
        for node in self.subject.nodes():
            if node.name not in called:
                following.setdefault(anchor, []).append(node.describe())
            elif node.parent is not None:
                anchor = node.name
        ordered = following.get("", [])
        for name, layer in called.items():
            ordered += [layer, *following.get(name, [])]
        return {layer.name: layer for layer in ordered}

    def _warn_of_one_class(self) -> None:
        for measurer in self.probes.values():
            classifies = any(head.task != "regression" for head in measurer.probe.heads)
            if classifies and measurer.labels is not None and np.ptp(measurer.labels) == 0:
                self.faults.warn(
                    "the probe holds examples of one class only, so I(T;Y) and precision-recall "
                    "say nothing. Pass examples of every class as data=(x, y), or shuffle the "
                    "training data."
                )

    def _warn_of_idle_patterns(self) -> None:
        subject = self.subject
        if self._patterns_checked or not (subject.include or subject.exclude):
            return
        pairs = [(weight.layer, weight.name) for weight in subject.weights()]
        self._patterns_checked = bool(pairs)
        pairs += [output.key for m in self.probes.values() for output in m.probe.outputs]
        pairs += [(node.name, "output") for node in subject.nodes() if node.parent]
        names = listed(sorted(map("/".join, pairs)), _MOST_NAMES)
        for argument, patterns in (("include", subject.include), ("exclude", subject.exclude)):
            for pattern in patterns if self._patterns_checked else ():
                if not any(matches(pattern, *pair) for pair in pairs):
                    self.faults.warn(
                        f"the {argument} pattern {pattern!r} matches nothing. Patterns apply to "
                        f'"layer" or "layer/tensor". The names are: {names}.'
                    )


def _is_callable(module: Any) -> bool:
    if isinstance(module, keras.Layer):
        return type(module).call not in (keras.Layer.call, keras.Model.call)
    return callable(module)
