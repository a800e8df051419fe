"""How far training has got, against the best constant answer."""

import functools
import math

import numpy as np

from tb_layerstats.diagnosis.model import Model, known
from tb_layerstats.task.summary import OutputSummary, Task

ENOUGH_STEPS, ENOUGH_EPOCHS, FEWEST_STEPS = 200, 10, 80
BETTER = 0.97
_ENOUGH_WHILE_LIVE = 2000
"""A warm-up or a plateau may yet end, so a run that goes on is given longer."""


class Progress:
    def __init__(self, model: Model) -> None:
        self._model, history = model, model.history
        self.tasks = [(moment.step, task) for moment, task in history.tasks()]
        self.task = self.tasks[-1][1] if self.tasks else Task()
        trace = history.trace
        self.losses = trace.rows["loss"][trace.has("loss")].astype(np.float64)
        if not len(self.losses):
            self.losses = known(model.overall("logs/loss"))
        self.steps = int(model.steps[-1] - model.steps[0])
        epochs = history.epochs[-1] - history.epochs[0]
        enough = FEWEST_STEPS if epochs >= ENOUGH_EPOCHS else ENOUGH_STEPS
        self.is_long_enough = self.steps >= (_ENOUGH_WHILE_LIVE if model.is_live else enough)

    def fits(self) -> list[tuple[int, OutputSummary]]:
        """Those of the present loss, with their steps, earliest first."""
        return self._fits

    def latest_fits(self) -> list[OutputSummary]:
        return next((list(task.fits) for _, task in reversed(self.tasks) if task.fits), [])

    @functools.cached_property
    def _fits(self) -> list[tuple[int, OutputSummary]]:
        latest = {(fit.layer, fit.loss_name) for fit in self.latest_fits()}
        found = ((step, fit) for step, task in self.tasks for fit in task.fits)
        return [(step, fit) for step, fit in found if (fit.layer, fit.loss_name) in latest]

    @functools.cached_property
    def first_loss(self) -> float:
        return float(self.losses[0]) if len(self.losses) else math.nan

    @functools.cached_property
    def final_loss(self) -> float:
        recent = self.losses[-min(max(len(self.losses) // 10, 1), 256) :]
        return float(recent.mean()) if len(recent) else math.nan

    @functools.cached_property
    def comparable_loss(self) -> float:
        """In the constant's units. Training's own may be a sum, or include penalties."""
        own = next((fit.loss for fit in self.latest_fits()), math.nan)
        return own if self.final_loss > 1.5 * own else self.final_loss

    @functools.cached_property
    def constant_loss(self) -> float:
        """Of the only output; NaN if there are several."""
        values = known(np.array([fit.constant_loss for _, fit in self.fits()]))
        is_clear = len(self.latest_fits()) == 1 and self.task.loop.losses_a_pass < 2
        return float(np.median(values[-3:])) if len(values) and is_clear else math.nan

    @functools.cached_property
    def share(self) -> float:
        """The loss as a share of the best constant answer's: the lowest of two estimates."""
        if not self.constant_loss > 1e-9 * abs(
            self.first_loss if math.isfinite(self.first_loss) else 0
        ):
            return math.nan
        paired = [fit.loss / fit.constant_loss for _, fit in self.fits()[-1:] if fit.constant_loss]
        if self.task.training.is_weighted:
            # The constant is not, so the first loss stands in, unless it had been trained down.
            if not (self._model.from_scratch and len(self.losses)):
                return next((share for share in paired if share < BETTER), math.nan)
            return float(np.fmin.reduce([*paired, self.final_loss / self.losses[:8].mean() / 0.95]))
        # Training's loss is of other examples, so it has to be clearly lower. Targets that are
        # numbers may be mostly noise, and then a little is all that there is to learn.
        margin = 0.99 if self.latest_fits()[0].expects == "values" else 0.95
        return float(np.fmin.reduce([*paired, self.final_loss / self.constant_loss / margin]))

    @functools.cached_property
    def is_still_falling(self) -> bool:
        """Each quarter of the run was better than the one before, and the last by 2%."""
        if len(self.losses) < 4:
            return False
        quarters = np.array([part.mean() for part in np.array_split(self.losses, 4)])
        return bool((np.diff(quarters) < 0).all() and quarters[3] < 0.98 * quarters[2])

    @functools.cached_property
    def has_blown_up(self) -> bool:
        """It grew on the way, as opposed to a NaN that came from nowhere."""
        early = known(self.losses[:ENOUGH_STEPS])
        ends_badly = not self.final_loss < 3 * abs(self.first_loss)
        return bool(ends_badly and len(early) and early.max() > 3 * abs(self.first_loss))


@functools.lru_cache(maxsize=1)
def progress_of(model: Model) -> Progress:
    return Progress(model)
