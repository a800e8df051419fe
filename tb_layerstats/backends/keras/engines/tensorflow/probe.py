"""Runs the probe's examples through a model, and hands over every layer's output."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from tb_layerstats.backends.keras.engines.tensorflow.stateless import (
    StatelessFunction,
    input_spec,
    stateless,
)
from tb_layerstats.backends.keras.engines.tensorflow.traces import largest_per_example
from tb_layerstats.backends.keras.model.arrays import leaves, reducible
from tb_layerstats.backends.keras.model.variables import local_copy
from tb_layerstats.backends.keras.primitives import Nest, Tensor
from tb_layerstats.backends.keras.probe.backward import KerasBackward
from tb_layerstats.backends.keras.probe.calls import LayerCalls
from tb_layerstats.backends.keras.probe.chunked import BATCH_SIZE, ChunkedProbe, Run, Scores, Way
from tb_layerstats.backends.keras.probe.examples import Batch
from tb_layerstats.core.activations import CHUNK_BYTES
from tb_layerstats.core.calls import Output
from tb_layerstats.core.model import WeightValues
from tb_layerstats.core.protocols import Consumer
from tb_layerstats.faults import caught
from tb_layerstats.memory import HOST
from tb_layerstats.stats.activations import NARROW

_SMALL = 1 << 18
"""With a tensor of more bytes for one example, no chunk passes training's batch size."""


class TapeBackward(KerasBackward):
    _function: StatelessFunction | None = None

    def _using(self) -> contextlib.AbstractContextManager[Callable[[Batch], list[tf.Tensor]]]:
        arguments = self._model, self._network.weights(), self._examples.batches, self._fixed_size
        self._function = self._function or stateless(self._gradients, *arguments)
        return self._function.using()

    def _gradients(self, batch: Batch, values: WeightValues) -> list[tf.Tensor]:
        sources = [values[weight.key] for weight in self.trainable]
        with tf.GradientTape() as tape:
            tape.watch(sources)
            loss = self._loss(batch)
        gradients = tape.gradient(loss, sources)
        return [None if g is None else tf.convert_to_tensor(g) for g in gradients]


class CallProbe(ChunkedProbe):
    _backward = TapeBackward
    _returned: Sequence[Output] = ()
    """The outputs that the function returns. It calls the host with each of the others."""
    _consume: Consumer | None = None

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

    def _try(self, consume: Consumer, most: int = 2) -> int:
        inputs = [self._inputs(batch) for batch in self.examples.batches]
        spec = input_spec(inputs, self.fixed_size), tf.TensorSpec((), tf.int32)
        function = self._function = StatelessFunction(
            self._outputs, self.root.module, self._network.weights()
        )
        if self._way.engine != "eager":
            function.make_trace(spec, jit_compile=self._way.engine == "xla")
        longest = max([1, *(size or 1 for leaf in leaves(inputs) for size in leaf.shape[1:])])
        self._largest = function.trace and largest_per_example(function.trace, longest)
        return super()._try(consume, 3 if self._largest else most)

    def _chunk_size(self) -> int:
        """A chunk passes training's batch size only where every tensor is known to stay small."""
        most = self._training_size() or (1 if self._largest else BATCH_SIZE)
        if self._largest and (self._largest <= _SMALL or not self._training_size()):
            most = max(most, CHUNK_BYTES // self._largest)
        # In a plain trace, only a few of the outputs that call the host are alive at a time.
        returned = sum(self._bytes.get(output.same_as, 0) for output in self._returned)
        is_plain = self._way.engine == "trace"
        return self._fitting(most, returned if is_plain else sum(self.example_bytes))

    def _call(self, run: Callable, chunk: Batch, index: int, consume: Consumer) -> list[Scores]:
        self._consume, self._size = consume, chunk.size
        with caught() as self._errors:
            try:
                inputs = self._inputs(chunk), np.array(index, np.int32)
                scores, values, self._unselected, _ = run(inputs)
                for output, value in zip(self._returned, values, strict=True):
                    self._receive(output, reducible(value))
            finally:
                self._consume = None
            if self._errors:
                raise self._errors[0]
        return scores

    def _outputs(self, arguments: Nest, _values: WeightValues) -> tuple:
        returned: dict[Output, tf.Tensor] = {}
        self._sent: list[tf.Tensor] = []

        def hand_over(output: Output, value: tf.Tensor) -> None:
            if self._is_returned(value):
                returned[output] = value
            else:
                self._sent.append(self._send(output, value))

        scores = self._forward(arguments[0], arguments[1], hand_over)
        self._returned = list(returned)
        return scores, list(returned.values()), self._unselected, self._sent

    def _before_layer(self, log: LayerCalls) -> contextlib.AbstractContextManager[object]:
        """Layers wait for all but the latest outputs to be consumed, or those would pile up."""
        waits = len(self._sent) > 2 and log.is_at_top()
        return tf.control_dependencies([self._sent[-3]]) if waits else contextlib.nullcontext()

    def _is_returned(self, value: tf.Tensor) -> bool:
        """A call of the host is slow to trace, and copies its argument. A narrow output is kept
        whole anyway, and a huge one comes an example at a time."""
        if self._way.engine != "trace" or self._device is not HOST:
            return True
        each = value.shape[1:].num_elements()
        return each is not None and not NARROW < each < CHUNK_BYTES // 4

    def _send(self, output: Output, value: tf.Tensor) -> tf.Tensor:
        # TensorFlow's global graph keeps this function, which must not keep the model.
        probe = weakref.proxy(self)
        return tf.numpy_function(lambda v: probe._receive(output, v), [value], tf.bool, False)

    def _receive(self, output: Output, value: Tensor) -> np.bool_:
        try:
            with np.errstate(all="ignore"):
                if self._consume:
                    self._consume(output, value, self._size)
        except Exception as error:  # It is raised later, with its own type and message.
            self._errors.append(error)
        return np.True_
