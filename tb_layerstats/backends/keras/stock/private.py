"""Overrides the private methods of Keras's TensorBoard callback. A test checks each."""

import contextlib
import os
from types import ModuleType
from typing import Any

import keras

from tb_layerstats.backends.keras.primitives import primitives
from tb_layerstats.backends.keras.stock import projector
from tb_layerstats.backends.keras.stock.choice import writing
from tb_layerstats.backends.keras.stock.plain import BatchSummaries, RunWriter
from tb_layerstats.backends.keras.stock.weight_summaries import weight_summaries
from tb_layerstats.backends.keras.tf_interop import has_tensorflow
from tb_layerstats.faults import Faults
from tb_layerstats.storage import files, summaries


class StockTensorBoard(keras.callbacks.TensorBoard):
    def __init__(self, *arguments: object) -> None:
        super().__init__(*arguments)
        self.__dict__.update(_unused())
        self._offset = 0

    def _settings(self) -> dict[str, object]:
        """The attributes that a copy starts with: no model, and no file of an earlier `fit()`."""
        unset = dict.fromkeys(("_model", "_summary_module"))
        return vars(self) | unset | {"_writers": {}, "_prev_summary_state": []} | _unused()

    def _writing(self) -> ModuleType:
        return writing()

    def _run(self, name: str) -> RunWriter:
        if name not in self._runs:
            folder = os.fspath(self.log_dir)
            if process := primitives().process():  # A run can have only one writer.
                folder = files.join(folder, f"process-{process}")
            self._runs[name] = self._writing().RunWriter(files.join(folder, name), self._faults)
            if name == "train":  # It is written to before the first step.
                self._runs[name].hold_if_used()
        return self._runs[name]

    def _stock_batches(self, run: str) -> int:
        return int(self._global_train_batch if run == "train" else self._global_test_batch)

    def _stock_is_profiling(self) -> bool:
        return is_profiling(self)

    def _stock_continue_from(self, batch: int) -> None:
        """Moves the `batch_*` counter. `profile_batch` still counts from the start of `fit()`."""
        self._global_train_batch = batch
        self._start_batch += batch - self._offset
        self._stop_batch += batch - self._offset
        self._offset = batch

    @property
    def summary(self) -> object:
        return self._writing().summary

    @property
    def _train_writer(self) -> object:
        return self._run("train").open()

    @property
    def _val_writer(self) -> object:
        return self._run("validation").open()

    def _push_writer(self, writer: object, step: int) -> None:
        """The subclass sets the default writer: the stock way gives a trace one constant step."""

    def _pop_writer(self) -> None:
        """See `_push_writer`."""

    def _close_writers(self) -> None:
        self._default.close()
        for writer in self._runs.values():
            writer.close()
        self._runs: dict[str, RunWriter] = {}
        self._batch_summaries: dict[str, BatchSummaries] = {}

    def _write_scalar(self, writer: RunWriter, name: str, value: Any, step: int) -> None:
        """The stock way would import TensorFlow to see whether it is there."""
        if not isinstance(writer, RunWriter):
            super()._write_scalar(writer, name, value, step)
        elif not getattr(value, "shape", ()):  # A metric may give a number for each class.
            writer.add_scalar(name, float(value), step)

    def _write_keras_model_summary(self) -> None:
        if has_tensorflow():
            super()._write_keras_model_summary()
        elif type(self.model).__name__ in ("Functional", "Sequential"):
            run = self._run("train").open()
            with self._faults.guard("writing the model's structure"):
                run.write(0, [summaries.keras_model(self.model.to_json())])

    def _log_weights(self, epoch: int) -> None:
        self._run("train").write(epoch, weight_summaries(self.model, self.write_images))

    def _configure_embeddings(self) -> None:
        projector.check_names(self.model, self.embeddings_metadata)

    def _log_embeddings(self, epoch: int) -> None:
        """Ours go first, as Keras cannot save to every URL."""
        projector.write_embeddings(self.model, self.embeddings_metadata, self.log_dir, self._faults)
        super()._log_embeddings(epoch)


def is_profiling(callback: keras.callbacks.TensorBoard) -> bool:
    is_tracing = getattr(callback, "_is_tracing", False)  # A subclass may skip the constructor.
    return bool(is_tracing and callback._global_train_batch <= callback._stop_batch)


def _unused() -> dict[str, object]:
    """Our attributes, as they are before any `fit()`."""
    state = {"_default": contextlib.ExitStack(), "_faults": Faults(), "_in_fit": False}
    return state | {"_runs": {}, "_batch_summaries": {}}
