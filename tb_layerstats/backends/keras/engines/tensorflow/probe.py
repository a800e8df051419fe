"""Runs the probe's examples through a model, and hands over every layer's output."""

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tb_layerstats.backends.keras.engines.tensorflow.backward import TapeBackward
from tb_layerstats.backends.keras.engines.tensorflow.calls import values_of
from tb_layerstats.backends.keras.engines.tensorflow.stateless import StatelessFunction, input_spec
from tb_layerstats.backends.keras.engines.tensorflow.traces import largest_per_example
from tb_layerstats.backends.keras.model.arrays import leaves, reducible, widened
from tb_layerstats.backends.keras.model.walk import KerasNode, ModelTree
from tb_layerstats.backends.keras.probe.calls import LayerCalls
from tb_layerstats.backends.keras.probe.chunked import BATCH_SIZE, ChunkedProbe, Run, Way
from tb_layerstats.backends.keras.probe.examples import Batch, TensorExamples
from tb_layerstats.backends.keras.tf_interop.variables import local_copy
from tb_layerstats.core.calls import Output
from tb_layerstats.core.model import Key, WeightValues
from tb_layerstats.core.options import Options
from tb_layerstats.core.protocols import Consumer
from tb_layerstats.faults import caught
from tb_layerstats.stats.activations import NARROW

_SMALL = 1 << 18
"""With a tensor of more bytes for one example, no chunk passes training's batch size."""


class CallProbe(ChunkedProbe):
    """Implements `core.protocols.Probe`. Raises, when made, if the model cannot run."""

    _backward = TapeBackward

    def __init__(
        self, network: ModelTree, root: KerasNode, examples: TensorExamples, options: Options
    ) -> None:
        self._returned: list[Output] = []
        """Those that the function returns. It calls the host with each of the others."""
        self._returned_bytes = 0
        self._consume: Consumer = lambda *_: None
        self._size = 0
        self._other_sizes: list[tf.Tensor] = []
        """Those of the latest chunk's outputs that are not selected."""
        self._errors: list[Exception] = []
        super().__init__(network, root, examples, options)

    @contextlib.contextmanager
    def _using(self, values: WeightValues | None) -> Iterator[Run]:
        with self._function.using(values) as function:
            yield functools.partial(self._call, function)

    def _ways(self) -> list[Way]:
        ways = [Way(size, "trace") for size in self._sizes()]
        compiled = []
        if getattr(self._nodes[0].module, "jit_compile", False) is True:
            compiled = [way._replace(engine="xla") for way in ways]
        eager = [Way("any", "eager"), Way("as given", "eager")]
        # On a CPU, only XLA sums 16-bit values in 32 bits, as it then does for `predict`.
        is_narrow = any("16" in str(getattr(n.module, "compute_dtype", "")) for n in self._nodes)
        devices = (local_copy(weight.variable).device for weight in self._network.weights())
        if compiled and is_narrow and "CPU" in next(devices, "CPU"):
            return [*compiled, *ways, *eager]
        return [*ways, *compiled, *eager]

    def _try(self, way: Way) -> None:
        inputs = [self._inputs(batch) for batch in self.examples.batches]
        spec = input_spec(inputs, self.fixed_size), tf.TensorSpec((), tf.int32)
        self._function = function = StatelessFunction(
            self._forward,
            self._network.weights(),
            None if way.engine == "eager" else spec,
            jit_compile=way.engine == "xla",
        )
        longest = max([1, *(size or 1 for leaf in leaves(inputs) for size in leaf.shape[1:])])
        self._largest = function.trace and largest_per_example(function.trace, longest)
        first = self._first_chunk(3 if self._largest else 2)
        sizes: dict[Key, int] = {}
        counts: list[int] = []

        def note(output: Output, value: Any, examples: int) -> None:
            count = math.prod(value.shape)
            sizes[output.same_as] = count * self._network.reducer.itemsize(value) // examples
            counts.append(0 if output.is_attention else count)

        with self._using(None) as run:
            run(first, 0, note)
        self.example_bytes = list(sizes.values())
        self._returned_bytes = sum(sizes[output.same_as] for output in self._returned)
        self._example_values = sum([*counts, *map(int, self._other_sizes)]) // first.size

    def _chunk_size(self) -> int:
        """A chunk passes training's batch size only where every tensor is known to stay small."""
        harmless = self._training_size() or (1 if self._largest else BATCH_SIZE)
        if self._largest and (self._largest <= _SMALL or not self._training_size()):
            harmless = max(harmless, self.chunk_bytes // self._largest)
        # In a plain trace, only a few of the outputs that call the host are alive at a time.
        alive = self._returned_bytes if self._way.engine == "trace" else sum(self.example_bytes)
        return self._fitting(harmless, alive)

    def _call(self, run: Callable[[Any], Any], chunk: Batch, index: int, consume: Consumer) -> Any:
        self._consume, self._size = consume, chunk.size
        with caught() as self._errors:
            try:
                inputs = self._inputs(chunk), np.array(index, np.int32)
                scores, values, self._other_sizes, _ = run(inputs)
                for output, value in zip(self._returned, values, strict=True):
                    self._receive(output, reducible(value))
            finally:
                self._consume = lambda *_: None
            if self._errors:
                raise self._errors[0]
        return scores

    def _forward(self, arguments: Any, _weights: Any) -> Any:
        inputs, index = arguments
        self._advance_seeds(index)
        log = LayerCalls(self._nodes)
        handed: set[Key] = set()
        returned: dict[Output, Any] = {}
        sent: list[Any] = []
        others: dict[Key, Any] = {}

        def listener(layer: Any, _args: tuple, _kwargs: dict, call: Callable[[], Any]) -> Any:
            # Layers wait for all but the latest outputs to be consumed, or those would pile up.
            waits = len(sent) > 2 and log.is_at_top()
            with tf.control_dependencies([sent[-3]]) if waits else contextlib.nullcontext():
                result = log.run(layer, call, self._network.selection)
            for output, tensor in log.visit(layer, result):
                if output.same_as in handed:
                    continue
                if not self._network.selection.selects(*output.key):
                    others[output.same_as] = values_of(tensor)
                    continue
                handed.add(output.same_as)
                value = widened(values_of(tensor))
                if self._is_returned(value):
                    returned[output] = value
                else:
                    sent.append(self._send(output, value))
            return result

        scores = self._pass(inputs, log, listener)
        self.outputs, self._returned = log.outputs, list(returned)
        sizes = [tf.size(value, tf.int64) for key, value in others.items() if key not in handed]
        return scores, list(returned.values()), sizes, sent

    def _is_returned(self, value: tf.Tensor) -> bool:
        """A narrow output is kept whole anyway, and a call of the host is slow to trace."""
        if self._way.engine != "trace" or self._is_on_accelerator:
            return True
        each = value.shape[1:].num_elements()
        return each is not None and each <= NARROW

    def _send(self, output: Output, value: tf.Tensor) -> tf.Tensor:
        # TensorFlow's global graph keeps this function, which must not keep the model.
        probe = weakref.proxy(self)
        return tf.numpy_function(lambda v: probe._receive(output, v), [value], tf.bool, False)

    def _receive(self, output: Output, value: Any) -> np.bool_:
        try:
            with np.errstate(all="ignore"):
                self._consume(output, value, self._size)
        except Exception as error:  # It is raised later, with its own type and message.
            self._errors.append(error)
        return np.True_
