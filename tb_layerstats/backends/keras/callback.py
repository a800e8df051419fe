"""`LayerStats`: maps Keras's hooks onto a `FitAdapter`."""

import copy
import math
import os
from collections.abc import Callable, Mapping
from typing import Any

import keras

from tb_layerstats.backends.keras.engines.choice import fit_adapter, keras_network
from tb_layerstats.backends.keras.fit.adapter import FitAdapter
from tb_layerstats.backends.keras.fit.driver import intercept_next_call, undo_interception
from tb_layerstats.backends.keras.network import KerasNetwork
from tb_layerstats.backends.keras.primitives import Nest
from tb_layerstats.backends.keras.probe.examples import check_data, picklable
from tb_layerstats.backends.keras.stock.output import Logs, StockOutput
from tb_layerstats.core.instrument import Instrument
from tb_layerstats.core.limit import StepLimit
from tb_layerstats.core.options import Estimator, Options, Patterns, ScheduleLike, Statistics
from tb_layerstats.diagnosis import Finding

_BATCH_END_HOOKS = (
    "on_batch_end",
    "on_train_batch_end",
    "on_test_batch_end",
    "on_predict_batch_end",
)


class LayerStats(StockOutput):
    """`keras.callbacks.TensorBoard`, plus statistics of every layer.

    The positional arguments are the stock callback's, with the same defaults and meaning.

    Args:
        data: Examples to probe activations with, in any form that `fit()` takes, such as
            `(x, y)`. By default, the first training batches.
        probe_size: How many examples; fewer if they would pass 256 MB. By default up to 1,024,
            and fewer for a model with large outputs.
        schedule: When to measure: one of `tb_layerstats.schedule`, or a function `epoch -> bool`.
        gradient_window: The steps before a measurement that gradient statistics cover, or "epoch".
        include: Glob patterns on "layer" or "layer/tensor". By default, everything.
        exclude: Patterns to leave out.
        estimator: One of `tb_layerstats.estimators`, or a function of the same form.
        statistics: Your own, as `{"name": function}`. Each is given an object with `.layer`,
            `.name`, `.value`, `.kind` and `.weight`, and returns a number or None.
        task: "binary", "multiclass", "multilabel" or "regression". By default, from the loss.
        check_numerics: Watch every step, and report where the first non-finite gradient arose.
        snapshots: Keep the weights at each measurement, for `Replay`.
        trace: Keep every step's loss, gradient norm and learning rate, and explain their leaps.
        on_finding: Called once with each finding, as soon as it is known.
        quiet: Leave out the line with which a run ends. Findings are still printed.
    """

    _limit: StepLimit | None = None
    """Only `tb-layerstats run` sets it."""

    def __init__(
        self,
        log_dir: str | os.PathLike[str] = "logs",
        histogram_freq: int = 0,
        write_graph: bool = True,
        write_images: bool = False,
        write_steps_per_second: bool = False,
        update_freq: str | int = "epoch",
        profile_batch: int | str | tuple[int, int] = 0,
        embeddings_freq: int = 0,
        embeddings_metadata: str | Mapping[str, str] | None = None,
        *,
        data: object = None,
        probe_size: int | None = None,
        schedule: ScheduleLike = None,
        gradient_window: int | str = 32,
        include: Patterns = None,
        exclude: Patterns = None,
        estimator: Estimator | None = None,
        statistics: Statistics | None = None,
        task: str | None = None,
        check_numerics: bool = False,
        snapshots: bool = False,
        trace: bool = True,
        on_finding: Callable[[Finding], object] | None = None,
        quiet: bool = False,
    ) -> None:
        self._options = Options(
            probe_size, schedule, gradient_window, include, exclude,
            estimator, statistics, task, check_numerics, snapshots, trace, on_finding, quiet,
        )  # fmt: skip
        check_data(data)
        super().__init__(
            log_dir,
            histogram_freq,
            write_graph,
            write_images,
            write_steps_per_second,
            update_freq,
            profile_batch,
            embeddings_freq,
            embeddings_metadata,
        )
        self._data = data
        self._instrument: Instrument[KerasNetwork] | None = None
        self._fit: FitAdapter | None = None
        self._handled: set = set()
        """The findings that `on_finding` has been given for the present model."""
        self._only_counts_batches = self.update_freq == "epoch" and not profile_batch
        # Nothing happens at a batch's end then, so Keras need not wait for the batch's result.
        self.async_safe = self._only_counts_batches and all(
            getattr(type(self), hook) is getattr(LayerStats, hook) for hook in _BATCH_END_HOOKS
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "LayerStats":
        """A copy has the same settings and shares `data=`, but belongs to no `fit()`."""
        memo[id(self)] = twin = object.__new__(type(self))
        memo[id(self._data)] = self._data
        twin.__dict__.update(copy.deepcopy(self._settings(), memo))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        held = self._instrument.probes.examples if self._instrument else {}
        return self._settings() | {
            "_data": picklable(self._data, held, self._options.most_examples)
        }

    def _settings(self) -> dict[str, Any]:
        return super()._settings() | {"_instrument": None, "_fit": None, "_handled": set()}

    def set_model(self, model: keras.Model) -> None:
        self._abandon()
        super().set_model(model)
        undo_interception(model)

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        super().on_epoch_begin(epoch, logs)
        if self._fit:
            self._fit.begin_epoch()
            return
        if self._limit and not self._limit.left:
            return
        per_batch = self.update_freq != "epoch"
        try:
            fit = fit_adapter()(
                self._new_instrument(),
                self._run("train"),
                self.params or {},
                epoch,
                per_batch,
                self.log_dir,
                self._handled,
                self._limit,
            )
            fit.start(self._data)
        except BaseException:
            self._instrument = None
            self._close_writers()
            raise
        self._fit = fit
        calls = math.ceil(
            fit.training.progress.step / getattr(self.model, "steps_per_execution", 1)
        )
        self._stock_continue_from(max(calls, fit.earlier.stock_batches if calls else 0))

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        fit = self._fit
        if fit and fit.driver.uneventful and self._only_counts_batches:
            # Most steps take this shortcut, which saves 2% of a small model's step.
            keras.callbacks.TensorBoard.on_train_batch_begin(self, batch, logs)
            intercept_next_call(
                fit.model, "train_function", fit.driver.run_uneventful, self._abandon
            )
            return
        super().on_train_batch_begin(batch, logs)
        if fit:
            fit.driver.paused = self._stock_is_profiling()
            fit.begin_batch(batch, synchronise=lambda: self.model)
            self._intercept("train", "train", fit.train)

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        if not self._only_counts_batches:
            super().on_train_batch_end(batch, logs)

    def on_test_begin(self, logs: Logs = None) -> None:
        super().on_test_begin(logs)
        if self._fit:
            self._fit.begin_validation()

    def on_test_batch_begin(self, batch: int, logs: Logs = None) -> None:
        super().on_test_batch_begin(batch, logs)
        self._intercept("test", "validation", self._fit.run_validation if self._fit else _call)

    def on_test_end(self, logs: Logs = None) -> None:
        if self._fit:
            self._fit.end_validation(lambda: self._run("validation"))
        super().on_test_end(logs)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if self._fit:  # A loop that calls the hooks by hand may have told of no step.
            self._fit.training.take_directory()
        super().on_epoch_end(epoch, logs)
        if self._fit:
            undo_interception(self.model)
            self._fit.end_epoch(logs)

    def on_train_end(self, logs: Logs = None) -> None:
        fit, self._fit = self._fit, None
        if fit:
            undo_interception(self.model)
            fit.finish()
            fit.earlier.stock_batches = self._stock_batches("train")
        super().on_train_end(logs)
        if fit:
            self._report(fit)

    def _report(self, fit: FitAdapter) -> None:
        fit.training.report()

    def _new_instrument(self) -> Instrument[KerasNetwork]:
        """The probe stays the same for as long as it can, so that curves are comparable."""
        earlier = self._instrument
        if earlier and earlier.probes.ready and earlier.network.models[""] is self.model:
            earlier.faults = self._faults
            return earlier
        if not (earlier and earlier.network.models[""] is self.model):
            self._handled = set()
        network = keras_network(self.model, self._options.selection)
        self._instrument = Instrument(network, self._options, self._faults)
        if earlier and earlier.probes.ready and self._data is not None:
            # A generator can be read only once.
            self._instrument.probes.examples = earlier.probes.examples
        return self._instrument

    def _intercept(self, kind: str, run: str, drive: Callable[..., Nest]) -> None:
        def with_summaries(function: Callable, *arguments: Nest) -> Nest:
            with self._layer_summaries(run):
                result = drive(function, *arguments)
            self._stop_at_limit()
            return result

        # On JAX, each look at `self.model` writes the step's state back into all variables.
        model = self._fit.model if self._fit else self.model
        if getattr(model, f"{kind}_function", None):
            intercept_next_call(model, f"{kind}_function", with_summaries, self._abandon)

    def _stop_at_limit(self) -> None:
        if self._limit and (fit := self._fit) and fit.training.is_at_limit:
            self._fit = None
            with self._faults.guard("closing"):
                fit.finish()
                self._close_writers()
                fit.training.report()
            self._limit.on_reached()

    def _abandon(self) -> None:
        fit, self._fit = self._fit, None
        if fit:
            try:
                fit.finish(interrupted=True)
            finally:
                self._close_writers()
            self._report(fit)


# KerasTuner gives each trial a run of its own, but only for callbacks of this class name.
LayerStats.__name__ = "TensorBoard"


def _call(function: Callable, *arguments: Nest) -> Nest:
    return function(*arguments)
