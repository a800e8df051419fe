"""Work that a training step does only at times."""

import contextvars
from collections.abc import Callable

import tensorflow as tf

from tb_layerstats.backends.keras.primitives import Nest, primitives
from tb_layerstats.backends.keras.primitives.tensorflow import SCOPE
from tb_layerstats.backends.keras.tf_interop.private import tracing_for_xla

_by_name = contextvars.ContextVar("by_name", default=False)
finds_buffers_by_name = _by_name.get


def when(condition: tf.Tensor, action: Callable[[], None]) -> None:
    """Runs `action` for its effects if `condition` holds, eagerly or in a trace."""

    def branch() -> tuple:
        action()
        return ()

    if tf.is_symbolic_tensor(condition):
        tf.cond(condition, branch, lambda: ())
    elif condition:
        action()


def in_current_graph(tensor: tf.Tensor) -> bool:
    """False for a tensor inside a loop or branch, and for one from another trace."""
    if not tf.is_symbolic_tensor(tensor := primitives().values_of(tensor)):
        return bool(tf.executing_eagerly())
    return not tf.executing_eagerly() and tensor.graph is tf.compat.v1.get_default_graph()


def is_at_least(mode: tf.Tensor, level: int) -> tf.Tensor:
    """Compares on the host, where a branch is chosen. From a GPU the answer would come late."""
    if not tf.is_symbolic_tensor(mode) or tracing_for_xla() or finds_buffers_by_name():
        return mode >= int(level)
    with tf.device("CPU:0"):
        return mode >= int(level)


class SharedBranch:
    """A cheaper `when`, for an action on one device: the one in whose scope it is called.

    Keras traces its step two or three times, and they all share one trace of `action`. It also
    stays a single op: TensorFlow would spread a `tf.cond` into many, which cost time even idle.
    """

    def __init__(self, action: Callable[..., None], by_name: bool = True) -> None:
        """Finding buffers `by_name` saves the step an argument for each, but XLA cannot do it."""

        def layerstats_action(*arguments: Nest) -> None:
            token = _by_name.set(by_name)
            try:
                with tf.name_scope(SCOPE):
                    action(*arguments)
            finally:
                _by_name.reset(token)

        self._action = tf.function(layerstats_action, autograph=False)
        self._idle = tf.function(lambda *unused: None, autograph=False)

    def when(self, condition: tf.Tensor, *arguments: Nest) -> None:
        """`action` must take all that differs between traces from `arguments`: no dicts."""
        action = self._action.get_concrete_function(*arguments)
        inputs = [*filter(tf.is_tensor, tf.nest.flatten(arguments, expand_composites=True))]
        inputs += action.captured_inputs
        if [x.dtype for x in inputs] != [x.dtype for x in action.inputs]:
            # TensorFlow would find out only when the step runs, and end the training.
            raise TypeError("the branch's inputs do not fit its trace")
        idle = self._idle.get_concrete_function(*(tf.TensorSpec(None, x.dtype) for x in inputs))
        tf.raw_ops.If(cond=condition, input=inputs, Tout=[], then_branch=action, else_branch=idle)
