"""Finds and names the layers and variables of what is observed."""

import fnmatch
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras
import tensorflow as tf

from tb_layerstats.capture.private import sublayers
from tb_layerstats.capture.variables import is_real, is_variable, key_of
from tb_layerstats.record.model import Layer


@dataclass(eq=False)
class Weight:
    layer: str
    name: str
    variable: Any
    key: int


@dataclass(eq=False)
class Node:
    """A layer, a `tf.Module`, or a collection of plain variables."""

    name: str
    module: Any
    parent: "Node | None"
    weights: list[Weight] = field(default_factory=list)

    def describe(self, name: str | None = None) -> Layer:
        return Layer(name or self.name, type(self.module).__name__, _activation(self.module))


class Subject:
    """One model, or several under keys, with the user's choice of layers."""

    def __init__(self, models: Any, include: Sequence[str] = (), exclude: Sequence[str] = ()):
        self.models = _by_key(models)
        self.include, self.exclude = tuple(include), tuple(exclude)

    def nodes(self) -> list[Node]:
        """Parents before children. Walked anew each time, as models build themselves late."""
        return _Walk(self.models).nodes

    def weights(self) -> list[Weight]:
        """Every variable once, selected or not."""
        return [weight for node in self.nodes() for weight in node.weights]

    def is_built(self) -> bool:
        layers = (node.module for node in self.nodes())
        return all(layer.built for layer in layers if isinstance(layer, keras.Layer))

    def selects(self, layer: str, tensor: str) -> bool:
        if self.include and not any(matches(p, layer, tensor) for p in self.include):
            return False
        return not any(matches(p, layer, tensor) for p in self.exclude)


def matches(pattern: str, layer: str, tensor: str) -> bool:
    """A pattern for a layer covers what it encloses, and its later calls."""
    parts = layer.split("/")
    names = ["/".join(parts[: depth + 1]) for depth in range(len(parts))]
    first_call = layer.rpartition("#")[0] or layer
    names += [first_call, f"{layer}/{tensor}", f"{first_call}/{tensor}"]
    return pattern in names or any(fnmatch.fnmatchcase(name, pattern) for name in names)


def _by_key(models: Any) -> dict[str, Any]:
    if _is_module(models) or _is_variables(models):
        return {"": models}
    if isinstance(models, list | tuple) and models and all(map(_is_module, models)):
        taken: set[str] = set()
        return {_unique(model.name, taken): model for model in models}
    if (
        isinstance(models, Mapping)
        and models
        and all(isinstance(key, str) and key for key in models)
        and all(_is_module(model) or _is_variables(model) for model in models.values())
    ):
        return dict(models)
    raise TypeError(
        "Expected a Keras 3 model, a tf.Module, a list of variables, or a dict that names several "
        f'of those, such as {{"generator": g, "critic": d}}. Received: {models!r:.200}'
    )


def _is_module(value: Any) -> bool:
    if isinstance(value, tf.Module) and hasattr(value, "get_config"):
        refuse_legacy_keras(value)
    return isinstance(value, keras.Layer | tf.Module)


def refuse_legacy_keras(model: Any) -> None:
    if any(cls.__module__.startswith("tf_keras.") for cls in type(model).__mro__):
        raise TypeError(
            "tb_layerstats needs Keras 3, but this model was made with legacy tf_keras (Keras 2). "
            "Build it with `import keras`, and unset TF_USE_LEGACY_KERAS."
        )


def _is_variables(value: Any) -> bool:
    listed = isinstance(value, list | tuple) and value and all(map(is_variable, value))
    return bool(listed) or is_variable(value)


class _Walk:
    def __init__(self, models: Mapping[str, Any]) -> None:
        self.nodes: list[Node] = []
        self._seen = {id(model) for model in models.values()}
        self._names = set(models)
        for key, model in models.items():
            root = Node(key, model, None)
            self._visit(root, key and f"{key}/")
            if not key:  # last, so that it takes no child's name
                name = model.name if _is_module(model) else "variables"
                root.name = _unique(name, self._names)
                for weight in root.weights:
                    weight.layer = root.name

    def _visit(self, node: Node, prefix: str) -> None:
        self.nodes.append(node)
        for child in _children(node.module):
            if id(child) not in self._seen and not isinstance(child, keras.layers.InputLayer):
                self._seen.add(id(child))
                name = _unique(prefix + child.name, self._names)
                self._visit(Node(name, child, node), f"{name}/")
        taken = {"output"}
        for name, variable in _variables(node.module):  # the children have claimed theirs
            if (key := key_of(variable)) not in self._seen and is_real(variable):
                self._seen.add(key)
                node.weights.append(Weight(node.name, _unique(name, taken), variable, key))


def _children(module: Any) -> list[Any]:
    if isinstance(module, keras.Layer):
        return sublayers(module)
    return [value for _, value in _attributes(module) if _is_module(value)]


def _variables(module: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(module, keras.Layer):
        yield from ((variable.name, variable) for variable in module.weights)
    elif isinstance(module, tf.Module):
        for attribute, value in _attributes(module):
            if is_variable(value):
                name = value.name.split(":")[0].split("/")[-1]
                yield attribute if name == "Variable" else name, value
    else:
        for variable in tf.nest.flatten(module):
            yield getattr(variable, "path", variable.name).split(":")[0], variable


def _attributes(module: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(module, tf.Module):
        for name, value in vars(module).items():
            if not name.startswith("_self_"):  # checkpoint bookkeeping
                yield from ((name, leaf) for leaf in tf.nest.flatten(value))


def _unique(name: str, taken: set[str]) -> str:
    candidate, number = name, 0
    while candidate in taken:
        number += 1
        candidate = f"{name}_{number}"
    taken.add(candidate)
    return candidate


def _activation(layer: Any) -> str:
    """Known for Keras's own layers only: another may do more after its `activation`."""
    if not type(layer).__module__.startswith("keras."):
        return ""
    if isinstance(layer, keras.layers.ReLU):
        if layer.negative_slope:
            return "leaky_relu"
        return "relu6" if layer.max_value == 6 else "relu"
    if isinstance(layer, keras.layers.Softmax):
        return "softmax"
    if isinstance(layer, keras.layers.LeakyReLU):
        return "leaky_relu"
    function = getattr(layer, "activation", None)
    name = getattr(function, "__name__", "")
    return name if name != "linear" and getattr(keras.activations, name, 0) is function else ""
