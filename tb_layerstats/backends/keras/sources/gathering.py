"""Puts together the lines of one run, as they are known at a measurement."""

import contextlib
import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from types import FrameType

import keras

from tb_layerstats.backends.keras.model.walk import KerasNode, ModelTree
from tb_layerstats.backends.keras.sources import layers, training
from tb_layerstats.backends.keras.sources.layers import Entry
from tb_layerstats.backends.keras.sources.notes import NOTES
from tb_layerstats.lines import Line
from tb_layerstats.task.sources import Site, SourceNotes

_logger = logging.getLogger("tb_layerstats")


class KerasSources:
    def __init__(self, tree: ModelTree) -> None:
        self.optimizers: Mapping[int, keras.Optimizer] = {}
        """The tap keeps here the optimizer of each variable that has had a gradient, by its key."""
        self._tree, self._notes = tree, SourceNotes()
        self._fit: training.FitLines | None = None
        self._outputs: list[str] = []
        self._unheld: list[keras.Layer] = []
        self._loop_losses: dict[int, Line | None] = {}
        """For each optimizer of a hand-written loop."""
        self._state: object = None

    def note_fit(self, optimizers: Mapping[int, keras.Optimizer]) -> None:
        self.optimizers, self._state, self._fit = optimizers, None, None
        with _quietly():
            self._fit = training.FitLines(self._tree.models[""])

    def note_update(self, frame: FrameType, optimizer: object) -> None:
        """See `training.note_update`. Only an optimizer's first update is looked at."""
        if id(optimizer) not in self._loop_losses:
            self._loop_losses[id(optimizer)] = self._state = None
            with _quietly():
                self._loop_losses[id(optimizer)] = training.note_update(frame, optimizer)

    def note_pass(self, outputs: Sequence[str], unheld: Sequence[keras.Layer]) -> None:
        """Takes the names of the outputs' layers, and the layers that the model does not hold."""
        self._outputs, self._unheld, self._state = [*outputs], [*unheld], None

    def gathered(self) -> SourceNotes:
        optimizers = self.optimizers
        if (state := (NOTES.version, len(optimizers))) != self._state:
            self._state = state
            self._notes.clear()
            with _quietly():
                for entry in self._entries(optimizers):
                    self._notes.note(*entry)
        return self._notes

    def _entries(self, optimizers: Mapping[int, keras.Optimizer]) -> Iterator[Entry]:
        nodes = {node.name: node for node in self._tree.nodes()}
        model, fit = self._tree.models.get(""), self._fit
        updated = defaultdict(list)
        for node in nodes.values():
            yield from layers.of_layer(node)
            if Site.LOADED in NOTES.of(node.module) and node.parent is None:
                yield Site.LOADED, NOTES.of(node.module)[Site.LOADED], ""
            for optimizer in {optimizers.get(weight.key) for weight in node.weights} - {None}:
                updated[optimizer].append(node.name)
        for name in self._outputs:
            yield from layers.of_output(nodes[name].module) if name in nodes else ()
        yield from layers.of_unheld(self._unheld, nodes)
        yield from ((Site.LOSS, line, "") for line in self._loop_losses.values())
        if fit and isinstance(model, keras.Model):
            yield from fit.of_data()
            yield from training.of_losses(model, fit.compiled)
            yield from _of_operations(model, list(nodes.values()))
            if not updated and type(model).train_step is keras.Model.train_step:
                updated[model.optimizer] = []
        yield from training.of_optimizers(updated, model, fit)


def _of_operations(model: keras.Model, nodes: Sequence[KerasNode]) -> Iterator[Entry]:
    unweighted = [node for node in nodes if not node.weights]
    searches = (Site.UNSAFE, layers.UNSAFE, nodes), (Site.STEEP, layers.STEEP, unweighted)
    for site, names, among in searches:
        places = [line for node in among for line in layers.places_in(node.module, names)]
        yield site, layers.only(places + training.places_in_losses(model, names)), ""


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """At worst a finding has no line, which deserves no warning."""
    try:
        yield
    except Exception as error:
        _logger.debug("finding the program's lines failed", exc_info=error)
