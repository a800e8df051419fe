"""What differs between the frameworks that Keras runs on."""

from __future__ import annotations

import contextlib
import functools
import importlib
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import keras
import numpy as np

from tb_layerstats.backends.randomness import own_python_streams

if TYPE_CHECKING:
    from tb_layerstats.backends.keras.examples import TensorExamples
    from tb_layerstats.backends.keras.fit import FitAdapter
    from tb_layerstats.backends.keras.network import KerasNetwork
    from tb_layerstats.backends.keras.probe import ChunkedProbe
    from tb_layerstats.backends.keras.walk import KerasNode, KerasWeight
    from tb_layerstats.core.model import WeightValues
    from tb_layerstats.core.options import Options
    from tb_layerstats.core.tap import LoopTap
    from tb_layerstats.stats.device.ops import Ops

_MODULES = {
    "tensorflow": "tb_layerstats.backends.keras.engines.tensorflow.engine",
    "jax": "tb_layerstats.backends.keras.engines.jax.engine",
    "torch": "tb_layerstats.backends.keras.engines.torch.engine",
}


class Stateless(Protocol):
    """Runs a model so that nothing of it changes."""

    def using(
        self, values: WeightValues | None = None
    ) -> contextlib.AbstractContextManager[Callable[[Any], Any]]:
        """Gives the function of the inputs, at the present weights or at `values`."""


class Engine:
    """By itself it suits a back end that cannot train, where only weights are measured."""

    nest: Any = keras.tree
    """It has `flatten` and `map_structure`, for the structures that the framework passes on."""
    end_of_data: tuple[type[BaseException], ...] = (StopIteration,)
    ops: Ops | None = None
    """They reduce the tensors that are on an accelerator."""
    fit_adapter: type[FitAdapter]
    call_probe: Callable[[KerasNetwork, KerasNode, TensorExamples, Options], ChunkedProbe]
    step_probe: Callable[[KerasNetwork, KerasNode, TensorExamples, Options, Any], ChunkedProbe]
    """For a traced `train_step` that feeds inner models. It is also given the call probe."""

    def is_dense(self, value: object) -> bool:
        return bool(keras.ops.is_tensor(value))

    def is_on_accelerator(self, value: object) -> bool:
        return bool(self.ops and self.is_dense(value) and self.ops.device_of(value) is not None)

    def is_float(self, value: Any) -> bool:
        return self.is_dense(value) and "float" in str(value.dtype)

    def scope(self) -> object:
        """The trace, loop or branch that ops now go into. Its tensors are of no use outside it."""
        return None

    def is_traced(self, model: Any) -> bool:
        """Whether the Python of the model's steps runs only to make a trace."""
        return False

    def process(self) -> int:
        """Its number among the processes that run one `fit()` together."""
        return 0

    def is_chief(self, weights: Sequence[KerasWeight]) -> bool:
        return self.process() == 0

    @contextlib.contextmanager
    def own_random_streams(self) -> Iterator[None]:
        from tb_layerstats.backends.keras.private import kept_keras_seed_generator

        if sys.modules.get("tensorflow"):  # On any back end, the data may come from tf.data.
            from tb_layerstats.backends.keras.engines.tensorflow.randomness import (
                own_random_streams,
            )

            with own_random_streams():
                yield
        else:
            with own_python_streams(), kept_keras_seed_generator():
                yield

    def obstacle(self) -> str:
        """Why neither gradients nor activations can be had, as a clause; empty if they can."""
        return "it needs Keras on TensorFlow, JAX or PyTorch"

    def as_tensors(self, inputs: Any) -> Any:
        """Strings stay as they are, for a model that starts with a text layer."""

        def converted(leaf: Any) -> Any:
            is_numeric = isinstance(leaf, np.ndarray) and leaf.dtype != object
            return keras.ops.convert_to_tensor(leaf.copy()) if is_numeric else leaf

        return keras.tree.map_structure(converted, inputs)

    def stateless(
        self,
        body: Callable[[Any, Any], Any],
        model: Any,
        weights: Sequence[KerasWeight],
        batches: Sequence[Any],
        size: int | None,
    ) -> Stateless:
        """`body(inputs, _)` runs the model on inputs like `batches`. A `size` fixes theirs."""
        raise RuntimeError(f"The model cannot be run: {self.obstacle()}.")

    def holding(
        self, model: Any, weights: Sequence[KerasWeight], values: WeightValues
    ) -> contextlib.AbstractContextManager[object]:
        """Inside, the model's `weights` read as `values`, which are those of the start."""
        with keras.device("cpu"):
            mapping = [(weight.variable, values[weight.key]) for weight in weights]
            return keras.StatelessScope(mapping, initialize_variables=False)

    def loop_tap(self, network: KerasNetwork, check_numerics: bool, trace: bool) -> LoopTap:
        raise RuntimeError(
            "Recorder needs Keras's TensorFlow back end. Set KERAS_BACKEND=tensorflow, or use "
            "the LayerStats callback, which also works on JAX and PyTorch."
        )


def engine() -> Engine:
    return _engine(keras.backend.backend())


@functools.cache
def _engine(name: str) -> Engine:
    return importlib.import_module(_MODULES[name]).ENGINE if name in _MODULES else Engine()


@functools.cache
def has_tensorflow() -> bool:
    """Whether it can be imported, whatever Keras runs on."""
    try:
        importlib.import_module("tensorflow")
    except ImportError:
        return False
    return True


def is_tensorflows(value: object, *classes: str) -> bool:
    """`isinstance` for classes such as "data.Dataset", which does not import TensorFlow."""
    tf = sys.modules.get("tensorflow")
    return bool(tf) and any(isinstance(value, operator.attrgetter(name)(tf)) for name in classes)
