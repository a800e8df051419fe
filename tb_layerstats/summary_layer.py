"""A layer that logs what flows through it."""

from typing import Any

import keras


@keras.saving.register_keras_serializable(package="tb_layerstats")
class SummaryLayer(keras.layers.Layer):
    """An identity layer that logs a histogram and the mean of its input during training.

    Unlike the probe, it sees training's own batch, with dropout on. `LayerStats` or a `Recorder`
    finds it and writes `<layer>/histogram` and `<layer>/mean` at each measurement. It adds no op
    of its own, so without them it costs nothing, compiles with XLA and exports.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.supports_masking = True
        self.built = True

    def call(self, inputs: Any) -> Any:
        return inputs

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def compute_output_spec(self, inputs: Any) -> Any:
        return keras.tree.map_structure(
            lambda x: keras.KerasTensor(x.shape, dtype=x.dtype, sparse=x.sparse), inputs
        )
