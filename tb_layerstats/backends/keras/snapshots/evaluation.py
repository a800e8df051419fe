"""The compiled loss and metrics over the probe, as `evaluate` gives them, with nothing changed."""

import keras
import numpy as np

from tb_layerstats.backends.keras.engine import Engine
from tb_layerstats.backends.keras.model.arrays import on_host
from tb_layerstats.backends.keras.model.variables import key_of, on_tensorflow, read
from tb_layerstats.backends.keras.model.walk import KerasWeight, ModelTree
from tb_layerstats.backends.keras.primitives import primitives
from tb_layerstats.backends.keras.probe.examples import Batch, TensorExamples
from tb_layerstats.backends.keras.tf_interop import tensorflow
from tb_layerstats.core.measurement import numbers_in
from tb_layerstats.core.model import WeightValues

PREFIX = "probe_"
_BATCH_SIZE = 128


class Evaluation:
    """With `training`, the model is in the middle of a run, and must have built its metrics."""

    def __init__(
        self,
        engine: Engine,
        model: keras.Model,
        examples: TensorExamples,
        fixed_size: int | None = None,
        *,
        training: bool,
    ) -> None:
        self._model, self._weights = model, ModelTree(model).weights()
        size = fixed_size or examples.batch_size or _BATCH_SIZE
        self._chunks = [c for c in examples.chunks(size) if fixed_size in (None, c.size)]
        if not training:  # Keras makes the metrics' variables when it first sees a batch.
            x, y, sample_weight = primitives().as_tensors(self._chunks[0])
            with keras.StatelessScope():
                result = model(x, training=False)
            model.compute_loss(x, y, result, sample_weight)
            model.compute_metrics(x, y, result, sample_weight)
            model.reset_metrics()
        own = {weight.key for weight in self._weights}
        state = {key_of(v): v for v in model.metrics_variables if key_of(v) not in own}
        self._state = [KerasWeight("", "", variable, key) for key, variable in state.items()]
        with keras.StatelessScope():
            model.reset_metrics()
            self._empty = [read(each.variable) for each in self._state]
        weights = self._weights + self._state
        self._function = engine.stateless(self._step, model, weights, examples.batches, fixed_size)
        if training and getattr(self._function, "trace", None) is None:
            raise ValueError("only a trace keeps the model's own state apart from training's")

    def __call__(self, values: WeightValues | None = None) -> dict[str, float]:
        """Evaluates the present weights, or `values`. The results' names start with `PREFIX`."""
        values = values or {weight.key: read(weight.variable) for weight in self._weights}
        values = primitives().as_tensors(values)
        state, losses, logs = self._empty, [], {}
        for chunk in self._chunks:
            values |= {each.key: value for each, value in zip(self._state, state, strict=True)}
            with self._function.using(values) as function:
                loss, logs, state = function(chunk)
            losses.append(float(on_host(loss)))
        logs = {name: on_host(x) if primitives().is_dense(x) else x for name, x in logs.items()}
        mean = np.average(losses, weights=[chunk.size for chunk in self._chunks])
        return {PREFIX + name: x for name, x in numbers_in({**logs, "loss": mean}).items()}

    def _step(self, batch: Batch, _weights: object) -> tuple:
        result = self._model(batch.x, training=False)
        loss = self._model.compute_loss(batch.x, batch.y, result, batch.sample_weight)
        logs = self._model.compute_metrics(batch.x, batch.y, result, batch.sample_weight)
        return loss, logs, [each.variable.value for each in self._state]


def can_evaluate(model: object, examples: TensorExamples) -> bool:
    return getattr(model, "loss", None) is not None and examples.batches[0].y is not None


def is_safe_in_training(model: keras.Model) -> bool:
    """Evaluating is unsafe if it would build a metric, or if a strategy would scale the loss.

    It is also unsafe with a user's own metric, which may keep state outside its variables.
    """
    metrics = list(model.metrics)
    for metric in metrics:
        metrics += getattr(metric, "metrics", [])
    stock = all(type(metric).__module__.startswith("keras.") for metric in metrics)
    built = all(getattr(metric, "built", True) for metric in metrics)
    return on_tensorflow() and stock and built and not tensorflow().distribute.has_strategy()
