"""Has Keras make a train or test function around a step of ours."""

import contextlib
from collections.abc import Callable
from typing import Any

from tb_layerstats.backends.patch import Attribute


class NotReplaceable(Exception):
    """The model's present function has to stay."""


def make_function(model: Any, kind: str, step: Callable[..., Any] | None) -> Any:
    """A new function from Keras; the model keeps its present one."""
    name = f"{kind}_function"
    patch = Attribute(model, f"{kind}_step", step) if step else contextlib.nullcontext()
    with Attribute(model, name, None), patch:
        getattr(model, f"make_{name}")()
        return getattr(model, name)


def refuse_foreign(model: Any, kind: str, function: Any) -> None:
    """Raises unless `function` is one that Keras has made."""
    own = make_function(model, kind, None)
    if getattr(function, "__code__", None) is not getattr(own, "__code__", None):
        raise NotReplaceable(f"its {kind}_function has been replaced by other code")


def refusal(loss: str, reason: object) -> str:
    return (
        f"{loss}, as observing this model could change its training: {reason}. "
        "Call model.compile() again before fit() to have them."
    )
