"""Steps ran under `eval()`, in a model with dropout or batch normalization that learns.

It is silent on single layers that are frozen so, a frozen base, and a pass that makes adversarial
inputs.
"""

from tb_layerstats.diagnosis import blame
from tb_layerstats.diagnosis.answer import CLEAR, Answer, Found
from tb_layerstats.diagnosis.evidence import missing
from tb_layerstats.diagnosis.evidence.run import RunView
from tb_layerstats.diagnosis.rule import Rule
from tb_layerstats.words import counted

FEWEST_STEPS = 8  # A few steps in inference mode may be meant, and do little harm.


@Rule(
    "Training in inference mode",
    stage="loop",
    scope="task",
    severity="warning",
    picture="loop",
    framework="torch",
    blames=blame.EVAL | blame.INPUTS,
    example="""
    model.insert(2, nn.Dropout(0.1))
    held_out = torch.randn(160, 8)
    def validate():
        criterion(model.eval()(held_out), held_out[:, :3].argmax(1))
    +     model.train()
    """,
)
def eval_mode(run: RunView) -> Answer:
    loops = (task.loop for _, task in reversed(run.progress.tasks))
    loop = next((x for x in loops if x.eval_steps >= FEWEST_STEPS and x.eval_layer), None)
    if loop is None:
        layers = run.layers.values()
        has_modes = any(x.family == "batch_norm" or "Dropout" in x.kind for x in layers)
        to_come = missing.first_validation(run) if has_modes else None
        return missing.loop(run, FEWEST_STEPS) or to_come or CLEAR
    evidence = (
        f"From step {loop.eval_since:,}, {counted(loop.eval_steps, 'step')} ran in inference mode. "
        "In it, dropout is off and batch normalization uses its stored statistics."
    )
    # Training without dropout is as stable as with it, unlike training without normalization.
    normalizes = any(layer.family == "batch_norm" for layer in run.layers.values())
    return Found(
        evidence,
        "Call model.train() before training, and again after each evaluation.",
        loop.eval_since,
        run.output_of(loop.eval_layer) or run.row_of(loop.eval_layer),
        began=loop.eval_since,
        is_certain=True,
        causes=("leap", "large_updates", "inference_gap", "no_progress") if normalizes else (),
    )
