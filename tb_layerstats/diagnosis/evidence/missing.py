"""What a run lacks. Each function says why a rule cannot tell, or gives None if nothing is amiss.

A check ends in `return found or missing.gradients(run) or CLEAR`.
"""

import numpy as np

from tb_layerstats.diagnosis.answer import NotChecked
from tb_layerstats.diagnosis.evidence.numbers import known
from tb_layerstats.diagnosis.evidence.progress import ENOUGH_STEPS
from tb_layerstats.diagnosis.evidence.run import LASTING, SETTLING_STEPS, RunView
from tb_layerstats.stats.leaps import STRETCH
from tb_layerstats.storage.record import LEFT_OUT, STOPPED
from tb_layerstats.storage.trace import gap_notice
from tb_layerstats.words import listed

_TRAIN_LONGER = "Train for longer."
PASS_EXAMPLES = "Pass examples as data=. Under tb-layerstats run, call ls.auto(data=...) first."
NO_TRACE = NotChecked("The run has no trace.", "Train with trace=True, the default.")
EXACT_TARGETS = NotChecked(
    "The model computes its loss out of sight, as in a compiled graph, and may shift its targets.",
    "Check a few steps without compiling, or return the scores and take the loss outside.",
)
_MORE_STEPS = "Raise --steps, or leave it out."
_UNTRAINED = NotChecked("The model has not been trained.", "Train it.")
_NONFINITE = NotChecked("NaN or Inf has left too little to judge.", "Mend that first.")


def measurements(run: RunView, statistic: str, what: str, cure: str) -> NotChecked | None:
    """Asks for enough measurements to show a trend. `what` is a plural, such as "gradients"."""
    count = (~np.isnan(run.values(statistic))).any(axis=0).sum()
    if count >= (1 if run.untrained else LASTING):
        return None
    is_spoilt = (run.values(f"{statistic.partition('_')[0]}_nonfinite") > 0).any()
    if is_spoilt and (gap := finite_values(run)):
        return gap
    if not count:
        return NotChecked(f"No {what} were recorded.", cure)
    reason = f"Under {LASTING} measurements have {what}."
    cure = _MORE_STEPS if run.is_stopped else "Train for longer, or measure more often."
    return NotChecked(reason, cure)


def finite_values(run: RunView) -> NotChecked | None:
    """Asks for finite weights and losses, since NaN leaves most statistics absent."""
    is_spoilt = (run.history.spoilt("weight")[run.weights] > 0).any()
    return _NONFINITE if is_spoilt or run.history.logged_nonfinite("logs/loss").any() else None


def weights(run: RunView) -> NotChecked | None:
    return measurements(run, "weight_norm", "weights", "Check include= and exclude=.")


def gradients(run: RunView) -> NotChecked | None:
    cure = run.words(
        keras="See the run's notes. In a loop of your own, call recorder.observe().",
        torch="See the run's notes, and check include= and exclude=.",
    )
    return measurements(
        run, "grad_norm", "gradients", "Train the model." if run.untrained else cure
    )


def updates(run: RunView, count: int) -> NotChecked | None:
    """Asks for the sizes of updates, in a run of at least `count` steps."""
    gap = steps(run, count) or gradients(run)
    gap = gap or measurements(run, "update_ratio", "sizes of updates", "See the run's notes.")
    # Past the memory budget, the small variables may have what the large ones lack.
    large = [row for row in run.kernels if (run.values("grad_sketched", row) == 1).any()]
    lacking = [row for row in large if len(known(run.values("update_ratio", row))) < LASTING]
    if gap or not lacking:
        return gap
    names = listed(map(run.label, lacking), 3)
    reason = f"Under {LASTING} measurements have sizes of updates for {names}."
    return finite_values(run) or NotChecked(reason, "See the run's notes, or train for longer.")


def activations(run: RunView) -> NotChecked | None:
    has_notes = any(note != STOPPED for note in run.history.notes)
    cure = "See the run's notes." if has_notes else PASS_EXAMPLES
    notes = (note for moment in run.history.moments[-LASTING:] for note in moment.notes)
    left_out = next((note for note in notes if note.startswith(LEFT_OUT)), None)
    gap = NotChecked(left_out, "Check it with a smaller batch.") if left_out else None
    return measurements(run, "activation_std", "activations", cure) or gap


def steps(run: RunView, count: int) -> NotChecked | None:
    return _too_short(run, count) if run.length < count else None


def train_longer(run: RunView) -> str:
    return _MORE_STEPS if run.is_stopped else _TRAIN_LONGER


def time_to_learn(run: RunView) -> NotChecked | None:
    needed = max(run.progress.steps_to_learn, ENOUGH_STEPS)
    return None if run.progress.is_long_enough else _too_short(run, needed)


def time_to_develop(run: RunView) -> NotChecked | None:
    """For a trouble that training itself brings about, in a run that `--steps` has stopped."""
    return steps(run, SETTLING_STEPS) if run.is_stopped else None


def first_validation(run: RunView) -> NotChecked | None:
    """For a trouble that begins with validation, which a stopped run may not have reached."""
    is_seen = any(task.validation.examples for _, task in run.progress.tasks)
    if not run.is_stopped or is_seen or len(run.history.logged("logs/val_loss")[0]):
        return None
    return NotChecked("Training was stopped before any validation was seen.", _MORE_STEPS)


def trace(run: RunView) -> NotChecked | None:
    """Asks for a trace without a gap, and long enough to show what is ordinary in it."""
    found = run.history.trace
    if not (found.has("loss") | found.has("grad_global_norm")).any():
        return _UNTRAINED if run.untrained else NO_TRACE
    return every_step(run) or (_too_short(run, 4 * STRETCH) if len(found) < 4 * STRETCH else None)


def every_step(run: RunView) -> NotChecked | None:
    """Asks that the trace, if there is one, has no gap."""
    if gaps := run.history.trace_gaps():
        return NotChecked(gap_notice(gaps), "Look at your own logs of the loss there.")
    return None


def task(run: RunView) -> NotChecked | None:
    """Asks for summaries of the data and the loss, which the earliest logs lack."""
    if run.progress.tasks:
        return None
    cure = "Record the run again, and heed any warning that it gives."
    return NotChecked("The log holds no summary of the data or the loss.", cure)


def data(run: RunView) -> NotChecked | None:
    """Asks for an audit of the batches, which takes a loop that shows them."""
    if gap := task(run) or (_UNTRAINED if run.untrained else None):
        return gap
    if run.progress.task.data.batches.count:
        return None
    reason = "The log holds no comparison of training's batches."
    cure = run.words(
        keras="Train with fit() on dense arrays, or check the data by hand.",
        torch="Call the watched module itself, on dense tensors, or check the data by hand.",
    )
    return NotChecked(reason, cure)


def validation(run: RunView) -> NotChecked:
    """For a rule that has found no validation to judge."""
    cure = run.words(
        keras="Pass validation_data= to fit().",
        torch="Compute training's loss on other examples, under no_grad().",
        transformers="Give the Trainer an eval_dataset=, and set eval_strategy=.",
        lightning="Compute training's loss in a validation_step().",
    )
    unseen = NotChecked("No validation loss was seen together with its examples.", cure)
    return first_validation(run) or unseen


def loss(run: RunView) -> NotChecked | None:
    """Asks for a loss of a known kind, seen with its outputs and targets."""
    if gap := task(run):
        return gap
    if not (outputs := run.progress.latest_outputs):
        cure = run.words(
            keras="Give compile() a loss, and fit() its targets.",
            torch="If it is a module of your own, call ls.watch() with it as loss=.",
            transformers="If it is a module of your own, pass it to LayerStats as loss=.",
            lightning="If it is a module of your own, pass it to LayerStats as loss=.",
        )
        return NotChecked("The loss was not seen with its targets.", cure)
    if unknown := [output.loss_name for output in outputs if not output.expects]:
        return NotChecked(f"It is not known what {unknown[0]} takes.", "Check it by hand.")
    return None


def targets(run: RunView) -> NotChecked | None:
    """Asks for batches whose targets were compared with their inputs."""
    seen = run.progress.task.targets
    if seen.compared:
        return None
    if seen.batches:
        return NotChecked("The inputs were too large to keep.", "Check the targets by hand.")
    unseen = NotChecked("No batch was seen with its targets.", "Check the targets by hand.")
    return loss(run) or (_UNTRAINED if run.untrained else unseen)


def steady_data(run: RunView) -> NotChecked | None:
    """Asks for data that does not depend on the model, so that a higher loss is a worse one."""
    if not run.progress.task.loop.has_rollouts:
        return None
    reason = "The model trains on its own rollouts, so its loss may rise as it gets better."
    return NotChecked(reason, "Judge it by its rewards.")


def baseline(run: RunView) -> NotChecked | None:
    if run.progress.share >= 0:
        return None
    reason = "The loss of always giving the same answer is not known, so there is no baseline."
    if run.progress.is_near_baseline:
        reason = "The loss is too near that of always giving the same answer to tell them apart."
    return finite_values(run) or NotChecked(reason, "Compare the loss with one by hand.")


def loop(run: RunView, count: int) -> NotChecked | None:
    """Asks for `count` steps of a hand-written loop."""
    if not run.progress.task.loop.is_seen and not run.untrained:
        return NotChecked("No update was seen.", "Train the model while it is watched.")
    return steps(run, count)


def _too_short(run: RunView, count: int) -> NotChecked:
    if run.untrained:
        return _UNTRAINED
    if run.is_stopped:
        reason = f"Training was stopped before it had {count:,} steps."
        return NotChecked(reason, _MORE_STEPS)
    return NotChecked(f"The run has under {count} steps.", _TRAIN_LONGER)
