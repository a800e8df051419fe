"""The one place where training hands over its gradients.

A trace holds the tap's ops for good. A variable, the mode, decides at each step whether they run:
tracing a second function instead would restart the streams of seeded `tf.random` ops.

While Keras traces the train function, `optimizer.apply` is intercepted, and the trace gains ops
that add each gradient to a buffer on its own device. Only the host sizes the buffers, and it reads
them only to measure. Under XLA a condition makes the host wait for the accelerator, so there a
second function without the branch does run between windows, if the trace has no seeded op.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence

import keras
import numpy as np
import tensorflow as tf

from tb_layerstats.backends.blame import SPOILT
from tb_layerstats.backends.keras.engines.tensorflow import replicas
from tb_layerstats.backends.keras.engines.tensorflow.branch import SharedBranch, is_at_least, when
from tb_layerstats.backends.keras.engines.tensorflow.bundles import (
    Bundles,
    Gradient,
    Subset,
    joined,
    squared_norms,
)
from tb_layerstats.backends.keras.engines.tensorflow.forward import (
    FirstNonfinite,
    Flows,
    GraphListener,
)
from tb_layerstats.backends.keras.engines.tensorflow.steps import GraphSteps
from tb_layerstats.backends.keras.engines.tensorflow.window import GradientWindow
from tb_layerstats.backends.keras.model.intercept import layer_calls
from tb_layerstats.backends.keras.model.variables import local_copy, local_parts
from tb_layerstats.backends.keras.model.walk import KerasWeight, ModelTree
from tb_layerstats.backends.keras.primitives import Nest, Tensor, Variable
from tb_layerstats.backends.keras.primitives.tensorflow import SCOPE
from tb_layerstats.backends.keras.tap.base import KerasTap
from tb_layerstats.backends.keras.tap.forward import backward_order, has_nonfinite
from tb_layerstats.backends.keras.tap.optimizers import changes_weights, loss_scale, skips_steps
from tb_layerstats.backends.keras.tf_interop import private
from tb_layerstats.core import tracing
from tb_layerstats.core.model import Key
from tb_layerstats.core.options import Options
from tb_layerstats.core.tap import Gradients, Mode
from tb_layerstats.core.windows import PART
from tb_layerstats.faults import Faults

GROUP_VALUES, _MOST_GROUPS = 1 << 20, 32
"""Variables share a branch until they have this many values, and their share of the model's."""


class GraphTap(KerasTap):
    """Implements `core.tap.Tap`."""

    _copies = 3
    _is_in_fit = True
    """In a loop of the user's, the host counts the steps, and XLA may yet compile any trace."""

    def __init__(self, network: ModelTree, options: Options) -> None:
        super().__init__(network, options)
        per_call = network.models[""].steps_per_execution if self._is_in_fit else 1
        self.steps = (
            GraphSteps(int(per_call), counts_itself=self._is_in_fit) if options.trace else None
        )
        self.some_skip_steps = False
        """Some variables skip steps, so that any step may bring their last gradient."""
        self._first_nonfinite = FirstNonfinite()
        self._bundles = Bundles(network.selection)
        self._window = GradientWindow(self.budget, self.recorded, self._is_in_fit)
        self._flows = Flows()
        self._watch = GraphListener(network, self.check_numerics)
        self._switches: dict[str, tf.Variable] = {}
        self._branches: dict[tuple, SharedBranch] = {}

    def begin(self, faults: Faults, on_sight: Callable[[bool], None]) -> None:
        self.faults, self._on_sight = faults, on_sight
        self._first_nonfinite.restart()
        if self.steps:
            self.steps.restart()
        self.set_mode(Mode.CLOSED)

    def end(self) -> None:
        self._on_sight = self.on_start = None
        self._window.release()

    def watching(self, all_threads: bool = False) -> contextlib.AbstractContextManager[None]:
        """The forward pass must run inside this."""
        if not self._watch.is_needed():
            return contextlib.nullcontext()
        return layer_calls(self._watch.listener(self.faults), all_threads)

    def observe(
        self, gradients: Sequence[Tensor], variables: Sequence[Variable], optimizer: keras.Optimizer
    ) -> None:
        if self._on_sight:
            # Outside a trace, the forward pass has already run.
            self._on_sight(tf.inside_function())
        idle = self.mode == Mode.CLOSED and not self.check_numerics
        if idle and tf.executing_eagerly() and not tf.distribute.has_strategy():
            self.trace(gradients, variables, optimizer)
        else:
            with self.faults.guard(PART), tf.name_scope(SCOPE):
                self._observe(self._tensors(gradients, variables, optimizer), optimizer)
        if not (self._is_in_fit and tf.inside_function()):
            self.offer_start()

    def offer_start(self) -> None:
        """A model may be built by the very step that updates it. So step 0, if it cannot wait, is
        measured from inside that step or its trace."""
        if not self.on_start:
            return
        weights, is_traced = self.network.weights(), tf.inside_function()
        with tf.init_scope(), self.faults.guard("measuring"):
            # One that was made in this very trace has no value yet. Another trace will follow.
            if all(local_copy(weight.variable).is_initialized() for weight in weights):
                on_start, self.on_start = self.on_start, None
                on_start(is_traced or all(weight.variable.trainable for weight in weights))

    def trace(
        self, gradients: Sequence[Tensor], variables: Sequence[Variable], optimizer: keras.Optimizer
    ) -> None:
        """The part of `observe` that every step needs."""
        if not self.steps or replicas.are_hidden():
            return
        with self.faults.guard(tracing.PART), tf.name_scope(SCOPE):
            if ours := self._tensors(gradients, variables, optimizer):
                subsets, given = self._bundles.assign(ours)
                replicas.across_replicas(functools.partial(self._trace, subsets, optimizer), given)

    def set_mode(self, mode: Mode, restart: bool = False) -> bool:
        if self._has_to_wait(mode):
            return False
        if mode != Mode.CLOSED and (restart or not self._window.is_open):
            self._window.restart()
            self._flows.restart()
        self._switch(Mode.KEEP if mode == Mode.SUM and self.some_skip_steps else mode)
        return True

    def _device_of(self, weight: KerasWeight) -> Hashable:
        return self.network.reducer.device_of(local_copy(weight.variable))

    def _switch(self, mode: Mode) -> None:
        with tf.init_scope():
            for switch in self._switches.values() if mode != self.mode else ():
                switch.assign(int(mode), read_value=False)
            self.mode = mode
            if mode == Mode.CLOSED:
                self._window.release()

    def collect(self, steps: int) -> Gradients:
        found = self._without_sums(steps)
        if steps and self._window.is_open:
            found.sums, fewest = self._window.collect()
            found.flows = self._flows.collect()
            self.some_skip_steps = fewest < steps if steps > 1 else self.some_skip_steps
        return found

    def first_nonfinite(self) -> Key | None:
        return self._first_nonfinite.poll()

    def _tensors(
        self, gradients: Sequence[Tensor], variables: Sequence[Variable], optimizer: keras.Optimizer
    ) -> dict[KerasWeight, Gradient]:
        ours = self._own_gradients(gradients, variables, optimizer)
        return {weight: _as_tensor(gradient) for weight, gradient in ours.items()}

    def _trace(
        self, subsets: tuple[Subset, ...], optimizer: keras.Optimizer, given: list[list[Gradient]]
    ) -> tuple[list[Gradient], list[tf.Tensor] | None]:
        """Returns the joined gradients and each group's squared norms, which a window needs too.

        Without a trace it returns what it was given, and None.
        """
        if self.steps:
            with self.faults.guard(tracing.PART), tf.name_scope(SCOPE):
                gradients, groups = joined(subsets, given), self._groups(subsets, optimizer)
                squares = [squared_norms(subsets[group], gradients[group]) for group in groups]
                every = tf.concat(squares, 0) if len(squares) > 1 else squares[0]
                self.steps.add_update(subsets, every, optimizer, loss_scale(optimizer))
                return gradients, squares
        return given, None

    def _groups(self, subsets: tuple[Subset, ...], optimizer: keras.Optimizer) -> list[slice]:
        """A branch holds all its gradients until the last is there, so a large model has several.

        A loss scaler decides for all at once, and workers must meet at collectives in one order.
        """
        has_collectives = replicas.spans_workers(tf.distribute.get_strategy()) and not self.steps
        return [slice(None)] if skips_steps(optimizer) or has_collectives else [*_groups(subsets)]

    def _observe(self, ours: dict[KerasWeight, Gradient], optimizer: keras.Optimizer) -> None:
        if ours and replicas.are_hidden():
            self.note("Gradient statistics are absent, as a TPUStrategy shows only one replica's.")
        if not ours or replicas.are_hidden():
            return
        weights, (subsets, given) = list(ours), self._bundles.assign(ours)
        suspects = self._suspects(weights, [*ours.values()]) if self.check_numerics else {}

        def merged(
            given: list[list[Gradient]], flowing: dict[Key, tf.Tensor], flags: tf.Tensor
        ) -> None:
            gradients, squares = self._trace(subsets, optimizer, given)
            # An exception must not leave here: under a strategy it would end the whole step.
            with self.faults.guard(PART), tf.name_scope(SCOPE):
                if suspects:
                    self._check(list(suspects), flags, weights, optimizer)
                self._accumulate(subsets, gradients, squares, flowing, optimizer)

        flags = tf.cast(list(suspects.values()), tf.float32) if suspects else None
        replicas.across_replicas(merged, given, self._watch.flowing(), flags)

    def _accumulate(
        self,
        subsets: tuple[Subset, ...],
        given: list[Gradient],
        squares: list[tf.Tensor] | None,
        flowing: dict[Key, tf.Tensor],
        optimizer: keras.Optimizer,
    ) -> None:
        device = subsets[0].bundle.device
        self._window.prepare(subsets)
        mode = self._read_mode(device if private.tracing_for_xla() else "CPU:0")
        if replicas.spans_workers(tf.distribute.get_strategy()):
            # Only the chief opens windows. All follow it, so none waits at a collective alone.
            local = tf.distribute.get_strategy().extended.call_for_each_replica(
                lambda: tf.cast(mode, tf.float32) + 0
            )
            mode = replicas.summed([local])[0] / len(local_parts(local))
        skips = skips_steps(optimizer)
        changes = changes_weights(optimizer)
        state = mode, loss_scale(optimizer), True if changes is None else changes
        # Passing many variables into a branch costs more than stacking them at every step.
        values = [
            s.values() if s.bundle.is_stack and s.bundle.is_recorded else None for s in subsets
        ]
        on_one_cpu, is_open = _runs_on_one_cpu(subsets), is_at_least(mode, Mode.SUM)
        for index, group in enumerate(self._groups(subsets, optimizer)):
            key = subsets[group], skips, tuple(flowing), device
            add = functools.partial(self._add, *key)
            own = squares[index] if squares else None
            step = given[group], values[group], own, [*flowing.values()], *state
            if on_one_cpu:
                if key not in self._branches:
                    self._branches[key] = SharedBranch(add, self._is_in_fit)
                with tf.device(device):
                    self._branches[key].when(is_open, *step)
            else:
                when(is_open, functools.partial(add, *step))
            flowing = {}

    def _add(
        self,
        subsets: tuple[Subset, ...],
        skips: bool,
        places: tuple[Key, ...],
        device: str,
        *step: Nest,
    ) -> None:
        """What a step inside a window does."""
        given, values, squares, flowing, mode, scale, changes = step
        pairs = zip(joined(subsets, given) if squares is None else given, subsets, strict=True)
        gradients = [_unscaled(gradient, subset.bundle.dtype, scale) for gradient, subset in pairs]
        if squares is None or scale is not None:  # With their scale, squares may overflow.
            squares = squared_norms(subsets, gradients)
        level = tf.maximum(mode, int(Mode.KEEP)) if skips or changes is not True else mode
        counts = ~tf.reduce_any([*map(has_nonfinite, gradients)]) if skips else True
        when(counts, lambda: self._window.add(subsets, gradients, values, squares, level, changes))

        def reduce_flows() -> None:
            for key, value in zip(places, flowing, strict=True):
                self._flows.add(key, local_parts(value), device)

        if flowing:
            when(is_at_least(mode, Mode.KEEP), reduce_flows)

    def _suspects(self, weights: list[KerasWeight], given: list[Gradient]) -> dict[Key, tf.Tensor]:
        """In the order of blame: the forward pass from its start, then the backward pass."""
        suspects = self._watch.flags()
        for at in backward_order(weights, suspects):
            is_bad = has_nonfinite(given[at])
            suspects[weights[at].layer, weights[at].name] = tf.cast(is_bad, tf.int32)
        return suspects

    def _check(
        self,
        suspects: list[Key],
        flags: tf.Tensor,
        weights: list[KerasWeight],
        optimizer: keras.Optimizer,
    ) -> None:
        flags = replicas.summed([flags])[0]
        forward = len(suspects) - len(weights)
        alarm = tf.reduce_any(flags[forward:] > 0)
        if skips_steps(optimizer) and (scale := loss_scale(optimizer)) is not None:
            # Overflow is how the scaler finds its scale, unless scaling cannot be the cause.
            alarm &= (scale <= 1) | (flags[forward - 1] >= SPOILT if forward else False)
        device = local_copy(weights[0].variable).device
        self._first_nonfinite.add(suspects, forward, flags, alarm, device)

    def _read_mode(self, device: str) -> tf.Tensor:
        if tf.executing_eagerly():
            return int(self.mode)
        if device not in self._switches:
            self._switches[device] = private.local_variable(np.int64(self.mode), device)
            # Every trace holds this handle, and needs our buffers even if the tap goes.
            handle = self._switches[device].handle
            weakref.finalize(handle, lambda *_: None, self._window.buffers, self.steps)
        return self._switches[device].value()


def _runs_on_one_cpu(subsets: tuple[Subset, ...]) -> bool:
    """Whether the step that is being traced runs on one CPU device, without XLA."""
    device, *others = {subset.bundle.device for subset in subsets}
    plain = not (tf.distribute.has_strategy() or private.tracing_for_xla())
    return tf.inside_function() and plain and "CPU" in device and not others


def _groups(subsets: tuple[Subset, ...]) -> Iterator[slice]:
    """Small variables come from all over the model, so no large one waits for them."""
    start = held = 0
    most = max(GROUP_VALUES, sum(subset.bundle.size for subset in subsets) // _MOST_GROUPS)
    for stop, (bundle, _, _) in enumerate(subsets, 1):
        held += bundle.size
        ends_large = start and not bundle.is_small and subsets[stop % len(subsets)].bundle.is_small
        if held >= most or ends_large or stop == len(subsets):
            yield slice(start, stop)
            start, held = stop, 0


def _as_tensor(gradient: Gradient) -> tf.Tensor:
    if isinstance(gradient, tf.SparseTensor):
        return tf.sparse.to_dense(tf.sparse.reorder(gradient))
    keep = isinstance(gradient, tf.Tensor | tf.IndexedSlices | tf.distribute.DistributedValues)
    return gradient if keep else tf.convert_to_tensor(gradient)


def _unscaled(gradient: Gradient, dtype: tf.DType, scale: tf.Tensor) -> Gradient:
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(_unscaled(gradient.values, dtype, scale), gradient.indices)
    gradient = tf.cast(gradient, dtype)
    return gradient if scale is None else gradient / tf.cast(scale, dtype)
