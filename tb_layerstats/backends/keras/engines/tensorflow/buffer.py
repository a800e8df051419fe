"""A tensor on a device that traces can change."""

import uuid

import numpy as np
import tensorflow as tf

from tb_layerstats.backends.keras.engines.tensorflow.branch import finds_buffers_by_name
from tb_layerstats.backends.keras.primitives.tensorflow import SCOPE
from tb_layerstats.backends.keras.tf_interop.private import resource_deleter


def is_accelerator(device: str) -> bool:
    return bool(device) and "CPU" not in device


class Buffer:
    """Unlike a variable it has a name, by which a `SharedBranch` finds it when it runs.

    A variable would be one more argument of the training step, at 5 µs each on every step.
    """

    def __init__(self, value: np.ndarray | np.generic, device: str) -> None:
        self._name = f"{SCOPE}_{uuid.uuid4().hex}"
        with tf.init_scope(), tf.device(device):
            self._initial = tf.convert_to_tensor(value)
            self._handle = self._look_up()
            self._deleter = resource_deleter(self._handle)
            self.reset()

    def read(self) -> tf.Tensor:
        """It stays as it is when the buffer changes."""
        return tf.raw_ops.ReadVariableOp(resource=self._resource(), dtype=self._initial.dtype)

    def reset(self) -> None:
        self.assign(self._initial)

    def assign(self, value: tf.Tensor) -> None:
        """Only the host may change the shape. XLA cannot, and may take over any trace."""
        tf.raw_ops.AssignVariableOp(resource=self._resource(), value=value)

    def add(self, value: tf.Tensor | tf.IndexedSlices) -> None:
        if isinstance(value, tf.IndexedSlices):
            rows = {"indices": value.indices, "updates": value.values}
            tf.raw_ops.ResourceScatterAdd(resource=self._resource(), **rows)
        else:
            tf.raw_ops.AssignAddVariableOp(resource=self._resource(), value=value)

    def set_rows(self, indices: tf.Tensor, rows: tf.Tensor) -> None:
        tf.raw_ops.ResourceScatterUpdate(resource=self._resource(), indices=indices, updates=rows)

    def fitted(self, value: tf.Tensor) -> tf.Tensor:
        """XLA compiles a branch that is not taken too, so it must also suit an empty buffer."""
        if finds_buffers_by_name() or tf.executing_eagerly() or not value.shape.rank:
            return value
        return value[: tf.raw_ops.VariableShape(input=self._resource())[0]]

    def _resource(self) -> tf.Tensor:
        return self._look_up() if finds_buffers_by_name() else self._handle

    def _look_up(self) -> tf.Tensor:
        return tf.raw_ops.VarHandleOp(dtype=self._initial.dtype, shape=None, shared_name=self._name)
