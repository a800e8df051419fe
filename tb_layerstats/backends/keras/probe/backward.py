"""Gradients at fixed weights, for a model that is not training: `inspect` and replay."""

import functools
import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager

import keras
import numpy as np
from keras import ops

from tb_layerstats.backends.keras.model.arrays import on_host
from tb_layerstats.backends.keras.model.walk import ModelTree
from tb_layerstats.backends.keras.primitives import Tensor, primitives
from tb_layerstats.backends.keras.probe.calls import float_outputs
from tb_layerstats.backends.keras.probe.examples import Batch, TensorExamples
from tb_layerstats.core.tap import Gradients
from tb_layerstats.stats.gradients import GradientSums
from tb_layerstats.stats.moments import Moments


class KerasBackward:
    """Runs batches of `examples` in training mode, and changes nothing.

    Without targets or a compiled loss, the loss is a fixed random projection of the outputs, which
    still shows how gradients scale from layer to layer. Seeds do not advance, so every batch meets
    the same dropout masks.
    """

    way_to_a_loss = "compile the model and pass targets, as data=(x, y)"

    def __init__(
        self, network: ModelTree, model: keras.Model, examples: TensorExamples, batch_size: int
    ) -> None:
        self.batch_size = min(batch_size, examples.size)
        self._model, self._examples = model, examples
        own_loss = type(model).compute_loss is not keras.Model.compute_loss
        labelled = examples.batches[0].y is not None and getattr(model, "loss", None) is not None
        self.uses_loss = labelled or own_loss
        own = {id(variable) for variable in model.trainable_weights}
        self.trainable = [w for w in network.weights() if id(w.variable) in own]
        self._network = network
        self._fixed_size = self.batch_size if examples.has_rows else None

    def gradients(self, most_batches: int | None) -> Gradients:
        chunks = self._examples.chunks(self.batch_size)
        chunks = (chunk for chunk in chunks if self._fixed_size in (None, chunk.size))
        found: dict[int, GradientSums] = {}
        with self._using() as function, np.errstate(all="ignore"):
            for batch in itertools.islice(chunks, most_batches):
                for weight, gradient in zip(self.trainable, function(batch), strict=True):
                    if gradient is not None:
                        found[weight.key] = _added(found.get(weight.key), on_host(gradient))
        missing = {weight.key for weight in self.trainable} - set(found)
        sums = {key: functools.partial(found.__getitem__, key) for key in found}
        return Gradients(sums=dict(sums), disconnected=missing)

    def _using(self) -> AbstractContextManager[Callable[[Batch], list[Tensor]]]:
        """Gives the function from a batch to a gradient, or None, for each of `trainable`."""
        raise NotImplementedError

    def _loss(self, batch: Batch) -> Tensor:
        result = self._model(batch.x, training=True)
        if self.uses_loss:
            return self._model.compute_loss(batch.x, batch.y, result, batch.sample_weight)
        # A plain sum would be constant under a softmax or a normalisation.
        outputs = (ops.cast(primitives().values_of(t), "float32") for _, t in float_outputs(result))
        draw = functools.partial(keras.random.normal, dtype="float32", seed=0)
        return sum(ops.sum(each * draw(ops.shape(each))) for each in outputs) / self.batch_size


def _added(sums: GradientSums | None, gradient: np.ndarray) -> GradientSums:
    gradient = gradient if gradient.dtype == np.float64 else gradient.astype(np.float32)
    moments = Moments.of(gradient)
    norm = np.nan if moments.nonfinite else moments.norm
    if sums is None:
        return GradientSums(1, gradient, norm * norm, norm, gradient)
    total = np.asarray(sums.total + gradient)
    return GradientSums(sums.count + 1, total, sums.squares + norm * norm, norm, gradient)
