"""At the end of a run that is long enough, the probe's loss with batch normalization's moving
statistics is far over that with each batch's own.

It is silent on the lag of the first steps.
"""

import math

from tb_layerstats.diagnosis import blame
from tb_layerstats.diagnosis.answer import CLEAR, Answer, Found, NotChecked
from tb_layerstats.diagnosis.evidence import missing
from tb_layerstats.diagnosis.evidence.numbers import number
from tb_layerstats.diagnosis.evidence.run import RunView
from tb_layerstats.diagnosis.rule import Rule

WORSE = 2  # Settled statistics do not multiply the loss by so much.
MATTERS = 0.25  # Between two small losses, a gap under this share of the baseline does no harm.


@Rule(
    "Worse at inference",
    stage="layers",
    scope="task",
    severity="warning",
    picture="modes",
    shows="inference_gap",
    causes=("stuck_units", "collapse"),
    blames=blame.LAYER,
    example="""
    x = x + 15
    - model.insert(1, nn.BatchNorm1d(32, momentum=0.0001))
    + model.insert(1, nn.BatchNorm1d(32, momentum=0.1))
    """,
)
def train_eval_gap(run: RunView) -> Answer:
    outputs = run.progress.latest_outputs
    if not any(output.inference_loss >= 0 for output in outputs):
        if not run.has_batch_norm:
            return missing.activations(run) or CLEAR
        gap = missing.loss(run) or missing.finite_values(run) or missing.time_to_learn(run)
        return gap or _unscored(run)
    if gap := missing.time_to_learn(run):
        return gap
    for output in outputs:
        training, inference = output.training_mode_loss, output.inference_loss
        usual = output.loss if math.isnan(training) else training
        if inference > WORSE * usual and inference - usual > MATTERS * output.constant_loss:
            if math.isnan(training):
                reason = "Inference does far worse, and the probe could not run in training mode."
                return NotChecked(reason, "Compare the two modes by hand.")
            evidence = (
                f"On the same examples, the loss is {number(training)} in training mode and "
                f"{number(inference)} in inference mode, where batch normalization uses its "
                "moving statistics."
            )
            faster = run.words(
                keras="a lower momentum, such as 0.9", torch="a higher momentum, such as 0.1"
            )
            advice = f"Give batch normalization {faster}, train for longer, or use larger batches."
            row = next((i for i in run.activations if run.layer(i).family == "batch_norm"), None)
            # The statistics have lagged from the start, in every measurement of the probe.
            return Found(evidence, advice, run.steps[-1], row, began=0)
    return CLEAR


def _unscored(run: RunView) -> NotChecked:
    if run.progress.task.loop.eval_steps:
        return NotChecked("Training itself ran in inference mode.", "Mend that first.")
    if any(output.is_weighted for output in run.progress.latest_outputs):
        return NotChecked("The loss is masked or weighted.", "Compare the two modes by hand.")
    cure = "Pass data=(x, y), unless batch normalization is frozen and so has only one mode."
    return NotChecked("The probe could not be scored in both modes.", cure)
