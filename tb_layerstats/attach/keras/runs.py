"""Gives each model that `fit()` trains a run, in which its later fits go on."""

import contextlib
import time
import weakref
from collections.abc import Iterator
from dataclasses import dataclass

import keras

from tb_layerstats.attach.keras.callback import AddedLayerStats, Report
from tb_layerstats.attach.session import Run, Session
from tb_layerstats.backends.keras import recorders
from tb_layerstats.backends.keras.callback import LayerStats
from tb_layerstats.backends.keras.engines.choice import keras_network
from tb_layerstats.backends.keras.fit.driver import undo_interception
from tb_layerstats.backends.keras.network import KerasNetwork
from tb_layerstats.backends.patch import Attribute
from tb_layerstats.core.limit import StepLimit

SECONDS_BETWEEN_REPORTS = 60.0
"""The report of a `fit()` that ends sooner after its run's last report is put off."""
_KEPT = "_layerstats_callback"


@dataclass(eq=False)
class _Model:
    """What is remembered of a model. None of it keeps the model alive."""

    run: Run
    limit: StepLimit | None
    own_directory: str | None = None
    """That of the program's own callback, as it was given."""
    is_refused: bool = False
    reported_at: float | None = None


class KerasRuns:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._models: weakref.WeakKeyDictionary[keras.Model, _Model] = weakref.WeakKeyDictionary()
        self._postponed: dict[_Model, Report] = {}
        self._open: list[contextlib.ExitStack] = []

    @contextlib.contextmanager
    def watching(
        self, model: keras.Model, callbacks: keras.callbacks.CallbackList
    ) -> Iterator[None]:
        """Enter it as training begins, and leave it when `fit()` returns or raises."""
        others, known = _flattened(callbacks), self._models.get(model)
        is_free = not (known and (known.is_refused or known.run.is_adopted))
        theirs = next((each for each in others if isinstance(each, LayerStats)), None)
        with contextlib.ExitStack() as stack:
            self._open.append(stack)
            stack.callback(self._open.remove, stack)
            if theirs is not None:
                stack.enter_context(self._left_to(theirs, model))
            elif is_free and not recorders.is_recorded(model):
                stack.enter_context(self._added_to(callbacks, model, others))
            yield

    def adopt_recorder(self, network: KerasNetwork, directory: str) -> StepLimit | None:
        with self._session.guard("noting the program's Recorder"):
            run = self._session.adopt(directory, network.is_chief())
            run.begin()
            self._open.append(stack := contextlib.ExitStack())
            stack.callback(run.end)
            return self._limit_of(run)
        return None

    def report(self) -> None:
        """Gives the reports that were put off."""
        for known in list(self._postponed):
            self._report(known)

    def close(self) -> None:
        for stack in self._open[::-1]:
            stack.close()
        self.report()

    @contextlib.contextmanager
    def _left_to(self, callback: LayerStats, model: keras.Model) -> Iterator[None]:
        self.report()
        known = self._models.get(model)
        if not (known and known.own_directory == callback.log_dir):
            run = self._session.adopt(callback.log_dir, keras_network(model).is_chief())
            limit = self._limit_of(run)
            if known and known.limit and limit:
                limit.left = known.limit.left
            known = self._models[model] = _Model(run, limit, callback.log_dir)
        known.run.begin()
        try:
            with Attribute(callback, "_limit", known.limit):
                yield
        finally:
            known.run.end()

    @contextlib.contextmanager
    def _added_to(
        self, callbacks: keras.callbacks.CallbackList, model: keras.Model, others: list
    ) -> Iterator[None]:
        if (known := self._models.get(model)) is None:
            self.report()
            run = self._session.new_run(keras_network(model).is_chief())
            known = self._models[model] = _Model(run, self._limit_of(run))
        given = callbacks.callbacks

        def refuse(error: Exception) -> None:
            known.is_refused, callbacks.callbacks = True, given
            self._session.faults.report("watching fit()", error, "The model is not watched")

        callback = getattr(model.train_function, _KEPT, None)
        try:
            if callback is None or callback.log_dir != known.run.directory:
                callback = AddedLayerStats(known.run.directory, self._session.keywords)
            callback.join(model, callbacks.params, others, refuse)
        except Exception:
            known.is_refused = True
            raise
        callback._limit = known.limit
        known.run.begin()
        # It goes last, so that the others have restored a checkpoint or changed the rate by then.
        callbacks.callbacks = added = [*given, callback]
        try:
            yield
        finally:
            given[:], callbacks.callbacks = (each for each in added if each is not callback), given
            with self._session.guard("finishing a run"):
                self._finish(model, known, callback)

    def _finish(self, model: keras.Model, known: _Model, callback: AddedLayerStats) -> None:
        callback.leave()
        undo_interception(model)
        # The next fit saves the probe's trace. Held by us, the callback would keep the model alive.
        getattr(model.train_function, "__dict__", {})[_KEPT] = callback
        if callback.report:
            self._postponed[known], callback.report = callback.report, None
            then = known.reported_at
            if then is None or time.monotonic() - then >= SECONDS_BETWEEN_REPORTS:
                self._report(known)
        known.run.end()

    def _report(self, known: _Model) -> None:
        with self._session.guard("reporting on a run"):
            self._postponed.pop(known)()
        known.reported_at = time.monotonic()

    def _limit_of(self, run: Run) -> StepLimit | None:
        steps = self._session.steps
        return None if steps is None else StepLimit(steps, run.reach_last_step)


def _flattened(callback: keras.callbacks.Callback) -> list[keras.callbacks.Callback]:
    if not isinstance(callback, keras.callbacks.CallbackList):
        return [callback]
    return [leaf for each in callback.callbacks for leaf in _flattened(each)]
