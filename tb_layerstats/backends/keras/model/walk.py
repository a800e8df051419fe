"""Finds and names the layers and variables of what is observed."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np

from tb_layerstats.backends.keras.model import variables
from tb_layerstats.backends.keras.model.variables import is_real, is_variable, key_of
from tb_layerstats.backends.keras.primitives import Module, Variable, primitives
from tb_layerstats.backends.keras.private import sublayers
from tb_layerstats.backends.keras.tf_interop import is_tensorflows
from tb_layerstats.core.model import WeightValues
from tb_layerstats.selection import EVERYTHING, Selection
from tb_layerstats.stats.moments import Moments
from tb_layerstats.stats.ops import Array
from tb_layerstats.stats.reducer import Reducer
from tb_layerstats.storage import keras_conventions
from tb_layerstats.storage.record import Layer, Tensor

_LOOPS = (keras.layers.RNN, keras.layers.TimeDistributed)
_UNITS_LAST = tuple(
    getattr(keras.layers, name)
    for name in ("Dense", "EinsumDense", "Embedding", "RNN", "Permute", "Reshape")
)


@dataclass(eq=False)
class KerasWeight:
    """Implements `core.model.Weight`."""

    layer: str
    name: str
    variable: Variable
    key: int
    kind: str = ""
    """The class name of its layer."""

    def describe(self) -> Tensor:
        shape = tuple(-1 if size is None else int(size) for size in self.variable.shape)
        tensor = Tensor(self.layer, self.name, "weight", shape, bool(self.variable.trainable))
        return keras_conventions.described_weight(tensor, self.kind)

    def read(self, values: WeightValues | None = None) -> Array:
        return variables.read_in_place(self.variable) if values is None else values[self.key]

    def on_host(self, values: WeightValues | None = None) -> np.ndarray:
        return variables.read(self.variable) if values is None else np.asarray(values[self.key])

    def keep(self) -> np.ndarray | None:
        return variables.keep(self.variable)

    def origin(self, moments: Moments, values: WeightValues) -> str:
        return keras_conventions.origin(self.describe(), self.kind, moments.std)


Weights = Sequence[KerasWeight]


@dataclass(eq=False)
class KerasNode:
    """Implements `core.model.Node` for a layer, a `tf.Module` or a list of plain variables."""

    name: str
    module: Module
    parent: "KerasNode | None"
    looped: bool = False
    weights: list[KerasWeight] = field(default_factory=list)

    def describe(self) -> Layer:
        kind = type(self.module)
        is_own = kind is keras.layers.Lambda or not kind.__module__.startswith("keras.")
        layer = Layer(self.name, kind.__name__, _activation(self.module), is_own=is_own)
        return keras_conventions.described_layer(layer)

    def unit_axis(self, rank: int) -> int | None:
        layer = self.module
        if isinstance(layer, keras.layers.Softmax | keras.layers.BatchNormalization):
            axis = layer.axis[0] if isinstance(layer.axis, list | tuple) else layer.axis
            return max(axis % (rank + 1) - 1, 0)
        if (layout := getattr(layer, "data_format", None)) and isinstance(layout, str):
            return 0 if layout == "channels_first" else -1
        return -1 if isinstance(layer, _UNITS_LAST) else None


class ModelTree:
    """One model, or several under keys, with the user's choice of layers."""

    def __init__(self, models: object, selection: Selection = EVERYTHING) -> None:
        self.models, self.selection = _by_key(models), selection
        self.reducer = Reducer(primitives().ops)

    def nodes(self) -> list[KerasNode]:
        return _Walk(self.models).nodes

    def weights(self) -> list[KerasWeight]:
        return [weight for node in self.nodes() for weight in node.weights]

    def notes(self) -> list[str]:
        return []

    def is_built(self) -> bool:
        layers = (node.module for node in self.nodes())
        return all(layer.built for layer in layers if isinstance(layer, keras.Layer))


def optimizers_of(module: Module) -> list[keras.Optimizer]:
    """The optimizers that it holds as attributes, alone or in a list."""
    values = getattr(module, "__dict__", {}).values()
    held = (each for v in values for each in (v if isinstance(v, list | tuple) else [v]))
    return list({id(each): each for each in held if isinstance(each, keras.Optimizer)}.values())


def loss_name(loss: object) -> str:
    """What findings call it."""
    return loss if isinstance(loss, str) else getattr(loss, "__name__", None) or type(loss).__name__


def _by_key(models: Any) -> dict[str, Module]:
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


def _is_module(value: Module) -> bool:
    if is_tensorflows(value, "Module") and hasattr(value, "get_config"):
        refuse_legacy_keras(value)
    return isinstance(value, keras.Layer) or is_tensorflows(value, "Module")


def refuse_legacy_keras(model: keras.Model) -> None:
    if any(cls.__module__.startswith("tf_keras.") for cls in type(model).__mro__):
        raise TypeError(
            "tb_layerstats needs Keras 3, but this model was made with legacy tf_keras (Keras 2). "
            "Build it with `import keras`, and unset TF_USE_LEGACY_KERAS."
        )


def _is_variables(value: Module) -> bool:
    listed = isinstance(value, list | tuple) and value and all(map(is_variable, value))
    return bool(listed) or is_variable(value)


class _Walk:
    def __init__(self, models: Mapping[str, Module]) -> None:
        self.nodes: list[KerasNode] = []
        self._seen = {id(model) for model in models.values() if _is_module(model)}
        self._names = set(models)
        for key, model in models.items():
            root = KerasNode(key, model, None)
            self._visit(root, key and f"{key}/")
            if not key:  # The root is named last, so that it takes no child's name.
                name = model.name if _is_module(model) else "variables"
                root.name = _unique(name, self._names)
                for weight in root.weights:
                    weight.layer = root.name

    def _visit(self, node: KerasNode, prefix: str) -> None:
        self.nodes.append(node)
        for child in _children(node.module):
            if id(child) not in self._seen and not isinstance(child, keras.layers.InputLayer):
                self._seen.add(id(child))
                name = _unique(prefix + child.name, self._names)
                looped = node.looped or isinstance(node.module, _LOOPS)
                self._visit(KerasNode(name, child, node, looped), f"{name}/")
        taken, kind = {"output"}, type(node.module).__name__
        for name, variable in _variables(node.module):  # The children have claimed theirs by now.
            if (key := key_of(variable)) not in self._seen and is_real(variable):
                self._seen.add(key)
                node.weights.append(
                    KerasWeight(node.name, _unique(name, taken), variable, key, kind)
                )


def _children(module: Module) -> list[Module]:
    if isinstance(module, keras.Layer):
        return sublayers(module)
    return [value for _, value in _attributes(module) if _is_module(value)]


def _variables(module: Module) -> Iterator[tuple[str, Variable]]:
    if isinstance(module, keras.Layer):
        yield from ((variable.name, variable) for variable in module.weights)
    elif is_tensorflows(module, "Module"):
        for attribute, value in _attributes(module):
            if is_variable(value):
                name = value.name.split(":")[0].split("/")[-1]
                yield attribute if name == "Variable" else name, value
    else:
        for variable in primitives().nest.flatten(module):
            yield getattr(variable, "path", variable.name).split(":")[0], variable


def _attributes(module: Module) -> Iterator[tuple[str, Module]]:
    if is_tensorflows(module, "Module"):
        for name, value in vars(module).items():
            if not name.startswith("_self_"):  # Those attributes serve checkpoints.
                yield from ((name, leaf) for leaf in primitives().nest.flatten(value))


def _unique(name: str, taken: set[str]) -> str:
    candidate, number = name, 0
    while candidate in taken:
        number += 1
        candidate = f"{name}_{number}"
    taken.add(candidate)
    return candidate


def _activation(layer: Module) -> str:
    """It is known for Keras's own layers only, as another may do more after its `activation`."""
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
