"""In the trace, the loss or the gradient's norm leaps and comes back. Several spikes make one
finding, on the highest.

It is silent on small batches, rare classes, warm restarts, unfreezing, and a GAN's swings.
"""

from tb_layerstats.diagnosis.answer import CLEAR, Answer
from tb_layerstats.diagnosis.evidence import leaps, missing
from tb_layerstats.diagnosis.evidence.numbers import number
from tb_layerstats.diagnosis.evidence.run import RunView
from tb_layerstats.diagnosis.rule import Rule
from tb_layerstats.words import counted


@Rule(
    "Spike",
    stage="optimizer",
    scope="trace",
    severity="warning",
    needs=("loss", "grad_global_norm"),
    shows="leap",
    example="""
    x, epochs = torch.randn(6400, 8), 1
    y = x[:, :3].argmax(1)
    x[4800:4896] *= -100  # Three batches are corrupt.
    + x, y = (each[x.abs().amax(1) < 10] for each in (x, y))
    """,
)
def spike(run: RunView) -> Answer:
    spikes = [each for each in leaps.alarming(run) if not each.has_diverged]
    over = [each for each in spikes if each.back_step]
    # A leap that is not over may yet diverge, and one that ends in NaN must not stand for others.
    if run.is_live or (over and leaps.ends_in_nan(run, spikes[-1])):
        spikes = over
    if not spikes:
        return missing.trace(run) or missing.steady_data(run) or CLEAR
    worst = max(spikes, key=lambda each: (each.statistic == "loss", each.peak - each.before))
    if worst.back_step is None:
        outcome = f"It had not come back when the run ended, at {number(worst.final)}."
    elif any(worst.step < first < worst.back_step for first, _ in run.history.trace.gaps()):
        outcome = f"It was back at step {worst.back_step:,}, after a gap in the trace."
    else:
        outcome = f"It came back after {counted(worst.back_step - worst.step, 'step')}."
    if others := [f"{each.step:,}" for each in spikes if each is not worst]:
        shown = ", ".join(others[:4]) + " and later" * (len(others) > 4)
        outcome += f" It also leapt at step{'s' * (len(others) > 1)} {shown}."
    return leaps.found(run, worst, outcome)
