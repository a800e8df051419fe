"""What a record says of the task: summaries of its data, its losses and its loop.

docs/task.md defines each number. One that is unknown is NaN.
"""

import dataclasses
import functools
import json
import math
import typing
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Values:
    """Of the finite values in some arrays."""

    low: float = math.nan
    high: float = math.nan
    mean: float = math.nan
    std: float = math.nan
    nonfinite: int = 0

    @property
    def size(self) -> float:
        return math.hypot(self.mean, self.std)


@dataclass(frozen=True)
class Stream:
    """The first batches of training, or of validation."""

    examples: int = 0
    is_whole: bool = False
    """They stand for all of the data."""
    inputs: Values = Values()
    has_integer_inputs: bool = False
    padding: float = math.nan
    """For integer sequences, the share of entries in a run of zeros at either end."""
    targets: Values = Values()
    classes: dict[str, float] = field(default_factory=dict)
    """Each label's share, where each example has one of a few."""
    repeats: float = math.nan
    """How often an example has the label of the one a batch earlier, or, if that is rarer, of
    another in its own batch: 0 by chance, 1 always."""
    is_sorted: bool = False
    """Targets that are no labels only ever rise, or only ever fall."""
    is_weighted: bool = False
    """Examples count differently in training's loss."""


@dataclass(frozen=True)
class Fit:
    """How one output, its targets and its loss go together."""

    layer: str = ""
    loss_name: str = ""
    expects: str = ""
    """What the loss takes, to judge by its behaviour: "values", "probability", "probabilities",
    "log_probabilities", "sigmoid_logits", "softmax_logits", "several_units", or unknown."""
    gives: str = ""
    """The activation that the output has, by declaration or by its values."""
    is_forgiven: bool = False
    """The framework hands the loss what went into that activation."""
    output_shape: tuple[int, ...] = ()
    """For one example, with the classes last, as `target_shape` is."""
    target_shape: tuple[int, ...] = ()
    outputs: Values = Values()
    targets: Values = Values()
    target_sums: Values = Values()
    """Over the classes, where there is a target for each."""
    broadcasts: bool = False
    """The loss compares each output with targets that are not its own."""
    is_weighted: bool = False
    """The loop weighs or masks what the loss returns, or the targets carry rewards."""
    goes_negative: bool = False
    loss: float = math.nan
    loss_is_nonfinite: bool = False
    constant_loss: float = math.nan
    reachable_loss: float = math.nan
    """That of the targets themselves, clipped to the activation's range."""
    inference_loss: float = math.nan
    training_mode_loss: float = math.nan


@dataclass(frozen=True)
class Loop:
    """What a hand-written loop has been seen to do."""

    is_seen: bool = False
    unoptimized: tuple[str, ...] = ()
    """The layers whose parameters get gradients, and which no optimizer holds."""
    unregistered: tuple[str, ...] = ()
    """Those of them that the model keeps in a plain list or dict."""
    idle_backwards: int = 0
    """Backward passes, where no weight has changed yet."""
    stale_updates: int = 0
    """Updates after which the gradients were added to, without ever having been cleared."""
    eval_since: int = 0
    """The first step that ran in inference mode."""
    eval_steps: int = 0
    eval_layer: str = ""
    """One that would have worked otherwise in training mode."""
    ranks: int = 1
    ranks_apart: float = math.nan
    """The largest distance of another rank's weights from the first's, as a share of their norm."""
    losses_a_pass: int = 0
    """The most calls of the loss before one backward pass."""


@dataclass(frozen=True)
class Task:
    training: Stream = Stream()
    validation: Stream = Stream()
    fits: tuple[Fit, ...] = ()
    loop: Loop = Loop()
    masks: bool = False
    """Some layer knows which entries are padding."""

    def encoded(self) -> str:
        return json.dumps(_without_defaults(self), separators=(",", ":"))


@functools.lru_cache(maxsize=64)
def decoded(text: str) -> Task:
    """Fields of a later release are passed over."""
    return _built(Task, json.loads(text or "{}"))


def _without_defaults(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        pairs = ((name, _without_defaults(each)) for name, each in vars(value).items())
        usual = _defaults(value.__class__)
        return {k: v for k, v in pairs if v == v and v not in ({}, []) and v != usual[k]}
    if isinstance(value, float):
        return float(f"{value:.6g}")
    return [_without_defaults(each) for each in value] if isinstance(value, tuple) else value


@functools.cache
def _defaults(kind: type) -> dict[str, Any]:
    return vars(kind())


def _built(kind: Any, value: Any) -> Any:
    if kinds := getattr(kind, "__annotations__", None):
        return kind(**{k: _built(kinds[k], v) for k, v in value.items() if k in kinds})
    if isinstance(value, list):
        return tuple(_built(typing.get_args(kind)[0], each) for each in value)
    return value
