"""`LayerStats` for a program that did not ask for it."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

import keras

from tb_layerstats.backends.keras.callback import LayerStats
from tb_layerstats.backends.keras.fit.adapter import FitAdapter
from tb_layerstats.backends.keras.stock import plain
from tb_layerstats.backends.keras.stock.output import Logs
from tb_layerstats.backends.keras.stock.private import is_profiling

Report = Callable[[], None]


class AddedLayerStats(LayerStats):
    """It writes without TensorFlow, so it neither imports that nor touches its default writer."""

    def __init__(self, log_dir: str, keywords: Mapping[str, Any]) -> None:
        # The rest of a `Recorder`'s keywords say what `fit()` knows itself.
        known = inspect.signature(LayerStats).parameters
        own = {name: value for name, value in keywords.items() if name in known}
        # The graph would call the get_config() of the program's layers.
        super().__init__(log_dir, write_graph=False, **own)
        self.report: Report | None = None
        """Tells of the run as the latest `fit()` left it."""
        self._stock_callbacks: list[keras.callbacks.TensorBoard] = []
        self._on_refusal: Callable[[Exception], None] | None = None

    def join(
        self,
        model: keras.Model,
        params: dict,
        others: Sequence[keras.callbacks.Callback],
        on_refusal: Callable[[Exception], None],
    ) -> None:
        """`on_refusal` gets what `LayerStats` would raise, and has to keep further hooks away."""
        self._stock_callbacks = [c for c in others if isinstance(c, keras.callbacks.TensorBoard)]
        self._on_refusal = on_refusal
        self.set_params(params)
        faults = self._faults
        self.set_model(model)
        self._faults = faults  # What an earlier fit has warned of is not said again.

    def leave(self) -> None:
        """Finishes the log, also if `fit()` has ended in an exception."""
        self._stock_callbacks, self._on_refusal = [], None
        self._abandon()
        self._close_writers()
        if self._instrument and not self._instrument.probes.ready:
            self._data = None  # Those examples were meant for another model.

    def on_train_begin(self, logs: Logs = None) -> None:
        self._unless_refused(super().on_train_begin, logs)

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._unless_refused(super().on_epoch_begin, epoch, logs)
        if self._fit:
            self._fit.driver.may_refuse = False

    def _unless_refused(self, hook: Callable[..., None], *arguments: object) -> None:
        try:
            hook(*arguments)
        except Exception as error:
            if self._on_refusal:
                self._on_refusal(error)

    def _writing(self) -> ModuleType:
        return plain

    def _stock_is_profiling(self) -> bool:
        return any(map(is_profiling, self._stock_callbacks))

    def _report(self, fit: FitAdapter) -> None:
        self.report = fit.training.postponed_report()

    def _abandon(self) -> None:
        with self._faults.guard("finishing the run"):
            super()._abandon()
