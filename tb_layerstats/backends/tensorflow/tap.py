"""The one place where training hands over its gradients.

A trace holds the tap's ops for good. A variable, the mode, decides at each step whether they run:
tracing a second function instead would restart the streams of seeded `tf.random` ops.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tb_layerstats.backends.keras.adam import OptimizerStates
from tb_layerstats.backends.keras.intercept import layer_calls
from tb_layerstats.backends.keras.optimizers import (
    accumulated_steps,
    backward_order,
    learning_rates,
    names_of,
    scales_loss,
    skips_steps,
)
from tb_layerstats.backends.keras.private import batch_counter
from tb_layerstats.backends.keras.variables import key_of, size_of, steps_of
from tb_layerstats.backends.keras.walk import KerasWeight, ModelTree
from tb_layerstats.backends.tensorflow import private, replicas
from tb_layerstats.backends.tensorflow.branch import SCOPE, SharedBranch, when
from tb_layerstats.backends.tensorflow.forward import (
    FirstNonfinite,
    Flows,
    ForwardListener,
    has_nonfinite,
)
from tb_layerstats.backends.tensorflow.steps import GraphSteps
from tb_layerstats.backends.tensorflow.variables import local_copy
from tb_layerstats.backends.tensorflow.window import HEAVY, GradientWindow
from tb_layerstats.core import tracing
from tb_layerstats.core.calls import Key
from tb_layerstats.core.faults import Faults
from tb_layerstats.core.timeline import Mode
from tb_layerstats.core.variables import Gradients

_PART = "collecting gradients"
GROUP_VALUES = 1 << 23
"""Variables share a branch until they have this many values."""


class GraphTap:
    """Implements `core.protocols.Tap`."""

    _owns_its_traces = True

    def __init__(self, network: ModelTree, check_numerics: bool, steps: GraphSteps | None) -> None:
        self.network, self.check_numerics, self.steps = network, check_numerics, steps
        self.faults = Faults()
        self.mode = Mode.CLOSED
        self.uneven = False
        """Some variables skip steps, so that any step may bring their last gradient."""
        self.optimizer: Any = None
        """The one that the model was compiled with, if any."""
        self._on_sight: Callable[[bool], None] | None = None
        self._optimizers: dict[int, Any] = {}
        """By the key of each variable that had a gradient."""
        self._offered: set[int] = set()
        self.has_no_room = self._follows_chief = False
        self._notes: dict[str, None] = {}
        self._first_nonfinite = FirstNonfinite()
        self._window, self._flows = GradientWindow(), Flows()
        self._watch = ForwardListener(network, check_numerics)
        self._switches: dict[str, tf.Variable] = {}
        self._branches: dict[tuple, SharedBranch] = {}
        self._weights: dict[int, KerasWeight | None] = {}

    def begin(self, faults: Faults, on_sight: Callable[[bool], None]) -> None:
        self.faults, self._on_sight = faults, on_sight
        self._first_nonfinite.restart()
        if self.steps:
            self.steps.restart()
        self.set_mode(Mode.CLOSED)

    def end(self) -> None:
        self._on_sight = None
        self._window.release()

    def watching(self, all_threads: bool = False) -> contextlib.AbstractContextManager[None]:
        """The forward pass must run inside this."""

        def listener(layer: Any, args: tuple, _kwargs: dict, call: Callable[[], Any]) -> Any:
            result = call()
            with self.faults.guard("watching the forward pass"), tf.name_scope(SCOPE):
                self._watch.visit(layer, args, result)
            return result

        if not self._watch.is_needed():
            return contextlib.nullcontext()
        return layer_calls(listener, all_threads)

    def observe(self, gradients: Sequence[Any], variables: Sequence[Any], optimizer: Any) -> None:
        if self._on_sight:
            # Outside a trace, the forward pass has already run.
            self._on_sight(tf.inside_function())
        self.trace(gradients, variables, optimizer)
        idle = self.mode == Mode.CLOSED and not self.check_numerics
        if idle and tf.executing_eagerly() and not tf.distribute.has_strategy():
            return
        with self.faults.guard(_PART), tf.name_scope(SCOPE):
            self._observe(gradients, variables, optimizer)

    def trace(self, gradients: Sequence[Any], variables: Sequence[Any], optimizer: Any) -> None:
        """The part of `observe` that every step needs."""
        if not (steps := self.steps) or replicas.are_hidden():
            return

        def merged(given: list[Any]) -> None:
            with self.faults.guard(tracing.PART), tf.name_scope(SCOPE):
                steps.add_update(weights, given, optimizer, _loss_scale(optimizer))

        with self.faults.guard(tracing.PART), tf.name_scope(SCOPE):
            weights, given = self._ours(gradients, variables, optimizer)
            if weights:
                replicas.across_replicas(merged, given)

    @property
    def is_heavy(self) -> bool:
        """Whether buffers that could crowd out a step are allocated, or may be in the next."""
        return self._window.is_open and not 0 < self._window.bytes <= HEAVY

    def set_mode(self, mode: Mode, restart: bool = False) -> bool:
        if mode != Mode.CLOSED and (restart or not self._window.is_open) and not self.has_no_room:
            try:
                self._window.restart()
                self._flows.restart()
            except tf.errors.ResourceExhaustedError:
                self.give_up_buffers()
        wanted = Mode.KEEP if mode == Mode.SUM and self.uneven else mode
        self._switch(Mode.CLOSED if self.has_no_room else wanted)
        return self.mode == wanted

    def give_up_buffers(self) -> None:
        self.has_no_room = True
        self._switch(Mode.CLOSED)
        self._note(
            f"Gradient statistics are absent: the device has no room for their "
            f"{3 * self._window.bytes / 1e6:,.0f} MB of buffers. Choose fewer layers with "
            "include= or exclude=, or lower the batch size."
        )

    def _switch(self, mode: Mode) -> None:
        with tf.init_scope():
            for switch in self._switches.values() if mode != self.mode else ():
                switch.assign(int(mode), read_value=False)
            self.mode = mode
            if mode == Mode.CLOSED and not self._follows_chief:
                self._window.release()

    def _note(self, sentence: str) -> None:
        self._notes[sentence] = None
        self.faults.warn(sentence)

    def collect(self, steps: int) -> Gradients:
        found = Gradients(steps, disconnected=self._offered - set(self._optimizers))
        found.adam = OptimizerStates(self._optimizers.values()).state_of
        found.one_loss = len(set(map(id, self._optimizers.values()))) <= 1
        found.notes = list(self._notes)
        if steps and self._window.is_open:
            found.sums, fewest = self._window.collect()
            found.flows = self._flows.collect()
            self.uneven = fewest < steps if steps > 1 else self.uneven
        return found

    def learning_rates(self) -> dict[int, float]:
        return learning_rates(self._optimizers if self._offered else {0: self.optimizer})

    def optimizer_steps(self) -> int:
        return steps_of(self.optimizer)

    def optimizer_names(self) -> set[str]:
        return names_of(self._optimizers.values() if self._offered else [self.optimizer])

    def first_nonfinite(self) -> Key | None:
        return self._first_nonfinite.poll()

    def _ours(
        self, gradients: Sequence[Any], variables: Sequence[Any], optimizer: Any
    ) -> tuple[list[KerasWeight], list[Any]]:
        """The model's variables that have a gradient, and those gradients."""
        weights, given = [], []
        for gradient, variable in zip(gradients, variables, strict=True):
            weight = self._weight(variable)
            # Float8 training passes new scales off as gradients.
            if weight and not getattr(variable, "overwrite_with_gradient", False):
                self._offered.add(weight.key)
                if gradient is not None:
                    self._optimizers[weight.key] = optimizer
                    weights.append(weight)
                    given.append(_as_tensor(gradient))
        return weights, given

    def _observe(self, gradients: Sequence[Any], variables: Sequence[Any], optimizer: Any) -> None:
        weights, given = self._ours(gradients, variables, optimizer)
        if weights and replicas.are_hidden():
            self._note("Gradient statistics are absent, as a TPUStrategy shows only one replica's.")
        if not weights or replicas.are_hidden():
            return
        suspects = self._suspects(weights, given) if self.check_numerics else {}

        def merged(given: list[Any], flowing: dict[Key, Any], flags: Any) -> None:
            # An exception must not leave here: under a strategy it would end the whole step.
            with self.faults.guard(_PART), tf.name_scope(SCOPE):
                if suspects:
                    self._check(list(suspects), flags, weights, optimizer)
                self._accumulate(weights, given, flowing, optimizer)

        flags = tf.cast(list(suspects.values()), tf.float32) if suspects else None
        replicas.across_replicas(merged, given, self._watch.flowing(), flags)

    def _accumulate(
        self, weights: list[KerasWeight], given: list[Any], flowing: dict[Key, Any], optimizer: Any
    ) -> None:
        device = local_copy(weights[0].variable).device
        shared = replicas.spans_workers(tf.distribute.get_strategy())
        recorded = [
            (weight, isinstance(replicas.local_parts(gradient)[0], tf.IndexedSlices))
            for weight, gradient in zip(weights, given, strict=True)
            if self.network.selection.selects(weight.layer, weight.name)
        ]
        try:
            if shared and not self._follows_chief:
                self._follows_chief = True  # Its windows may open at any step, so buffers stay.
                self._window.is_open = True
            self._window.prepare(recorded)
        except tf.errors.ResourceExhaustedError:
            self.give_up_buffers()
        mode = self._read_mode(device if private.tracing_for_xla() else "CPU:0")
        if self.has_no_room:
            return  # Even an idle branch would keep gradients alive for longer.
        if shared:
            # Only the chief opens windows. All follow it, so none waits at a collective alone.
            local = tf.distribute.get_strategy().extended.call_for_each_replica(
                lambda: tf.cast(mode, tf.float32) + 0
            )
            mode = replicas.summed([local])[0] / len(replicas.local_parts(local))
        skips = skips_steps(optimizer)
        state = mode, _loss_scale(optimizer), _changes_weights(optimizer)
        on_one_cpu = _runs_on_one_cpu(weights)
        for group in _groups(weights) if on_one_cpu and not skips else [slice(None)]:
            add = functools.partial(self._add, weights[group], skips, tuple(flowing), device)
            step = given[group], [*flowing.values()], *state
            if on_one_cpu:
                key = (*(weight.key for weight in weights[group]), skips, *flowing)
                with tf.device(device):
                    self._branches.setdefault(key, SharedBranch(add, self._owns_its_traces)).when(
                        mode > 0, *step
                    )
            else:
                when(mode > 0, functools.partial(add, *step))
            flowing = {}

    def _add(
        self,
        weights: list[KerasWeight],
        skips: bool,
        places: tuple[Key, ...],
        device: str,
        *step: Any,
    ) -> None:
        """What a step inside a window does."""
        given, flowing, mode, scale, changes = step
        pairs = zip(replicas.summed(given), weights, strict=True)
        gradients = [_unscaled(gradient, weight, scale) for gradient, weight in pairs]
        level = tf.maximum(mode, int(Mode.KEEP)) if skips or changes is not True else mode
        counts = ~tf.reduce_any([*map(has_nonfinite, gradients)]) if skips else True
        when(counts, lambda: self._window.add(weights, gradients, level, changes))

        def reduce_flows() -> None:
            for key, value in zip(places, flowing, strict=True):
                self._flows.add(key, replicas.local_parts(value), device)

        if flowing:
            when(mode >= int(Mode.KEEP), reduce_flows)

    def _suspects(self, weights: list[KerasWeight], given: list[Any]) -> dict[Key, Any]:
        """In the order of blame: the forward pass from its start, then the backward pass."""
        suspects = self._watch.flags()
        for at in backward_order(weights, suspects):
            suspects[weights[at].layer, weights[at].name] = has_nonfinite(given[at])
        return suspects

    def _check(
        self, suspects: list[Key], flags: Any, weights: list[KerasWeight], optimizer: Any
    ) -> None:
        flags = replicas.summed([flags])[0] > 0
        forward = len(suspects) - len(weights)
        alarm = tf.reduce_any(flags[forward:])
        if skips_steps(optimizer):
            # Overflow is how the scaler finds its scale, unless scaling cannot be the cause.
            alarm &= (_loss_scale(optimizer) <= 1) | (flags[forward - 1] if forward else False)
        self._first_nonfinite.add(suspects, flags, alarm, local_copy(weights[0].variable).device)

    def _read_mode(self, device: str) -> Any:
        if tf.executing_eagerly():
            return int(self.mode)
        if device not in self._switches:
            self._switches[device] = private.local_variable(np.int64(self.mode), device)
            # Every trace holds this handle, and needs our buffers even if the tap goes.
            handle = self._switches[device].handle
            weakref.finalize(handle, lambda *_: None, self._window, self.steps)
        return self._switches[device].value()

    def _weight(self, variable: Any) -> KerasWeight | None:
        key = key_of(variable)
        if key not in self._weights:
            self._weights[key] = None
            self._weights |= {weight.key: weight for weight in self.network.weights()}
        return self._weights[key]


def _runs_on_one_cpu(weights: list[KerasWeight]) -> bool:
    """Whether the step that is being traced runs on one CPU device, without XLA."""
    device, *others = {local_copy(weight.variable).device for weight in weights}
    plain = not (tf.distribute.has_strategy() or private.tracing_for_xla())
    return tf.inside_function() and plain and "CPU" in device and not others


def _groups(weights: list[KerasWeight]) -> Iterator[slice]:
    """A branch holds all its gradients until the last is there, so a large model has several."""
    start = held = 0
    for stop, weight in enumerate(weights, 1):
        held += size_of(weight.variable)
        if held >= GROUP_VALUES or stop == len(weights):
            yield slice(start, stop)
            start, held = stop, 0


def _as_tensor(gradient: Any) -> Any:
    if isinstance(gradient, tf.SparseTensor):
        return tf.sparse.to_dense(tf.sparse.reorder(gradient))
    keep = isinstance(gradient, tf.IndexedSlices | tf.distribute.DistributedValues)
    return gradient if keep else tf.convert_to_tensor(gradient)


def _loss_scale(optimizer: Any) -> Any:
    return optimizer.scale_loss(tf.constant(1.0)) if scales_loss(optimizer) else None


def _unscaled(gradient: Any, weight: KerasWeight, scale: Any) -> Any:
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(_unscaled(gradient.values, weight, scale), gradient.indices)
    dtype = tf.float64 if weight.variable.dtype == "float64" else tf.float32
    gradient = tf.cast(gradient, dtype)
    return gradient if scale is None else gradient / tf.cast(scale, dtype)


def _changes_weights(optimizer: Any) -> Any:
    """False on the steps where gradient accumulation holds the update back."""
    if not (steps := accumulated_steps(optimizer)):
        return True
    return tf.equal((local_copy(batch_counter(optimizer)) + 1) % steps, 0)
