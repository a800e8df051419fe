"""The lines of each layer: what was noted of it, and what its own code says."""

from collections.abc import Collection, Iterator, Sequence

import keras

from tb_layerstats.backends.keras import private
from tb_layerstats.backends.keras.model.walk import KerasNode
from tb_layerstats.backends.keras.sources import syntax
from tb_layerstats.backends.keras.sources.notes import NOTES
from tb_layerstats.lines import Line
from tb_layerstats.task.sources import Site

Entry = tuple[Site, Line | None, str]
"""A site, its line and its subject."""

STEEP = ("sqrt", "rsqrt", "power", "pow", "norm")
"""The functions whose slope may be infinite at 0."""
UNSAFE = (*STEEP, "log", "log2", "log10", "log1p", "exp", "divide")
"""The functions that give NaN or Inf, or such a gradient, for some finite input."""
_ACTIVATIONS = ("softmax", "log_softmax", "sigmoid", "hard_sigmoid", "tanh", "relu")
_CUTS = ("stop_gradient", "detach")
_DEFAULTS = {
    Site.WEIGHTS: ("kernel_initializer", keras.initializers.GlorotUniform),
    Site.BIAS: ("bias_initializer", keras.initializers.Zeros),
}
"""If a layer with these starts badly, something else has set its weights."""


def of_layer(node: KerasNode) -> Iterator[Entry]:
    layer, name, made = node.module, node.name, _made(node)
    noted = NOTES.of(layer)
    # The line that only wraps the layers in a model says nothing about any of them.
    if node.parent or not isinstance(layer, keras.Model):
        yield Site.MADE, made, name
    yield Site.CALLED, noted.get(Site.CALLED), name
    loaded = [each[Site.LOADED] for each in map(NOTES.of, _lineage(node)) if Site.LOADED in each]
    if loaded:
        yield Site.LOADED, loaded[0], name
    if node.weights:
        for site, (argument, default) in _DEFAULTS.items():
            is_chosen = type(getattr(layer, argument, None)) is not default
            yield site, loaded[0] if loaded else noted.get(site, made) if is_chosen else None, name
        yield Site.PRECISION, NOTES.of(getattr(layer, "dtype_policy", None)).get(Site.MADE), name
        if not getattr(layer, "trainable", True):
            yield Site.FROZEN, noted.get(Site.FROZEN, made), name
    if getattr(layer, "weights", node.weights):
        yield Site.CUT, _cut_after(layer), name
    yield Site.NAN, _only_call(layer, UNSAFE), name
    yield Site.DROPOUT, _only_call(layer, ["dropout"]), name


def of_output(layer: object) -> Iterator[Entry]:
    """`layer` is the innermost one that returns an output of the model."""
    for name in _ACTIVATIONS:
        if line := _only_call(layer, [name]):
            yield Site.ACTIVATION, line, name


def of_unheld(layers: Sequence[keras.Layer], taken: Collection[str]) -> Iterator[Entry]:
    for layer in layers:
        if layer.name not in taken:
            yield Site.CALLED, NOTES.of(layer).get(Site.CALLED), layer.name


def places_in(layer: object, names: Collection[str]) -> list[Line | None]:
    """Where its `call` or its graph applies such functions. None is a place that is unknown."""
    if scope := _own_code(layer):
        return scope.place_of(names)
    return _lines_of(getattr(layer, "operations", ()), names)


def only(lines: Collection[Line | None]) -> Line | None:
    return next(iter(lines)) if len(set(lines)) == 1 else None


def _lineage(node: KerasNode | None) -> Iterator[object]:
    while node:
        yield node.module
        node = node.parent


def _made(node: KerasNode) -> Line | None:
    """One of Keras's layers passes its arguments on to those that it makes, such as a cell."""
    if line := NOTES.of(node.module).get(Site.MADE):
        return line
    parent = node.parent
    is_stock = parent and type(parent.module).__module__.startswith(private.LAYER_MODULES)
    return _made(parent) if parent and is_stock else None


def _own_code(layer: object) -> syntax.Scope | None:
    if isinstance(layer, keras.layers.Lambda):
        return syntax.scope_of(layer.function)
    return syntax.scope_of(getattr(layer, "call", layer))


def _only_call(layer: object, names: Collection[str]) -> Line | None:
    """The one line at which it applies such a function, in its `call` or in its graph."""
    if scope := _own_code(layer):
        return scope.only_call(names)
    return only(places_in(layer, names))


def _lines_of(operations: Sequence[object], names: Collection[str]) -> list[Line | None]:
    """A square, written as `x**2`, is a `Power` in a graph, and is harmless."""
    classes = {name.replace("_", "") for name in names} - {"power"}
    chosen = (op for op in operations if type(op).__name__.lower() in classes)
    return [NOTES.of(op).get(Site.CALLED) for op in chosen if not isinstance(op, keras.Layer)]


def _cut_after(layer: object) -> Line | None:
    """The only stop of a gradient in the function that calls it, or in what takes its output."""
    if takers := private.takers(layer):
        inside = (_only_call(each, _CUTS) for each in takers if _own_code(each))
        if line := only(_lines_of(takers, _CUTS)) or next(filter(None, inside), None):
            return line
    called = NOTES.of(layer).get(Site.CALLED)
    cut = (scope := syntax.scope_around(called)) and scope.only_call(_CUTS)
    return cut if cut and called and cut.number >= called.number else None
