"""A hidden kernel's units start with the same weights, and training does not part them.

It is silent on a constant kernel whose units training parts, on an output kernel of zeros, and on
an adapter's zeros that no gradient reaches.
"""

import numpy as np

from tb_layerstats.diagnosis import blame
from tb_layerstats.diagnosis.answer import CLEAR, STUCK, Answer, Found
from tb_layerstats.diagnosis.evidence import missing
from tb_layerstats.diagnosis.evidence.run import RECTIFIERS, RunView
from tb_layerstats.diagnosis.rule import Rule

SAME = 1e-4  # Units with a smaller `unit_spread` differ only by rounding.
STILL_ALIKE = 1e-2  # Training may let rounding grow so far without parting them.


@Rule(
    "Identical units",
    stage="layers",
    scope="model",
    severity="error",
    picture="layer",
    needs=("unit_spread",),
    shows="stuck_units",
    causes=("large_updates", *STUCK),
    blames=blame.INITIALIZER,
    example="""
    for weight in model.parameters():
    -     nn.init.constant_(weight, 0.05)
    +     nn.init.normal_(weight, std=0.05)
    """,
)
def symmetric_init(run: RunView) -> Answer:
    spread = run.values("unit_spread", run.kernels)
    alike = [row for row, own in zip(run.kernels, spread, strict=True) if own[0] < SAME]
    hidden = [row for row in alike if run.name(row) not in map(run.name, run.outputs)]
    if not (hits := [row for row in hidden if _stays_alike(run, row, alike)]):
        return missing.weights(run) or CLEAR
    row = hits[0]
    tensor, is_zero = run.tensors[row], run.values("weight_norm", row)[0] == 0
    evidence = (
        f"All {tensor.units:,} units of its {tensor.name} start with "
        f"{'only zeros' if is_zero else 'the same weights'}"
        f"{'' if run.untrained else ' and are still alike'}, so they act as one."
        f"{run.likewise(row, hits)}"
    )
    return Found(
        evidence,
        "Use a random initializer, such as the default. A constant suits only biases.",
        run.steps[0],
        row,
        "unit_spread",
        # Zeros in a later kernel are often meant, and stay only because no gradient reaches them.
        is_root=not is_zero or row == run.kernels[0],
        severity="warning" if run.untrained and len(alike) == 1 else None,
    )


def _stays_alike(run: RunView, row: int, alike: list[int]) -> bool:
    if _waits_for_a_gradient(run, row, alike):
        return False
    if not run.untrained:
        spread = run.values("unit_spread", row)
        return run.since(spread < STILL_ALIKE, spread) == 0
    if run.tensors[row].purpose not in ("matrix", "recurrent"):
        return False
    if run.values("weight_norm", row)[0] > 0:
        return row != run.kernels[-1]
    # A lone kernel of zeros often starts a branch switched off, and gradients part its units.
    if not np.isnan(gradient := run.values("grad_norm", row)[0]):
        return bool(gradient == 0)
    following = next((i for i in run.kernels if i > row), None)
    return run.layer(row).activation in RECTIFIERS or following in alike


def _waits_for_a_gradient(run: RunView, row: int, alike: list[int]) -> bool:
    """An adapter is a random kernel and then one of zeros, beside a frozen one."""
    if run.values("weight_norm", row)[0] != 0:
        return False
    before = [kernel for kernel in run.kernels if kernel < row][-1:]
    holder = run.name(row).rpartition("/")[0].rpartition("/")[0]
    has_base = any(
        t.is_kernel and not t.trainable and t.layer.startswith(holder) for t in run.tensors
    )
    is_adapter = has_base and before and before[0] not in alike
    is_rectified = run.layer(row).activation in RECTIFIERS or any(
        run.layer(i).activation in RECTIFIERS for i in [i for i in run.activations if i > row][1:2]
    )
    return run.tensors[row].disconnected or bool(is_adapter and not is_rectified)
