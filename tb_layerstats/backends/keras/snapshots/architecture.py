"""Tells whether two models are the same but for their weights and names."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

import keras

from tb_layerstats.backends.keras.model.walk import KerasNode, ModelTree
from tb_layerstats.backends.keras.primitives import Module
from tb_layerstats.silence import without_warnings

# People change these when they resume or fine-tune, and no prediction depends on them.
_FREE_SETTINGS = {"name", "trainable", "seed", "dropout", "recurrent_dropout", "momentum"}
_FREE_LAYERS = ("Random", "Dropout", "Noise", "Regularization")


def nodes_of(key: str, model: object) -> list[KerasNode]:
    """Walks one model by itself, so that it keeps the layers that it shares with others."""
    return ModelTree({key: model} if key else model).nodes()


def describe(key: str, model: object) -> list[dict[str, Any]]:
    """Lists the layers for the manifest, without reading any variable's value."""
    return [
        {
            "name": node.name,
            "kind": type(node.module).__name__ if hasattr(node.module, "name") else "variables",
            "shapes": [list(weight.variable.shape) for weight in node.weights],
            "settings": _settings(node.module),
        }
        for node in nodes_of(key, model)
    ]


def difference(saved: Mapping[str, Any], model: object, settings: bool = True) -> str | None:
    """Says how `model` first differs from a model in the manifest.

    Names do not count, because Keras numbers layers anew in every build.
    """
    before, now = saved["layers"], describe(saved["key"], model)
    if len(before) != len(now):
        return f"the number of layers is {len(now) - 1}, not {len(before) - 1}"
    root, *layers = zip(before, now, strict=True)
    for old, new in (*layers, root):
        name = repr(new["name"])
        if old["kind"] != new["kind"]:
            return f"{name} is a {new['kind']}, not a {old['kind']}"
        if old["shapes"] != new["shapes"]:
            present, former = ([tuple(shape) for shape in each["shapes"]] for each in (new, old))
            return f"{name} has weights of shapes {present}, not {former}"
        # Only the settings that both have are compared, since Keras's releases add some.
        for setting, value in new["settings"].items() if settings else ():
            if old["settings"].get(setting, value) != value:
                return f"{name} has {setting}={value!r}, not {old['settings'][setting]!r}"
    return None


def in_saved_order(models: Mapping[str, Module], keys: Sequence[str]) -> list[Module]:
    """Goes by position unless the keys agree, since a list's keys are Keras's numbered names."""
    return [models[key] for key in keys] if set(models) == set(keys) else list(models.values())


def _settings(layer: Module) -> dict[str, Any]:
    """The plain arguments of Keras's own layers, such as `activation` and `strides`."""
    kind = type(layer)
    own = isinstance(layer, keras.Layer) and kind.__module__.startswith("keras.")
    if not own or isinstance(layer, keras.Model) or any(w in kind.__name__ for w in _FREE_LAYERS):
        return {}
    config = {}
    with contextlib.suppress(Exception), without_warnings():
        config = layer.get_config() | {"dtype": layer.dtype_policy.name}
    plain = {k: v for k, v in config.items() if k not in _FREE_SETTINGS and _is_plain(v)}
    return dict(json.loads(json.dumps(plain)))


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return len(value) <= 8 and all(isinstance(each, int) for each in value)
    return isinstance(value, bool | int | float | str) and value == value
