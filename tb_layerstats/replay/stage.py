"""One set of models and examples, into which snapshot after snapshot is loaded."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar, cast

import numpy as np

from tb_layerstats.backends.keras.engines.choice import engine
from tb_layerstats.backends.keras.model.arrays import on_host
from tb_layerstats.backends.keras.model.walk import KerasNode
from tb_layerstats.backends.keras.network import KerasNetwork
from tb_layerstats.backends.keras.primitives import Module
from tb_layerstats.backends.keras.probe.chunked import ChunkedProbe
from tb_layerstats.backends.keras.snapshots.architecture import nodes_of
from tb_layerstats.backends.keras.snapshots.evaluation import Evaluation, can_evaluate
from tb_layerstats.backends.keras.snapshots.layout import Snapshot
from tb_layerstats.core.at_rest import AtRest
from tb_layerstats.core.calls import Output
from tb_layerstats.core.instrument import Instrument
from tb_layerstats.core.model import Key
from tb_layerstats.core.options import Options
from tb_layerstats.faults import Faults
from tb_layerstats.replay.reader import Damaged, SnapshotReader
from tb_layerstats.selection import Selection
from tb_layerstats.words import listed

_T = TypeVar("_T")


class Unfit(ValueError):
    """Its message is a clause that says why a view does not fit the model."""


class _RenamedNetwork(KerasNetwork):
    """Calls the layers by the names that they had in the run."""

    def __init__(
        self, models: Mapping[str, Module], saved: list[dict], selection: Selection
    ) -> None:
        super().__init__(models.get("", models), selection, engine())
        self._names: dict[int, str] = {}
        for entry in saved:
            nodes = nodes_of(entry["key"], models[entry["key"]])
            for node, layer in zip(nodes, entry["layers"], strict=True):
                self._names.setdefault(id(node.module), layer["name"])

    def nodes(self) -> list[KerasNode]:
        nodes = super().nodes()
        for node in nodes:
            node.name = self._names.get(id(node.module), node.name)
            for weight in node.weights:
                weight.layer = node.name
        return nodes


class Stage:
    """Serves one call of `measure`, `draw` or `animate`.

    Without a reader there is one snapshot, step 0, which is the models as they are. Models that
    are `borrowed` belong to the user.
    """

    def __init__(
        self, reader: SnapshotReader | None, models: dict, borrowed: bool, options: Options
    ) -> None:
        self.reader, self._models, self._borrowed = reader, models, borrowed
        self.snapshots = reader.snapshots if reader else {0: Snapshot(0)}
        self.manifest = reader.manifest if reader else {"models": [], "include": (), "exclude": ()}
        self.network = _RenamedNetwork(models, self.manifest["models"], options.selection)
        self.instrument = Instrument(self.network, options, Faults(training=False))
        self.step = 0
        """The step whose weights are in the models."""
        self._setup: object = None
        self._shared: dict[object, Any] = {}
        self._traces: dict[object, Any] = {}

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Loads the last snapshot. Borrowed models get their own state back afterwards."""
        nodes = self.network.nodes() if self._borrowed and self.reader else []
        values = [(w.variable, w.on_host().copy()) for node in nodes for w in node.weights]
        layers = [(n.module, n.module.trainable) for n in nodes if hasattr(n.module, "trainable")]
        try:
            with self.network.own_random_streams(), np.errstate(all="ignore"):
                next(self.visit(reversed(self.snapshots)))
                yield
        finally:
            for variable, value in values:
                variable.assign(value)
            for layer, trainable in layers:
                if layer.trainable != trainable:
                    layer.trainable = trainable

    def visit(self, steps: Iterable[int]) -> Iterator[Snapshot]:
        """Yields each snapshot while it is loaded. A damaged one is skipped with a warning."""
        for step in filter(self.snapshots.__contains__, list(steps)):
            if self.reader:
                try:
                    self.reader.load_weights(step, self._models)
                except Damaged as error:
                    self.reader.skip(step, error)
                    continue
                states = self.snapshots[step].models
                setup = [(s.frozen, (s.compile or {}) | {"optimizer": None}) for s in states]
                if setup != self._setup:
                    self.reader.configure(step, self._models, keep_loss=self._borrowed)
                    self._setup, self._traces = setup, {}
            self.step = step
            yield self.snapshots[step]

    def shared(self, key: object, make: Callable[[], _T], is_trace: bool = False) -> _T:
        """Makes something costly once, or a trace once for each loss and set of frozen layers."""
        cache = self._traces if is_trace else self._shared
        if key not in cache:
            cache[key] = make()
        return cache[key]

    def at_rest(self) -> AtRest:
        """Measures the loaded snapshot, with batches as large as training's."""
        size = max(snapshot.batch_size for snapshot in self.snapshots.values())
        return self.shared(AtRest, lambda: AtRest(self.instrument, size), is_trace=True)

    def evaluate(self) -> dict[str, float]:
        """Computes the loss and metrics of the first model that is compiled and has targets."""
        for probe in self.probes:
            arguments = probe.root.module, probe.examples, probe.fixed_size
            if can_evaluate(probe.root.module, probe.examples):
                with self.instrument.faults.guard("evaluating the loss on the probe"):
                    make = functools.partial(Evaluation, engine(), *arguments, training=False)
                    return self.shared(probe, make, is_trace=True)()
        return {}

    @property
    def probes(self) -> list[ChunkedProbe]:
        """There is one for each model that runs on its examples, so there may be none."""
        return [] if self._obstacle else cast("list[ChunkedProbe]", self.instrument.probes.ready)

    def required_probes(self) -> list[ChunkedProbe]:
        if not self.probes:
            raise Unfit(self._obstacle or "it needs a model that can be called on examples")
        return self.probes

    @functools.cached_property
    def _obstacle(self) -> str:
        if not any(examples.size for examples in self.instrument.probes.examples.values()):
            return "it needs examples, and there are none. Pass some as data=(x, y)"
        try:
            self.instrument.probes.prepare()
        except ValueError as error:
            return " ".join(str(error).split())[:400].rstrip(".")
        return ""


def gather(
    probe: ChunkedProbe,
    outputs: Iterable[Output],
    reduce: Callable[[np.ndarray], np.ndarray] = np.array,
) -> list[np.ndarray]:
    """Collects each output over the probe, with `reduce` applied to chunk after chunk."""
    keys = [output.same_as for output in outputs]
    pieces: dict[Key, list[np.ndarray]] = {key: [] for key in keys}

    def consume(output: Output, value: object, _examples: int) -> None:
        if output.key in pieces:
            pieces[output.key].append(reduce(on_host(value)))

    for _ in probe.run(consume):
        pass
    return [np.concatenate(pieces[key]) for key in keys]


def output_name(output: Output) -> str:
    return output.layer.name if output.name == "output" else "/".join(output.key)


def quoted(names: Iterable[str]) -> str:
    return listed(map(repr, names))
