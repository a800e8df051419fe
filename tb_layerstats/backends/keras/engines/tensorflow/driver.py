"""Stands in for TensorFlow's train and test functions, which read their batches in a trace."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tb_layerstats.backends.keras.engines.tensorflow import feed
from tb_layerstats.backends.keras.engines.tensorflow.step_function import StepFunction
from tb_layerstats.backends.keras.engines.tensorflow.tap import GraphTap
from tb_layerstats.backends.keras.fit.driver import TrainDriver
from tb_layerstats.backends.keras.tf_interop.variables import local_copy
from tb_layerstats.core.training import TrainingRun


class _Splitter:
    """Runs part of an execution, where `steps_per_execution` would step over something."""

    def __init__(self, model: Any) -> None:
        self.steps = int(model.steps_per_execution)
        self._can_feed: bool | None = None

    def can_feed(self, function: Any, iterator: Any) -> bool:
        if self._can_feed is None:
            self._can_feed = feed.can_feed(StepFunction.unwrap(function), iterator, self.steps)
        return self._can_feed

    def run(self, function: Any, iterator: Any, batches: list[Any]) -> Any:
        return function(feed.feed(batches, iterator, StepFunction.unwrap(function), self.steps))


class GraphDriver(TrainDriver):
    def __init__(
        self,
        model: Any,
        training: TrainingRun,
        tap: GraphTap,
        announced_length: int,
        on_first_batch: Callable[[Any], None],
    ) -> None:
        super().__init__(training, on_first_batch)
        self._model, self._tap, self._announced = model, tap, announced_length
        self._splitter = _Splitter(model)

    def _run(self, function: Any, *arguments: Any) -> Any:
        [iterator] = arguments
        training, left, logs = self._training, self._splitter.steps, None
        while left:
            count = min(self._prepare(), left)
            count = 1 if self._tap.is_heavy else count
            whole = count == self._splitter.steps and not self._needs_batches()
            if whole or not self._splitter.can_feed(function, iterator):
                logs, count = function(iterator), self._steps_in_whole_call()
                left = 0
            elif batches := feed.pull(iterator, count):
                self._look_at(batches)
                logs, count = self._feed(function, iterator, batches), len(batches)
                left -= count
            elif left == self._splitter.steps:
                # Keras must meet the end itself: in older releases that moves the optimizer's step.
                return function(iterator)
            else:
                training.on_data_end()
                break
            training.on_steps_end(count, logs)
        if self._splitter.steps == 1 and not self._needs_batches() and not self.paused:
            self.coasting = training.uneventful_steps()
        return logs

    def _feed(self, function: Any, iterator: Any, batches: list[Any]) -> Any:
        """If our buffers have left the step no room, they go, and it runs again."""
        is_heavy = self._tap.is_heavy
        moving = self._model.non_trainable_variables if is_heavy else []
        state = [(each, tf.convert_to_tensor(local_copy(each))) for each in moving]
        try:
            return self._splitter.run(function, iterator, batches)
        except tf.errors.ResourceExhaustedError:
            if not is_heavy:
                raise
        self._tap.give_up_buffers()
        for variable, value in state:
            variable.assign(value)
        return self._splitter.run(function, iterator, batches)

    def _needs_batches(self) -> bool:
        if self._tap.is_heavy or self._wants_batches():
            return True
        # A call near the end of the data may run fewer steps, and does not say how many.
        return self._splitter.steps > 1 and self._steps_left() < self._splitter.steps

    def _steps_in_whole_call(self) -> int:
        left = self._steps_left()
        return left if 0 < left < self._splitter.steps else self._splitter.steps

    def _steps_left(self) -> int:
        return self._announced - self._training.progress.epoch_step


class TestDriver:
    """A call returns its last batch's scores only, so batches go in one by one."""

    def __init__(self, model: Any) -> None:
        self._splitter = _Splitter(model)

    def can_see_all(self, function: Any, iterator: Any) -> bool:
        return self._splitter.steps == 1 or self._splitter.can_feed(function, iterator)

    def run(self, function: Any, iterator: Any) -> Any:
        if self._splitter.steps == 1:
            return function(iterator)
        batches = feed.pull(iterator, self._splitter.steps)
        if not batches:
            raise StopIteration
        return [self._splitter.run(function, iterator, [batch]) for batch in batches][-1]
