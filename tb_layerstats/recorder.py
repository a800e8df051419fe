"""`Recorder`: the callback's records, for a hand-written loop."""

import os
from collections.abc import Callable, Mapping

from tb_layerstats.arguments import directory, whole_number
from tb_layerstats.backends.keras import recorders
from tb_layerstats.backends.networks import is_torch
from tb_layerstats.core.instrument import Instrument
from tb_layerstats.core.measurement import Mean
from tb_layerstats.core.options import Estimator, Options, Patterns, ScheduleLike, Statistics
from tb_layerstats.core.recording import Recording
from tb_layerstats.core.resume import TrainingState
from tb_layerstats.core.training import TrainingRun
from tb_layerstats.diagnosis import Finding
from tb_layerstats.faults import Faults
from tb_layerstats.task.study import TaskStudy

_PATIENCE = 16
"""Steps of a gradient window without any gradient, after which something must be amiss."""


class Recorder(Recording):
    """Records what `LayerStats` does, for a loop of your own.

    ```python
    with Recorder("runs/gan", {"generator": g, "critic": d}, data={"critic": x}) as recorder:
        for batch in batches:
            train_step(batch)  # calls recorder.observe(...) before each optimizer.apply(...)
            recorder.step()
    ```

    Args:
        log_dir: The run's directory.
        models: A Keras model, a `tf.Module` or a list of variables; or a dict that names several.
        data: Examples for activations, information and precision-recall, which are absent
            without it. For several models, a dict with their keys gives each its own.
        batch_size: The global batch size, which `noise_scale` needs.
        initial_step: The steps already trained, when resuming. By default, the step of the record
            that has the present weights, or else 0.

    The other keywords are those of `LayerStats`.
    """

    def __init__(
        self,
        log_dir: str | os.PathLike[str],
        models: object,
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
        batch_size: int | None = None,
        initial_step: int | None = None,
    ) -> None:
        options = Options(
            probe_size, schedule, gradient_window, include, exclude,
            estimator, statistics, task, check_numerics, snapshots, trace, on_finding, quiet,
        )  # fmt: skip
        examples_a_step = 0 if batch_size is None else whole_number("batch_size", batch_size)
        step = _plain(initial_step)
        step = None if step is None else whole_number("initial_step", step, 0)
        path = directory("log_dir", log_dir)
        if is_torch(models):
            raise TypeError("For a PyTorch model, call tb_layerstats.watch(model, log_dir).")
        # This module has to load where Keras is not installed, for `help` and `import *`.
        from tb_layerstats.backends.keras.engines.choice import keras_network

        self._network = network = keras_network(models, options.selection)
        instrument = Instrument(network, options, Faults())
        self._tap = network.tap(options)
        if data is not None:
            instrument.probes.read(data, examples_a_step)
        self._losses: list[object] = []
        self._writer = network.writer(path, instrument.faults)
        study = TaskStudy(network.task())
        self._limit = recorders.announce(network, path)
        self._training = TrainingRun(
            instrument, self._tap, study, self._writer, path, limit=self._limit
        )
        self._training.batch_size = examples_a_step
        self._training.on_train_begin(TrainingState(step))
        self._tap.on_start = self._training.on_first_batch
        if network.is_built():
            self._training.on_first_batch(untouched=True)
            if not self._training.is_waiting:
                self._training.measure_now()

    def observe(self, gradients: object, variables: object, optimizer: object = None) -> None:
        """Call it before each `optimizer.apply`, eagerly or in a trace.

        Args:
            gradients: One for each variable, or None, as the optimizer is given them.
            variables: The variables that they belong to.
            optimizer: It gives the loss scale and the learning rate.
        """
        if not self._training.faults.is_inherited:
            self._tap.observe(gradients, variables, optimizer)

    def step(self) -> None:
        """Counts one training step, and measures if the schedule says so. Call it from Python."""
        if not self._accepts("step"):
            return
        if not self._tap.observed and self._training.window_steps >= _PATIENCE:
            self._training.faults.warn(
                "observe() has not been called, so gradient statistics are absent. Call "
                "recorder.observe(gradients, variables) in the training step; if that is a "
                "tf.function that ran before this Recorder was made, wrap it anew."
            )
        losses, self._losses = self._losses, []
        logs = {"loss": Mean(losses)} if losses else {}
        self._training.on_steps_end(1, logs, logs.get("loss"))
        self._flush()
        if self._limit and self._training.is_at_limit:
            self.close()
            self._limit.on_reached()

    def _log(self, numbers: Mapping[str, object]) -> None:
        """Validation comes between steps, so its numbers belong to the one just ended."""
        self._losses += [numbers["loss"]] if "loss" in numbers else []
        self._defer({name: value for name, value in numbers.items() if name != "loss"})
        if not self._losses and all(name.startswith("val") for name in self._waiting):
            self._flush()

    def _accepts(self, method: str) -> bool:
        if not super()._accepts(method):
            return False
        self._tap.refuse_tracing(method)
        return True

    def _close(self, interrupted: bool) -> None:
        recorders.withdraw(self._network)
        super()._close(interrupted)


def _plain(value: object) -> object:
    """Lets `initial_step=optimizer.iterations` work."""
    return value.numpy()[()] if hasattr(value, "numpy") else value
