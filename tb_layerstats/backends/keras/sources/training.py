"""The lines of what trains the layers: the data, the losses and the optimizers."""

import inspect
from collections.abc import Collection, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import keras

from tb_layerstats.backends.keras import private
from tb_layerstats.backends.keras.model.walk import loss_name
from tb_layerstats.backends.keras.sources import stack, syntax
from tb_layerstats.backends.keras.sources.layers import UNSAFE, Entry, only
from tb_layerstats.backends.keras.sources.notes import NOTES
from tb_layerstats.lines import Line
from tb_layerstats.task.sources import Site


class FitLines:
    """Make it during the `fit()`, whose frame it reads. It keeps none of the data."""

    def __init__(self, model: keras.Model) -> None:
        frame = private.fit_frame(model)
        given = frame.f_locals if frame else {}
        self._line = line = stack.caller(frame, model, "fit")
        self._validates = given.get("validation_data") is not None
        callbacks = getattr(given.get("callbacks"), "callbacks", ())
        kind = keras.callbacks.LearningRateScheduler
        self.scheduler: Any = next((c.schedule for c in callbacks if isinstance(c, kind)), None)
        """The function of a callback that sets the rate."""
        self.compiled = NOTES.of(model).get(Site.UPDATE)
        self.rate_assigned: Line | None = None
        if line and (scope := syntax.scope_around(line)):
            if Site.UPDATE not in NOTES.of(model):
                self.compiled = scope.compile_before(line)
            self.rate_assigned = scope.rate_assigned(self.compiled, line)

    def of_data(self) -> Iterator[Entry]:
        yield Site.DATA, self._line, ""
        yield Site.TARGETS, self._line, ""
        if self._validates:
            yield Site.VALIDATION, self._line, ""


def note_update(frame: FrameType, optimizer: object) -> Line | None:
    """From the frame of `Recorder.observe`, which comes just before the optimizer's `apply`.

    Returns the line of the loss that the same function takes, if any.
    """
    line = stack.caller(frame, optimizer, "apply")
    if not (line and (scope := syntax.scope_around(line))):
        return None
    if optimizer is not None:
        NOTES.add(optimizer, Site.UPDATE, scope.next_call(("apply", "apply_gradients"), line))
    return scope.loss()


def of_losses(model: keras.Model, compiled: Line | None) -> Iterator[Entry]:
    """Each has its name as the subject. The loss as a whole has none."""
    step, whole = syntax.scope_of(model.train_step), []
    if own := syntax.scope_of(model.compute_loss):
        yield Site.LOSS, own.result(), "compute_loss"
        yield Site.NAN, own.only_call(UNSAFE), "compute_loss"
        whole.append(own.result())
    for loss in filter(None, keras.tree.flatten(getattr(model, "loss", None))):
        code = _code_of(loss)
        made = NOTES.of(loss).get(Site.MADE)
        line = code.result() if code else made or compiled
        yield Site.LOSS, line, loss_name(loss)
        yield Site.LOSS_MADE, made or line, loss_name(loss)
        yield Site.NAN, code and code.only_call(UNSAFE), loss_name(loss)
        whole += [] if own else [line]
    if step:
        whole = [step.loss()]
    yield Site.LOSS, only(whole) or (None if step else compiled), ""


def places_in_losses(model: keras.Model, names: Collection[str]) -> list[Line | None]:
    """Where the user's own losses and step apply such functions."""
    parts = *keras.tree.flatten(getattr(model, "loss", None)), model.compute_loss, model.train_step
    return [line for code in map(_code_of, parts) if code for line in code.place_of(names)]


def _code_of(loss: object) -> syntax.Scope | None:
    if isinstance(loss, keras.Loss):
        return syntax.scope_of(loss.call) or syntax.scope_of(getattr(loss, "fn", None))
    return syntax.scope_of(loss) if callable(loss) else None


def of_optimizers(
    layers: Mapping[keras.Optimizer, Sequence[str]], model: object, fit: FitLines | None
) -> Iterator[Entry]:
    """`layers` names those that each optimizer updates. With one, its lines are the model's."""
    for optimizer, names in layers.items():
        is_compiled = fit is not None and optimizer is getattr(model, "optimizer", None)
        inner = private.unscaled(optimizer)
        noted, schedule = NOTES.of(inner), private.schedule_of(inner)
        code = syntax.scope_of(schedule)
        rate = planned = code.result() if code else NOTES.of(schedule).get(Site.MADE)
        if fit and is_compiled and (code := syntax.scope_of(fit.scheduler)):
            planned = code.result()
            # One that reads the present rate may only scale what the optimizer was made with.
            present = list(inspect.signature(fit.scheduler).parameters)[1:2]
            rate = None if any(map(code.reads, present)) else planned
        update = fit.compiled if fit and is_compiled else NOTES.of(optimizer).get(Site.UPDATE)
        assigned = fit.rate_assigned if fit and is_compiled else None
        sites = {
            Site.OPTIMIZER: noted.get(Site.MADE),
            Site.UPDATE: update,
            Site.RATE: rate or noted.get(Site.RATE) or assigned,
            Site.SCHEDULE: planned,
        }
        for name in names if len(layers) > 1 else [""]:
            yield from ((site, line, name) for site, line in sites.items())
