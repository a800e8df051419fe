"""A gradient is larger than its own kernel, and: a fresh model's last hidden outputs are huge; or
‖g‖·‖W‖ stays far larger in the first layer than in the last; or ‖g‖ has grown far and stays so,
while the loss stands.

It is silent on large regression targets, and on a passing spike.
"""

import numpy as np

from tb_layerstats.diagnosis import blame
from tb_layerstats.diagnosis.answer import CLEAR, UNSTABLE, Answer, Found
from tb_layerstats.diagnosis.evidence import missing
from tb_layerstats.diagnosis.evidence.advice import clip, either, keep_the_scale, scale_the_inputs
from tb_layerstats.diagnosis.evidence.numbers import first, largest, last, number
from tb_layerstats.diagnosis.evidence.run import LOSS_STANDS, RunView
from tb_layerstats.diagnosis.rule import Rule

LARGE_SIGNAL = 30  # A sound initializer keeps the size of outputs at about 1.
GROWTH = 1e3  # Sound gradients differ by less than this factor, between layers and over time.


@Rule(
    "Exploding gradient",
    stage="layers",
    scope="model",
    severity="warning",
    picture="layer",
    needs=("grad_norm",),
    shows="large_updates",
    causes=UNSTABLE,
    blames=blame.INITIALIZER,
    example="""
    model = mlp(depth=6)
    for layer in model[::2]:
    -     nn.init.normal_(layer.weight, std=1)
    +     nn.init.kaiming_normal_(layer.weight)
    """,
)
def exploding_gradient(run: RunView) -> Answer:
    found = None
    if rows := [row for row in run.kernels if first(run.values("weight_norm", row)) > 0]:
        excess = run.values("grad_norm", rows) / run.values("weight_norm", rows)
        found = (
            _with_the_signal(run, first(largest(excess)))
            or _with_depth(run, rows, excess)
            or _over_time(run, rows, excess)
        )
    return found or missing.gradients(run) or CLEAR


def _with_the_signal(run: RunView, first_excess: float) -> Found | None:
    rows, size = run.signal()
    if not (rows and size[-1] > LARGE_SIGNAL and first_excess > 1):
        return None
    # The blame goes to the first layer that has a real share in the growth.
    gains = np.log(size / np.fmax.accumulate(np.r_[1, size[:-1]]))
    index = int(np.argmax(gains >= np.nanmax(gains) / 3))
    grows = size[-1] > 10 * size[index]
    evidence = (
        f"It starts with outputs of size {number(size[index])}"
        + (f", and later layers grow them to {number(size[-1])}" if grows else "")
        + f"; about 1 is usual. The first gradients are up to {number(first_excess)} times the "
        "size of the weights."
    )
    if run.layer(rows[index]).family == "simple_rnn":
        recurrent = run.words(
            keras="a recurrent_initializer", torch="nn.init.orthogonal_ on the recurrent weights"
        )
        advice = either(scale_the_inputs(run), f"use tanh or {recurrent} with a gain of 1")
    elif index or grows:
        advice = either(keep_the_scale(run))
    else:
        advice = either(scale_the_inputs(run), "use a smaller initializer")
    return Found(evidence, advice, run.steps[0], rows[index], "activation_std")


def _with_depth(run: RunView, rows: list[int], excess: np.ndarray) -> Found | None:
    # Embedding tables are passed over, because their unused rows inflate their norm.
    index = next((i for i, r in enumerate(rows) if run.tensors[r].purpose != "embedding"), None)
    if index is None:
        return None
    pulls = run.pull(rows)
    growth = pulls[index] / largest(pulls[-max(2, len(rows) // 10) :])
    if (start := run.since((growth > GROWTH) & (excess[index] > 1), growth)) is None:
        return None
    evidence = (
        f"Its gradient, in proportion to its weights, is {number(last(growth))} times that of the "
        "last layers."
    )
    advice = either(
        "add residual connections" * (not run.attention),
        "use fewer layers",
        "check the initializers' scale",
    )
    return Found(evidence, advice, run.steps[start], rows[index], "grad_norm")


def _over_time(run: RunView, rows: list[int], excess: np.ndarray) -> Found | None:
    norms = run.values("grad_norm", rows)
    peak = largest(norms)
    start = run.since((peak > GROWTH * first(peak)) & (largest(excess) > 1), peak)
    if start is None or run.loss_left < LOSS_STANDS:
        return None
    index = int(np.nanargmax(norms[:, start]))
    evidence = (
        f"Its gradient's norm has grown from {number(first(norms[index]))} to "
        f"{number(last(norms[index]))}."
    )
    advice = either(f"lower {run.the_rate()}", clip(run))
    return Found(
        evidence,
        advice,
        run.steps[start],
        rows[index],
        "grad_norm",
        severity="error",
        blames=blame.OPTIMIZER,
    )
