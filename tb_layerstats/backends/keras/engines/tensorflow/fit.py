"""One `fit()` on TensorFlow, where the traces of the train and test steps gain hooks."""

from collections.abc import Hashable
from typing import Any

from tb_layerstats.backends.keras.engines.tensorflow import feed, traces
from tb_layerstats.backends.keras.engines.tensorflow.driver import GraphDriver, TestDriver
from tb_layerstats.backends.keras.engines.tensorflow.hooks import TestHook, TrainHook
from tb_layerstats.backends.keras.engines.tensorflow.step_function import StepFunction
from tb_layerstats.backends.keras.engines.tensorflow.steps import GraphSteps
from tb_layerstats.backends.keras.engines.tensorflow.tap import GraphTap
from tb_layerstats.backends.keras.fit.adapter import FitAdapter
from tb_layerstats.backends.keras.fit.functions import NotReplaceable, refusal
from tb_layerstats.backends.keras.primitives.choice import primitives


class GraphFit(FitAdapter):
    def validate(self, function: Any, *arguments: Any) -> Any:
        [iterator] = arguments
        if self._scores and self._scores.curves:
            if self._test.can_see_all(function, iterator):
                return self._test.run(function, iterator)
            self._scores.curves = None
        return function(iterator)

    def _showing_batches(self, function: Any, *arguments: Any) -> tuple:
        [iterator], inner = arguments, StepFunction.unwrap(function)
        if not feed.can_feed(inner, iterator, 1) or not (batches := feed.pull(iterator, 1)):
            return arguments
        return (feed.feed([*map(self._count_validation, batches)], iterator, inner, 1),)

    def _install_tap(self) -> GraphTap:
        options = self._instrument.options
        per_call = int(getattr(self.model, "steps_per_execution", 1))
        steps = GraphSteps(per_call, counts_itself=True) if options.trace else None
        tap = GraphTap(self._network, options.check_numerics, steps)
        hook = TrainHook(tap, (self._signature("train"), options.check_numerics, options.trace))
        installed = self._install("train", hook, "gradient statistics")
        tap.steps = steps if installed else None
        self._network.feeding = installed and installed.feeding
        self._tap: GraphTap = installed.tap if installed else tap
        self._tap.optimizer = self._optimizer
        return self._tap

    def _make_driver(self) -> GraphDriver:
        return GraphDriver(self.model, self.training, self._tap, self._length, self._on_first_batch)

    def _watch_validation(self) -> TestHook | None:
        task = self._instrument.options.task
        self._test = TestDriver(self.model)
        hook = TestHook(self._network, task, self._faults, (self._signature("test"), task))
        return self._install("test", hook, "validation's precision-recall")

    def _install(self, kind: str, hook: Any, what: str) -> Any:
        """The hook that the model's function has afterwards, if any."""
        present = getattr(self.model, f"{kind}_function", None)
        if present is None:  # The hooks are being called by hand.
            return None
        with self._faults.guard(f"preparing {what}", "They are left out"):
            try:
                with primitives().own_random_streams():
                    return StepFunction.install(self.model, kind, hook).hook
            except NotReplaceable as reason:
                earlier = present.hook if isinstance(present, StepFunction) else None
                loss = "keep the earlier fit's settings" if earlier else "are left out"
                self._faults.warn(refusal(f"{what} {loss}", reason))
                return earlier
        return None

    def _signature(self, kind: str) -> Hashable:
        options = self._instrument.options
        summaries: Hashable = self._batch_summaries
        present = StepFunction.unwrap(getattr(self.model, f"{kind}_function", None))
        if summaries and traces.writes_summaries(present):
            summaries = object()  # That trace writes to a closed file.
        return options.selection, summaries
