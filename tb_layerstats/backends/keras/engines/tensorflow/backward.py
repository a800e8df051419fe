"""Gradients at fixed weights, from a gradient tape."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import keras
import tensorflow as tf

from tb_layerstats.backends.keras.engines.tensorflow.calls import values_of
from tb_layerstats.backends.keras.engines.tensorflow.stateless import StatelessFunction, input_spec
from tb_layerstats.backends.keras.model.walk import ModelTree
from tb_layerstats.backends.keras.probe.backward import KerasBackward
from tb_layerstats.backends.keras.probe.calls import float_outputs
from tb_layerstats.backends.keras.probe.examples import Batch, TensorExamples


class TapeBackward(KerasBackward):
    def __init__(
        self, network: ModelTree, model: Any, examples: TensorExamples, batch_size: int
    ) -> None:
        super().__init__(network, model, examples, batch_size)
        self._all = [w for w in network.weights() if isinstance(w.variable, keras.Variable)]
        spec = input_spec(examples.batches, self._fixed_size)
        try:
            self._function = StatelessFunction(self._gradients, self._all, spec)
        except Exception:
            self._function = StatelessFunction(self._gradients, self._all, None)

    def _using(self) -> AbstractContextManager[Callable[[Batch], list[Any]]]:
        return self._function.using()

    def _gradients(self, batch: Batch, weights: list[tf.Tensor]) -> list[Any]:
        values = {weight.key: value for weight, value in zip(self._all, weights, strict=True)}
        sources = [values[weight.key] for weight in self.trainable]
        with tf.GradientTape() as tape:
            tape.watch(sources)
            loss = self._loss(batch)
        gradients = tape.gradient(loss, sources)
        return [None if g is None else tf.convert_to_tensor(g) for g in gradients]

    def _projection(self, result: Any) -> tf.Tensor:
        outputs = (tf.cast(values_of(tensor), tf.float32) for _, tensor in float_outputs(result))
        return tf.add_n(
            [tf.reduce_sum(t * tf.random.stateless_normal(tf.shape(t), [0, 0])) for t in outputs]
        )
