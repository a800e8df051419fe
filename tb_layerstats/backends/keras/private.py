"""Every use of something that Keras does not make public. A test checks each."""

import contextlib
import inspect
import io
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

import keras
from keras.src import backend
from keras.src.backend.common import global_state, masking
from keras.src.losses.losses import LossFunctionWrapper
from keras.src.ops import node
from keras.src.saving import saving_lib
from keras.src.trainers.data_adapters import data_adapter_utils

from tb_layerstats.backends.keras.tf_interop import is_tensorflows
from tb_layerstats.backends.patch import Attribute

Node = node.Node
"""One is made for each call of a layer or an operation on symbolic tensors."""
HEADS_METHOD = "_compute_attention"
"""In `MultiHeadAttention` and `GroupQueryAttention`, it takes the projected queries and keys."""
SCORES_METHOD = "_apply_scores"
"""In `Attention`, it takes the scores."""
LAYER_MODULES = "keras.src.layers."
SAVING_MODULES = "keras.src.saving."
OPERATOR_MODULES = (
    "keras.src.ops.",
    "keras.src.activations.",
    "keras.src.backend.common.keras_tensor",
)
TRACEBACK_MODULE = "keras.src.utils.traceback_utils"
AUTOGRAPH_MODULES = "tensorflow.python.autograph."
"""How the names of these modules begin, by which a class or a frame on the stack is known."""


def fit_arguments(model: keras.Model) -> dict[str, object]:
    """The data of the `fit()` under way, from the call stack.

    Keras tells a callback nothing about its data, and by the first hook `fit()` has been entered,
    so it cannot be wrapped. Yet reading a generator that is also training's would cost a batch.
    """
    held = frame.f_locals if (frame := fit_frame(model)) else {}
    return {n: held[n] for n in ("x", "validation_data", "y", "sample_weight") if n in held}


def fit_frame(model: keras.Model) -> FrameType | None:
    frame = inspect.currentframe()
    while frame is not None:
        held = frame.f_locals if frame.f_code.co_name == "fit" else {}
        if held.get("self") is model and "x" in held and "validation_data" in held:
            break
        frame = frame.f_back
    return frame


def takers(layer: object) -> list[keras.Operation]:
    """The layers and operations that are given its output in a functional model."""
    return [each.operation for each in getattr(layer, "_outbound_nodes", ())]


def schedule_of(optimizer: keras.Optimizer) -> object:
    """The schedule or function that gives its rate. `learning_rate` is only the present value."""
    rate = getattr(optimizer, "_learning_rate", None)
    return rate if callable(rate) else None


def _held_by(function: Any) -> list[Any]:
    """One of Keras's step functions and all that it holds, with the innermost last.

    Keras keeps the compiled functions only in closures, and only they know what has been traced.
    """
    found = {id(function): function}
    for candidate in (queue := [function]):
        held = []
        if _is_tf_function(candidate):
            held = [candidate.python_function]
        elif callable(candidate):
            for cell in getattr(candidate, "__closure__", None) or ():
                with contextlib.suppress(ValueError):  # The name was never bound.
                    held.append(cell.cell_contents)
        for each in held:
            if id(each) not in found:
                found[id(each)] = each
                queue.append(each)
    return queue


def tf_functions(function: Callable, name: str = "") -> list[Any]:
    """The `tf.function`s behind it: all, or those of that name."""
    return [f for f in _held_by(function) if _is_tf_function(f) and name in ("", f.__name__)]


def _is_tf_function(value: object) -> bool:
    return is_tensorflows(value, "types.experimental.PolymorphicFunction")


def takes_batches(function: Callable, steps_per_execution: int) -> bool:
    """Whether a step function reads its iterator in Python, as newer releases do for single steps.

    Trying it would make a trace, and with that change the streams of seeded random ops.
    """
    names = getattr(getattr(function, "__code__", None), "co_names", ())
    return steps_per_execution == 1 and "get_next_as_optional" in names


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    """Direct children, in the order declared."""
    if isinstance(layer, keras.Model):
        return list(layer.layers)
    return list(layer._flatten_layers(include_self=False, recursive=False))


def mask_of(tensor: Any) -> Any:
    return masking.get_keras_mask(tensor)


def set_mask(tensor: Any, mask: Any) -> None:
    masking.set_keras_mask(tensor, mask)


def random_functions() -> object:
    """The module whose `dropout` and `normal` both `keras.random` and Keras's layers call."""
    return backend.random


def head_arguments(
    layer: keras.Layer, args: tuple, kwargs: dict
) -> tuple[Any, Any, float, Any, bool]:
    """From a call of `HEADS_METHOD`: queries, keys, their scale, the mask, and if it is causal."""
    is_grouped = isinstance(layer, keras.layers.GroupQueryAttention)
    base = keras.layers.GroupQueryAttention if is_grouped else keras.layers.MultiHeadAttention
    given = inspect.signature(getattr(base, HEADS_METHOD)).bind(layer, *args, **kwargs).arguments
    scale = layer._inverse_sqrt_head_dim if is_grouped else layer._inverse_sqrt_key_dim
    mask, is_causal = given.get("attention_mask"), given.get("use_causal_mask", False)
    return given["query"], given["key"], scale, mask, is_causal


def is_foreign_sparse(array: object) -> bool:
    """Whether it is a sparse array of SciPy's or JAX's."""
    checks = data_adapter_utils.is_scipy_sparse, data_adapter_utils.is_jax_sparse
    return any(check(array) for check in checks)


def as_tf_sparse(array: Any) -> Any:
    """Converts SciPy's and JAX's sparse arrays as `fit()` does."""
    if data_adapter_utils.is_scipy_sparse(array):
        return data_adapter_utils.scipy_sparse_to_tf_sparse(array)
    return data_adapter_utils.jax_sparse_to_tf_sparse(array)


def seed_states(model: keras.Model) -> list[keras.Variable]:
    """The state of each seed generator that the model may draw on: a seed, then a counter."""
    shared = global_state.get_global_attribute("global_seed_generator")
    own = model.variables if isinstance(model, keras.Layer) else []
    states = [variable for variable in own if variable.name == "seed_generator_state"]
    return [*states, shared.state] if shared else states


def weights_file(model: keras.Model, without: Iterable[object]) -> io.BytesIO:
    """What `save_weights` writes, in memory: it takes only paths, and a full disk crashes h5py."""
    content = io.BytesIO()
    with contextlib.closing(saving_lib.H5IOStore(content, mode="w")) as store:
        saving_lib._save_state(model, store, None, "", set(map(id, without)))
    return content


def has_run(function: Callable) -> bool:
    """Whether JAX has compiled any part of one of Keras's step functions."""
    return any(getattr(each, "_cache_size", int)() for each in _held_by(function))


def stacks_batches() -> bool:
    """Whether `steps_per_execution` batches reach JAX's step functions as one, as they now do."""
    return hasattr(data_adapter_utils, "PartialBatchList")


def is_unstacked(batches: object) -> bool:
    """Where batches are too few or too unlike to be stacked, they come as a list."""
    return stacks_batches() and isinstance(batches, data_adapter_utils.PartialBatchList)


def store_state(model: keras.Model, state: tuple[list[Any], ...]) -> None:
    """Tells `fit()` on JAX of a step's result at once, as the step has used up the state before.

    Otherwise Ctrl-C in a measurement would leave the model with no weights.
    """
    kinds = ("trainable", "non_trainable", "optimizer", "metrics")
    names = (f"{kind}_variables" for kind in kinds)
    vars(model)["_jax_state"] = dict(zip(names, state, strict=True))


def load_state(model: keras.Model) -> None:
    """Makes the variables hold the stored state, until the next step uses that up."""
    model.jax_state_sync()
    vars(model)["_jax_state_synced"] = False


def temporary_loss(model: keras.Model) -> contextlib.AbstractContextManager[None]:
    """A context in which using the compiled loss does not build it.

    `fit()` on JAX and PyTorch draws a batch to build what is unbuilt, which moves random state.
    """
    loss = getattr(model, "_compile_loss", None)
    if loss is None or loss.built:
        return contextlib.nullcontext()
    spare = type(loss)(loss._user_loss, loss._user_loss_weights, output_names=loss.output_names)
    return Attribute(model, "_compile_loss", spare)


def class_axis(loss: object) -> int:
    """The axis on which one of Keras's categorical losses expects the classes."""
    return int(getattr(loss, "_fn_kwargs", {}).get("axis", -1))


def ignored_class(loss: object) -> int | None:
    """The label that one of Keras's sparse losses leaves out."""
    settings: dict[str, int | None] = getattr(loss, "_fn_kwargs", {})
    return settings.get("ignore_class", getattr(loss, "ignore_class", None))


def unscaled(optimizer: keras.Optimizer) -> keras.Optimizer:
    """The optimizer inside a loss scaler, or any other as it is."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def batch_counter(optimizer: keras.Optimizer) -> keras.Variable:
    """Counts calls of `apply`, unlike `iterations`, which counts accumulated batches as one."""
    return unscaled(optimizer)._iterations


def optimizer_variables(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """The variables that `apply(gradients)` means."""
    inner = unscaled(optimizer)  # Older loss scalers keep no list.
    return list(optimizer._trainable_variables or inner._trainable_variables)


def moments(optimizer: keras.Optimizer, index: int) -> tuple[keras.Variable, keras.Variable]:
    """The second and first moments that Adam and its kin keep for one of `optimizer_variables`."""
    second = "_velocity_hats" if getattr(optimizer, "amsgrad", False) else "_velocities"
    return getattr(optimizer, second)[index], optimizer._momentums[index]


@contextlib.contextmanager
def kept_keras_seed_generator() -> Iterator[None]:
    """Keras makes its global one on first use, with a seed from Python's generator."""
    generator = global_state.get_global_attribute("global_seed_generator")
    try:
        yield
    finally:
        global_state.set_global_attribute("global_seed_generator", generator)


def as_loss(identifier: object) -> keras.Loss:
    """A `Loss`, as `compile()` makes one. It gives targets and outputs the same rank."""
    loss = keras.losses.get(identifier)
    return loss if isinstance(loss, keras.losses.Loss) else LossFunctionWrapper(loss)
