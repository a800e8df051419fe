"""Notes the lines at which a program builds its model, under `run` and `auto`.

None of the methods that are wrapped here is called by an ordinary step.
"""

import contextlib
import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import keras
from keras.optimizers import schedules

from tb_layerstats.backends.keras import private
from tb_layerstats.backends.keras.sources.notes import NOTES
from tb_layerstats.backends.keras.sources.stack import caller
from tb_layerstats.backends.patch import Place, SharedPatch, definer
from tb_layerstats.lines import user_line
from tb_layerstats.task.sources import Site

Note = Callable[[FrameType, Any, Any], None]
"""It is given the caller's frame, the object, and the method's result or the property's value."""


def noting() -> contextlib.AbstractContextManager[None]:
    return _PATCH.applied()


def _places() -> list[Place]:
    kinds = (each for each in vars(schedules).values() if isinstance(each, type))
    parts = keras.Loss, keras.Optimizer, *(each for each in kinds if "__init__" in vars(each))
    methods: list[tuple[type, str, Note]] = [
        *((each, "__init__", _part_made) for each in parts),
        (keras.DTypePolicy, "__init__", _policy_made),
        (keras.Layer, "__new__", _layer_made),
        (keras.Layer, "add_weight", _weight_added),
        (keras.Layer, "set_weights", _weights_set),
        (keras.Layer, "trainable", _frozen),
        (keras.Model, "load_weights", _loaded),
        (keras.Model, "compile", _compiled),
        (keras.Optimizer, "learning_rate", _rate_set),
        (private.Node, "__init__", _called_in_a_graph),
    ]
    return [
        (definer(owner, name), name, functools.partial(_followed_by, note))
        for owner, name, note in methods
    ]


_PATCH = SharedPatch(_places)


def _followed_by(note: Note, original: Any) -> Any:
    """`functools.wraps` keeps the signature, and Keras's module name, which AutoGraph spares."""
    if isinstance(original, staticmethod):
        return staticmethod(_followed_by(note, original.__func__))
    if isinstance(original, property):
        return original.setter(_followed_by(note, original.fset))

    @functools.wraps(original)
    def method(owner: object, /, *args: object, **kwargs: object) -> object:
        result = original(owner, *args, **kwargs)
        with contextlib.suppress(Exception):  # At worst a finding has no line.
            note(sys._getframe(1), owner, result)
        return result

    return method


def _layer_made(frame: FrameType, kind: type, layer: keras.Layer) -> None:
    NOTES.replace(layer, Site.MADE, line := caller(frame, layer, "__new__"))
    if line is None and isinstance(layer, keras.Model) and _is_loading(frame):
        NOTES.replace(layer, Site.LOADED, user_line())


def _is_loading(frame: FrameType | None) -> bool:
    while frame and not frame.f_globals.get("__name__", "").startswith(private.SAVING_MODULES):
        frame = frame.f_back
    return frame is not None


def _part_made(frame: FrameType, part: object, _: None) -> None:
    NOTES.replace(part, Site.MADE, caller(frame, part, "__init__"))


def _policy_made(frame: FrameType, policy: keras.DTypePolicy, _: None) -> None:
    """After `set_floatx`, the policy is made by whichever layer comes first."""
    if policy.variable_dtype not in ("float32", keras.config.floatx()):
        NOTES.replace(policy, Site.MADE, user_line())


def _called_in_a_graph(frame: FrameType, node: Any, _: None) -> None:
    is_operator = not isinstance(node.operation, keras.Layer)
    NOTES.add(node.operation, Site.CALLED, caller(frame, node.operation, "__call__", is_operator))


def _weight_added(frame: FrameType, layer: keras.Layer, weight: keras.Variable) -> None:
    site = Site.WEIGHTS if len(weight.shape) > 1 else Site.BIAS
    NOTES.add(layer, site, caller(frame, layer, "add_weight"))


def _weights_set(frame: FrameType, layer: keras.Layer, _: None) -> None:
    if line := caller(frame, layer, "set_weights"):
        NOTES.replace(layer, Site.LOADED, line)


def _loaded(frame: FrameType, model: keras.Model, _: None) -> None:
    NOTES.replace(model, Site.LOADED, caller(frame, model, "load_weights"))


def _frozen(frame: FrameType, layer: keras.Layer, _: None) -> None:
    """The setter of a model calls those of its layers, so they all get the user's line."""
    NOTES.replace(layer, Site.FROZEN, None if layer.trainable else user_line())


def _compiled(frame: FrameType, model: keras.Model, _: None) -> None:
    NOTES.replace(model, Site.UPDATE, caller(frame, model, "compile"))


def _rate_set(frame: FrameType, optimizer: keras.Optimizer, _: None) -> None:
    if line := user_line():
        NOTES.replace(optimizer, Site.RATE, line)
