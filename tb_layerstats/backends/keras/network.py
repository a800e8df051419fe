"""Keras and TensorFlow models, as the core meets them."""

import contextlib
from typing import cast

import keras

from tb_layerstats.backends.keras.engine import Engine
from tb_layerstats.backends.keras.model.step_inputs import StepInputs
from tb_layerstats.backends.keras.model.walk import KerasNode, ModelTree
from tb_layerstats.backends.keras.primitives import primitives
from tb_layerstats.backends.keras.probe.chunked import ChunkedProbe
from tb_layerstats.backends.keras.probe.examples import TensorExamples
from tb_layerstats.backends.keras.snapshots.writer import SnapshotWriter
from tb_layerstats.backends.keras.sources.gathering import KerasSources
from tb_layerstats.backends.keras.stock.choice import writing
from tb_layerstats.backends.keras.tap.base import KerasTap
from tb_layerstats.backends.keras.task import KerasTask
from tb_layerstats.core.options import Options
from tb_layerstats.core.protocols import Probe, Snapshots, Writer
from tb_layerstats.core.tap import LoopTap
from tb_layerstats.faults import Faults
from tb_layerstats.memory import Memory
from tb_layerstats.selection import Selection
from tb_layerstats.storage.keras_conventions import FRAMEWORK
from tb_layerstats.task.sources import SourceNotes


class KerasNetwork(ModelTree):
    """Implements `core.protocols.Network`."""

    framework = FRAMEWORK

    def __init__(self, models: object, selection: Selection, engine: Engine) -> None:
        super().__init__(models, selection)
        self.engine = engine
        self.lines = KerasSources(self)
        self.step_inputs = StepInputs()
        """During `fit()`, it knows what the model's `train_step` gives to the layers."""
        self._probes: dict[tuple[str, bool | None], ChunkedProbe] = {}

    @property
    def sources(self) -> SourceNotes:
        return self.lines.gathered()

    def is_chief(self) -> bool:
        return self.engine.is_chief(self.weights())

    @staticmethod
    def own_random_streams() -> contextlib.AbstractContextManager[None]:
        """It is static, so that a report which is put off does not keep the model alive."""
        return primitives().own_random_streams()

    def obstacle_to_probing(self) -> str:
        return primitives().obstacle()

    def read_examples(self, data: object, wanted: int, memory: Memory | None) -> TensorExamples:
        inputs = getattr(self.models.get(""), "inputs", None) or ()
        return TensorExamples.read(data, wanted, len(inputs), memory)

    def probe_roots(self) -> list[KerasNode]:
        """A model with no `call`, such as a GAN, stands for the models inside it."""
        nodes = self.nodes()
        shells = [node for node in nodes if node.parent is None and not _is_callable(node.module)]
        inner = [n for n in nodes if n.parent in shells and isinstance(n.module, keras.Model)]
        found = [n for n in nodes if (n.parent is None or n in inner) and _is_callable(n.module)]
        return found if self.step_inputs.are_custom is False else [*shells, *found]

    def probe(self, root: KerasNode, examples: TensorExamples, options: Options) -> Probe | None:
        """One that has measured step 0 on the first batch is used again, which saves a trace."""
        key = root.name, self.step_inputs.are_custom
        probe = self._probes.pop(key, None)
        if not (probe and probe.examples is examples and probe.take_up_new_examples()):
            probe = self._new_probe(root, examples, options)
        if probe:
            self.lines.note_pass([head.output.layer.name for head in probe.heads], probe.unheld)
        if probe and not examples.is_full:
            self._probes[key] = probe
        return probe

    def _new_probe(
        self, root: KerasNode, examples: TensorExamples, options: Options
    ) -> ChunkedProbe | None:
        arguments = self, root, examples, options
        are_custom = root.parent is None and self.step_inputs.are_custom
        can_call = getattr(root.module, "built", True) and _is_callable(root.module)
        if not are_custom:
            return self.engine.call_probe(*arguments) if can_call and are_custom is False else None
        plain = None
        with contextlib.suppress(Exception):
            plain = self.engine.call_probe(*arguments) if can_call else None
        try:
            probe = self.engine.step_probe(*arguments)
        except Exception:
            if plain is None:
                raise
            return plain
        if plain and plain.heads:
            probe.plain, probe.heads = plain, plain.heads
        return probe

    def tap(self, options: Options) -> LoopTap:
        if self.engine.loop_tap is None:
            raise RuntimeError(
                "Recorder needs Keras's TensorFlow back end. Set KERAS_BACKEND=tensorflow, or use "
                "the LayerStats callback, which also works on JAX and PyTorch."
            )
        tap = self.engine.loop_tap(self, options)
        own = cast(KerasTap, tap)
        self.lines.optimizers, own.on_observe = own.optimizers, self.lines.note_update
        return tap

    def task(self) -> KerasTask:
        return KerasTask(self, self.engine)

    def writer(self, directory: str, faults: Faults) -> Writer:
        return writing().RunWriter(directory, faults)

    def snapshots(self, log_dir: str, faults: Faults, expected: int) -> Snapshots:
        return SnapshotWriter(log_dir, self, self.engine, faults, expected)


def _is_callable(module: object) -> bool:
    if isinstance(module, keras.Layer):
        return type(module).call not in (keras.Layer.call, keras.Model.call)
    return callable(module)
