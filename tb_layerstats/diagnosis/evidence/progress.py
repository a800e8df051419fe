"""How far training has got, against the baseline: the loss of always giving the same answer."""

import functools
import math

import numpy as np

from tb_layerstats.diagnosis.evidence.numbers import known
from tb_layerstats.storage.history import History
from tb_layerstats.task.summary import FEW_CLASSES, OutputSummary, Task

ENOUGH_STEPS = 200  # A sound model beats the baseline by then.
LITTLE_DATA = {10: 80, 3: 120}  # With so many epochs, so many steps suffice.
ENOUGH_WHILE_LIVE = 2000  # A warm-up or a plateau may yet end, so a live run is given longer.
UNLEARNT = 0.97  # A loss above this share of the baseline is no better than it.
MOST_BIAS = 0.85  # The shares of many classes in few rows give no less of their true entropy.
SAME_LOSS = 0.05  # Dropout and small penalties take a loss so far from the bare cross-entropy.
BLOWN_UP = 3  # Noise does not take the loss to so many times its first value.


class Progress:
    def __init__(
        self, history: History, logged_losses: np.ndarray, from_scratch: bool, is_live: bool
    ) -> None:
        self._from_scratch = from_scratch
        self.tasks = [(moment.step, task) for moment, task in history.tasks()]
        self.task = self.tasks[-1][1] if self.tasks else Task()
        self.latest_outputs = next((task.fits for _, task in reversed(self.tasks) if task.fits), ())
        trace = history.trace
        self.losses = trace.rows["loss"][trace.has("loss")].astype(np.float64)
        if not len(self.losses):
            self.losses = known(logged_losses)
        self._loss_steps = trace.steps[trace.has("loss")]
        self.first_loss = float(self.losses[0]) if len(self.losses) else math.nan
        self.steps = int(history.steps[-1] - history.steps[0])
        epochs = history.epochs[-1] - history.epochs[0]
        enough = next((n for least, n in LITTLE_DATA.items() if epochs >= least), ENOUGH_STEPS)
        self.steps_to_learn = ENOUGH_WHILE_LIVE if is_live else enough
        self.is_long_enough = self.steps >= self.steps_to_learn

    @functools.cached_property
    def outputs(self) -> list[tuple[int, OutputSummary]]:
        """Every summary of an output under the present loss, with its step, earliest first."""
        present = {(output.layer, output.loss_name) for output in self.latest_outputs}
        found = ((step, output) for step, task in self.tasks for output in task.fits)
        return [(step, each) for step, each in found if (each.layer, each.loss_name) in present]

    @property
    def loss_began(self) -> int:
        """The earliest step at which the present loss may have been in use."""
        seen = self.outputs[0][0]
        return max((step + 1 for step, task in self.tasks if task.fits and step < seen), default=0)

    @functools.cached_property
    def final_loss(self) -> float:
        """The mean over the last tenth of the run, or over its last 256 steps."""
        recent = self.losses[-min(max(len(self.losses) // 10, 1), 256) :]
        return float(recent.mean()) if len(recent) else math.nan

    @functools.cached_property
    def comparable_loss(self) -> float:
        """The final loss in the baseline's units. Training's may be a sum, or hold penalties."""
        own = next((output.loss for output in self.latest_outputs), math.nan)
        if self._goes_by_labels:
            return self.final_loss / self._unit
        return own if self.final_loss > 1.5 * own else self.final_loss

    @functools.cached_property
    def baseline(self) -> float:
        """The baseline of the only output; NaN if there are several."""
        if self._goes_by_labels:
            return self.task.targets.baseline.loss
        return self._tried_baseline

    @property
    def training_baseline(self) -> float:
        """The baseline in the units of training's loss; NaN if those may differ."""
        if self._goes_by_labels:
            return self.baseline * self._unit
        is_own = self.task.training.is_weighted or self.comparable_loss < self.final_loss
        return math.nan if is_own else self.baseline

    @functools.cached_property
    def _goes_by_labels(self) -> bool:
        """Whether the baseline is the entropy of the first labels, for want of a better one."""
        own, tried = self.task.targets.baseline, self._tried_baseline
        is_biased = MOST_BIAS * own.loss < tried < own.loss - own.error
        is_wide = any(
            max(o.output_shape[-1:], default=1) > FEW_CLASSES for o in self.latest_outputs
        )
        return self._unit > 0 and (math.isnan(tried) or (is_biased and is_wide))

    @functools.cached_property
    def _unit(self) -> float:
        """Training's loss as a multiple of the mean cross-entropy. It is NaN unless the first
        steps show it to be that, and nothing else."""
        own, steps = self.task.targets.baseline, self._loss_steps
        is_first = (steps >= own.steps[0]) & (steps <= own.steps[1]) if own.steps else steps < 0
        # Another loss may have taken its place since.
        if not is_first.any() or (self.outputs and self.loss_began > own.steps[1] + 1):
            return math.nan
        first = self.losses[is_first].mean()
        slack = SAME_LOSS * own.first_loss + 3 * own.first_error
        units = (1, *own.units) if own.first_error < SAME_LOSS * own.first_loss else (1,)
        unit = min(units, key=lambda each: abs(first / each - own.first_loss) * (1 + (each != 1)))
        return unit if abs(first / unit - own.first_loss) <= slack else math.nan

    @functools.cached_property
    def _tried_baseline(self) -> float:
        """It comes from calling the loss on a constant answer."""
        values = known(np.array([output.constant_loss for _, output in self.outputs]))
        is_clear = len(self.latest_outputs) == 1 and self.task.loop.losses_a_pass < 2
        return float(np.median(values[-3:])) if len(values) and is_clear else math.nan

    @functools.cached_property
    def share(self) -> float:
        """The loss as a share of the baseline: the lower of the probe's and training's."""
        if not self.baseline > 1e-9 * abs(self.first_loss if math.isfinite(self.first_loss) else 0):
            return math.nan
        if self._goes_by_labels:
            return math.nan if self.is_near_baseline else self.comparable_loss / self.baseline
        paired = [o.loss / o.constant_loss for _, o in self.outputs[-1:] if o.constant_loss]
        if self.task.training.is_weighted:
            # The baseline is unweighted, so a fresh model's first loss stands in for it.
            if not (self._from_scratch and len(self.losses)):
                return next((share for share in paired if share < UNLEARNT), math.nan)
            return float(np.fmin.reduce([*paired, self.final_loss / self.losses[:8].mean() / 0.95]))
        # Training's loss is of other examples, so it has to be clearly lower. Targets that are
        # numbers may be mostly noise, and then a little is all that there is to learn.
        margin = 0.99 if self.latest_outputs[0].expects == "values" else 0.95
        return float(np.fmin.reduce([*paired, self.final_loss / self.baseline / margin]))

    @functools.cached_property
    def data_moves(self) -> bool:
        """The model acts, or twice its targets' mean has been a deviation away from the first
        batches', as when it makes them itself. Then a higher loss need not be a worse one."""
        first, outputs = self.task.training.targets, [output for _, output in self.outputs]
        later = [o.targets for o in outputs[1:] if o.expects == "values"]
        shifts = [abs(each.mean - first.mean) > max(first.std, each.std) > 0 for each in later]
        return self.task.loop.has_rollouts or (len(self.latest_outputs) == 1 and sum(shifts) > 1)

    @property
    def is_near_baseline(self) -> bool:
        """Whether the error of the labels' entropy leaves it open if the loss beats it."""
        gap = abs(self.comparable_loss - UNLEARNT * self.baseline)
        return self._goes_by_labels and gap <= UNLEARNT * self.task.targets.baseline.error

    @property
    def has_learnt_nothing(self) -> bool:
        return self.is_long_enough and self.share > UNLEARNT

    @functools.cached_property
    def _quarters(self) -> np.ndarray:
        parts = np.array_split(self.losses, 4)
        return np.array([part.mean() if len(part) else math.nan for part in parts])

    @property
    def falls_steadily(self) -> bool:
        """Each quarter of the run was better than the one before."""
        return bool((np.diff(self._quarters) < 0).all())

    @property
    def keeps_its_pace(self) -> bool:
        """It falls steadily, and at the end at least half as fast as at first."""
        falls = -np.diff(self._quarters)
        return self.falls_steadily and bool(falls[-1] >= falls[0] / 2)

    @property
    def is_still_falling(self) -> bool:
        """It falls steadily, and the last quarter was better by 2%."""
        return self.falls_steadily and bool(self._quarters[3] < 0.98 * self._quarters[2])

    @functools.cached_property
    def has_blown_up(self) -> bool:
        """The loss grew early on and stayed high, as opposed to a NaN that came from nowhere."""
        early, limit = known(self.losses[:ENOUGH_STEPS]), BLOWN_UP * abs(self.first_loss)
        return bool(not self.final_loss < limit and len(early) and early.max() > limit)


def same_answer(*outputs: OutputSummary) -> str:
    """What the first one's baseline is the loss of, in words that need no definition."""
    if outputs and outputs[0].expects == "values":
        return "always predicting the targets' mean or median"
    return "always predicting the classes' shares"
