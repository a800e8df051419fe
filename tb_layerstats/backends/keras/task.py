"""A Keras model's losses and modes, for the study of its task."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from tb_layerstats.backends.keras import oversights, private
from tb_layerstats.backends.keras.engine import Engine, Stateless
from tb_layerstats.backends.keras.model.arrays import on_host
from tb_layerstats.backends.keras.model.intercept import Call, layer_calls
from tb_layerstats.backends.keras.model.variables import on_tensorflow
from tb_layerstats.backends.keras.model.walk import ModelTree, loss_name
from tb_layerstats.backends.keras.primitives import Nest, Tensor, primitives
from tb_layerstats.backends.keras.probe.chunked import ChunkedProbe
from tb_layerstats.backends.keras.probe.examples import Batch, numeric
from tb_layerstats.backends.keras.probe.heads import KerasHead, is_stock
from tb_layerstats.backends.keras.targets import KerasTargets
from tb_layerstats.silence import without_warnings
from tb_layerstats.task.data import DataSample
from tb_layerstats.task.study import MOST_VALUES, Objective, Scored
from tb_layerstats.task.summary import HalfWeights, Loop
from tb_layerstats.task.targets.audit import TargetBatch

SAMPLING = "summarising the data"


class KerasTask:
    """Implements `task.study.TaskSource`."""

    def __init__(self, network: ModelTree, engine: Engine) -> None:
        self._network, self._engine = network, engine
        self._functions: dict[tuple, Stateless] = {}
        self._second_probe: ChunkedProbe | None = None
        self._unheld: list[keras.Layer] = []
        self.targets = KerasTargets()

    def copy(self, array: np.ndarray) -> np.ndarray:
        return array.copy()

    def read(self, array: np.ndarray) -> np.ndarray:
        return array

    def objectives(self, probe: Any, scored: list[list[Scored]], step: int) -> Iterator[Objective]:
        model = probe.root.module if probe else None
        if not isinstance(model, keras.Model):
            return
        self._unheld = probe.unheld
        if type(model).compute_loss is not keras.Model.compute_loss:
            if len(probe.heads) == len(scored) == 1:
                loss, output = functools.partial(_own_loss, model), probe.heads[0].output
                call = self._callable(model, probe.heads[0], loss, False)
                described = output.layer.name, "compute_loss", call, output.activation
                yield Objective(*described, scored[0], 0, on_tensorflow())
            return
        for index, (head, batches) in enumerate(zip(probe.heads, scored, strict=False)):
            if head.loss is None or head.loss in ("crossentropy", "ce"):
                continue
            loss, output = private.as_loss(head.loss), head.output
            name = loss_name(head.loss)
            is_entropy = "entropy" in name.lower() and not isinstance(head.loss, str)
            # On TensorFlow, Keras's own losses find the logits behind a softmax or a sigmoid.
            forgives = on_tensorflow() and is_stock(head.loss) and is_entropy
            call = self._callable(model, head, loss, is_stock(head.loss))
            yield Objective(
                output.layer.name, name, call, output.activation, batches, index, forgives
            )

    def target_batches(
        self, probe: Any, scored: list[list[Scored]], step: int, has_baseline: bool
    ) -> tuple[list[TargetBatch], bool]:
        objectives = () if has_baseline else list(self.objectives(probe, scored, step))
        return self.targets.batches(probe, scored, objectives, step)

    def has_modes(self) -> bool:
        return bool(self._moving_layers())

    def in_training_mode(self, probe: Any) -> Iterator[list[Scored]]:
        """Only batch normalization changes its mode. Other layers could do anything in theirs."""
        moving = self._moving_layers()

        def listener(call: Call) -> Nest:
            if id(call.owner) not in moving or call.kwargs.get("training") is True:
                return call.proceed()
            return call.owner(*call.args[:1], **call.kwargs | {"training": True})

        with layer_calls(listener):
            if self._second_probe is None:
                self._second_probe = self._engine.call_probe(
                    self._network, probe.root, probe.examples, probe.options
                )
            batches: list[list[Scored]] = []
            with contextlib.closing(self._second_probe.run(lambda *_: None)) as run:
                for heads in run:
                    batches.append(heads)
                    kept = (sum(b.scores.size for b in each) for each in zip(*batches, strict=True))
                    if min(kept) >= MOST_VALUES:  # The study reads no more.
                        break
            return iter(batches)

    def loop(self, step: int) -> Loop:
        return Loop(
            unregistered=oversights.untrained(self._unheld, self._network) if step else (),
            half_weights=self._half_weights(),
            brightness=oversights.brightness(self._network),
        )

    def _half_weights(self) -> HalfWeights:
        model = self._network.models.get("")
        optimizer = getattr(model, "optimizer", None)
        epsilon = getattr(optimizer and private.unscaled(optimizer), "epsilon", None)
        if isinstance(epsilon, int | float):
            for weight in self._network.weights():
                if weight.variable.trainable and weight.variable.dtype == "float16":
                    return HalfWeights(weight.layer, float(epsilon))
        return HalfWeights()

    def masks(self) -> bool:
        layers = [node.module for node in self._network.nodes()]
        hiding = keras.layers.Masking, keras.layers.MultiHeadAttention
        return any(getattr(each, "mask_zero", False) or isinstance(each, hiding) for each in layers)

    def _moving_layers(self) -> set[int]:
        layers = (node.module for node in self._network.nodes() if not node.looped)
        kind = keras.layers.BatchNormalization
        return {id(layer) for layer in layers if type(layer) is kind and layer.trainable}

    def _callable(
        self, model: keras.Model, head: KerasHead, loss: Callable[..., Tensor], is_pure: bool
    ) -> Callable[..., float]:
        def body(inputs: Nest, _: object = None) -> Tensor:
            return keras.ops.mean(loss(*inputs))

        def call(outputs: np.ndarray, targets: np.ndarray) -> float:
            inputs = tuple(
                np.moveaxis(each, -1, head.class_axis) if each.ndim == outputs.ndim else each
                for each in (targets, outputs)
            )
            with without_warnings():
                if is_pure:
                    return float(on_host(body(primitives().as_tensors(inputs))))
                # The user's loss may draw random numbers, or keep a state.
                key = head.index, *((each.shape[1:], each.dtype) for each in inputs)
                if key not in self._functions:
                    arguments = body, model, self._network.weights(), [inputs], None
                    self._functions[key] = self._engine.stateless(*arguments)
                with self._functions[key].using() as function:
                    return float(on_host(function(inputs)))

        return call


def _own_loss(model: keras.Model, targets: Tensor, outputs: Tensor) -> Tensor:
    """The method gets no inputs. If it needs them, it counts as a loss of no known kind."""
    return model.compute_loss(x=None, y=targets, y_pred=outputs, sample_weight=None)


def count(sample: DataSample, batch: Batch) -> None:
    # Weights of 0 and 1 only mask, which the study follows.
    sample.is_weighted |= any(not np.isin(w, (0, 1)).all() for w in numeric(batch.sample_weight))
    sample.add_inputs(numeric(batch.x))
    for targets in numeric(batch.y)[:1]:
        sample.add_targets(targets)
