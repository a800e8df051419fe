"""Stands in for TensorFlow's train function, which reads its batches in a trace."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tb_layerstats.backends.keras.engines.tensorflow.feed import Feeder
from tb_layerstats.backends.keras.engines.tensorflow.tap import GraphTap
from tb_layerstats.backends.keras.fit.driver import TrainDriver
from tb_layerstats.backends.keras.model.variables import local_copy
from tb_layerstats.backends.keras.primitives.base import Nest
from tb_layerstats.core.measurement import Logs


class GraphDriver(TrainDriver):
    _tap: GraphTap

    @functools.cached_property
    def _feeder(self) -> Feeder:
        return Feeder(self._model)

    def _run(self, function: Callable, *arguments: Nest) -> Nest:
        [iterator] = arguments
        training, left, logs = self._training, self._feeder.steps, None
        while left:
            count = min(self._prepare(), left)
            count = 1 if self._tap.is_heavy else count
            whole = count == self._feeder.steps and not self._needs_batches()
            if whole or not self._feeder.can_feed(function, iterator):
                logs, count = function(iterator), self._steps_in_whole_call()
                left = 0
            elif batches := list(itertools.islice(iterator, count)):
                self._look_at(batches)
                logs, count = self._feed(function, iterator, batches), len(batches)
                left -= count
            elif left == self._feeder.steps:
                # Keras must meet the end itself: in older releases that moves the optimizer's step.
                return function(iterator)
            else:
                training.on_data_end()
                break
            training.on_steps_end(count, logs)
        if self._feeder.steps == 1 and not self._needs_batches() and not self.paused:
            self.uneventful = training.uneventful_steps()
        return logs

    def _feed(self, function: Any, iterator: Iterator, batches: list[Nest]) -> Logs:
        """If our buffers have left the step no room, they go, and it runs again."""
        is_heavy = self._tap.is_heavy
        moving = self._model.non_trainable_variables if is_heavy else []
        state = [(each, tf.convert_to_tensor(local_copy(each))) for each in moving]
        try:
            return function(self._feeder.feed(function, iterator, batches))
        except tf.errors.ResourceExhaustedError:
            if not is_heavy:
                raise
        self._tap.give_up_buffers()
        for variable, value in state:
            variable.assign(value)
        return function(self._feeder.feed(function, iterator, batches))

    def _needs_batches(self) -> bool:
        if self._tap.is_heavy or self._wants_batches():
            return True
        # A call near the end of the data may run fewer steps, and does not say how many.
        return self._feeder.steps > 1 and self._steps_left() < self._feeder.steps

    def _steps_in_whole_call(self) -> int:
        left = self._steps_left()
        return left if 0 < left < self._feeder.steps else self._feeder.steps

    def _steps_left(self) -> int:
        return self._epoch_length - self._training.progress.epoch_step
