"""The stock callback's output, written so that no fault in it ends the run."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

import keras

from tb_layerstats.arguments import directory, whole_number
from tb_layerstats.backends.keras.model.walk import refuse_legacy_keras
from tb_layerstats.backends.keras.stock.private import StockTensorBoard
from tb_layerstats.faults import Faults
from tb_layerstats.storage.event_writer import unwritable

Logs = dict[str, Any] | None


class StockOutput(StockTensorBoard):
    def __init__(self, log_dir: str | os.PathLike[str], *arguments: object) -> None:
        super().__init__(directory("log_dir", log_dir), *arguments)
        for name in ("histogram_freq", "embeddings_freq"):
            if not isinstance(value := getattr(self, name), bool | None):
                whole_number(name, value, 0)
        if self.update_freq != "epoch":
            whole_number("update_freq", self.update_freq, also=', "batch" or "epoch"')
        if not isinstance(self.embeddings_metadata, str | os.PathLike | Mapping | None):
            raise TypeError(
                "embeddings_metadata must be a file's path, or a dict of paths by layer name. "
                f"Received: embeddings_metadata={self.embeddings_metadata!r:.100}"
            )

    def set_model(self, model: keras.Model) -> None:
        refuse_legacy_keras(model)
        self._close_writers()
        self._faults, self._in_fit = Faults(), False
        try:
            with self._writing().default_writer(None):
                super().set_model(model)
        except self._writing().ERRORS as error:
            raise unwritable(self.log_dir, error) from error

    def on_train_begin(self, logs: Logs = None) -> None:
        self._in_fit = True
        self._run("train").open_or_explain()
        with self._safely():
            super().on_train_begin(logs)
        self._make_default("train")

    def on_train_end(self, logs: Logs = None) -> None:
        self._default.close()
        with self._safely():
            super().on_train_end(logs)
        self._in_fit = False

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        with self._safely():
            super().on_epoch_begin(epoch, logs)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._run("train").release()
        with self._safely():
            super().on_epoch_end(epoch, logs)

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        with self._safely():
            super().on_train_batch_begin(batch, logs)
        self._make_default("train")

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        with self._safely(keep_default=True):  # Older Keras releases write `batch_*` to it.
            super().on_train_batch_end(batch, logs)

    def on_test_begin(self, logs: Logs = None) -> None:
        with self._safely():
            super().on_test_begin(logs)
        self._make_default("validation")

    def on_test_batch_begin(self, batch: int, logs: Logs = None) -> None:
        with self._safely():
            super().on_test_batch_begin(batch, logs)
        self._make_default("validation")

    def on_test_end(self, logs: Logs = None) -> None:
        self._default.close()
        with self._safely():
            super().on_test_end(logs)
        if self._in_fit:
            self._make_default("train")

    def _layer_summaries(self, run: str) -> contextlib.AbstractContextManager[None]:
        """The step of this run must be called inside it."""
        if run not in self._batch_summaries:
            return contextlib.nullcontext()
        return self._batch_summaries[run].during_step(self._stock_batches(run))

    def _make_default(self, run: str) -> None:
        if self.update_freq == "epoch":
            return
        self._default.close()
        with self._run(run).guard():
            if run not in self._batch_summaries:
                xla = bool(getattr(self.model, "jit_compile", False))
                self._batch_summaries[run] = self._writing().BatchSummaries(
                    self._run(run), self.update_freq, xla
                )
            step = self._stock_batches(run)
            self._default.enter_context(self._batch_summaries[run].between_steps(step))

    @contextlib.contextmanager
    def _safely(self, keep_default: bool = False) -> Iterator[None]:
        if not self._in_fit:  # No first step will come to release it.
            self._run("train").release()
        try:
            # Not under `update_freq`'s record_if, which would drop most epochs' scalars.
            with contextlib.nullcontext() if keep_default else self._writing().default_writer(None):
                yield
        except (*self._writing().ERRORS, OSError) as error:
            for writer in list(self._runs.values()):
                writer.fail(error)
        except Exception as error:
            self._faults.report("the stock TensorBoard output", error)
