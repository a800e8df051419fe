"""‖g‖·‖W‖ of the first two kernels stays a tiny share of the model's largest. That product bounds
how much the loss changes for a relative change of the weights.

It is silent on a converged model, small residual scales, a layer that Adam still moves while the
loss falls, and the first steps beside frozen layers.
"""

import numpy as np

from tb_layerstats.diagnosis import blame
from tb_layerstats.diagnosis.answer import CLEAR, STALLED, STUCK, Answer, Found
from tb_layerstats.diagnosis.evidence import missing, recipe
from tb_layerstats.diagnosis.evidence.advice import either, keep_the_scale
from tb_layerstats.diagnosis.evidence.numbers import known, largest, last, number
from tb_layerstats.diagnosis.evidence.run import LASTING, LOSS_STANDS, SETTLING_STEPS, RunView
from tb_layerstats.diagnosis.rule import Cited, Rule

VANISHED = 1e-4  # Under this share of the largest, the first kernel hardly learns.
FAINT = 3e-3  # The second must be under this, as one alone may read an input that does not matter.
USEFUL_UPDATE = 1e-5  # A step of this share of its norm shows an optimizer that makes up for it.


def _shares(run: RunView) -> tuple[list[int], np.ndarray]:
    """The kernels that are judged, and each one's ‖g‖·‖W‖ as a share of the model's largest."""
    # Attention's queries and keys start with tiny gradients by design.
    rows = [i for i in run.kernels if run.layer(i).family != "query_or_key"]
    pulls = run.pull(rows)
    measured = ~np.isnan(pulls).all(axis=1)
    rows, pulls = [i for i, has in zip(rows, measured, strict=True) if has], pulls[measured]
    # Where the signal dies on the way forward, all kernels are alike; the last bias shows it.
    reference = largest(np.vstack([pulls, run.values("grad_norm", run.biases[-1:])]))
    return rows, pulls / reference


def _curves(run: RunView) -> Cited:
    series = [(run.tensors[row], share) for row, share in zip(*_shares(run), strict=True)]
    about = "Gradient norm × weight norm, as a share of the largest in the model."
    return Cited("Share of the largest gradient", about, VANISHED, series)


@Rule(
    "Vanishing gradient",
    stage="layers",
    scope="model",
    severity="warning",
    picture="layer",
    needs=("grad_norm",),
    shows="weak_signal",
    causes=("stuck_units", "weak_signal", *STALLED),
    cites=_curves,
    blames=blame.INITIALIZER,
    example="""
    - model = mlp(depth=8, activation=nn.Sigmoid)
    + model = mlp(depth=2, activation=nn.GELU)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    """,
)
def vanishing_gradient(run: RunView) -> Answer:
    # Adapters start with tiny weights or none, which hold back each other's gradients at first.
    has_frozen = any(tensor.is_kernel and not tensor.trainable for tensor in run.tensors)
    if has_frozen and (gap := missing.steps(run, SETTLING_STEPS)):
        return gap
    return _vanished(run) or missing.gradients(run) or missing.time_to_develop(run) or CLEAR


def _vanished(run: RunView) -> Found | None:
    rows, shares = _shares(run)
    if len(rows) < 3 or run.is_still_switched_off:
        return None
    if (start := run.since((shares[0] < VANISHED) & (shares[1] < FAINT), shares[0])) is None:
        return None
    moving = np.median(known(run.values("update_ratio", rows[0]))[-LASTING:].tolist() or [0])
    if moving > USEFUL_UPDATE and run.loss_left < LOSS_STANDS:
        return None
    faint = [row for row, share in zip(rows, shares, strict=True) if last(share) < VANISHED]
    evidence = (
        f"Its gradient, in proportion to its weights, is {number(last(shares[0]))} of the model's "
        f"largest; under {number(VANISHED)} a layer hardly learns.{run.likewise(rows[0], faint)}"
    )
    _, size = run.signal()
    was_always_so = not len(known(shares[0][:start]))
    causes = None
    if was_always_so and len(size) and size[-1] < VANISHED * size[0]:
        start, causes = 0, STUCK
        evidence += (
            f" From the start, outputs shrink with depth from {number(size[0])} to "
            f"{number(size[-1])}."
        )
    residuals = "add residual connections" * (not run.attention)
    blames = None
    if sigmoids := [i for i in run.activations[:-1] if run.layer(i).activation == "sigmoid"]:
        blames = blame.LAYER.of(run.name(sigmoids[0]))
        better = run.words(keras="relu or gelu", torch="nn.ReLU or nn.GELU")
        advice = either(f"use {better} in place of sigmoid", residuals)
    else:
        norms = "add normalization layers" * (not recipe.normalizes(run))
        advice = either(keep_the_scale(run), norms, residuals)
    began = 0 if was_always_so else None
    return Found(
        evidence,
        advice,
        run.steps[start],
        rows[0],
        "grad_norm",
        began,
        causes=causes,
        blames=blames,
    )
