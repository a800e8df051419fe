"""Most experts of a mixture get no gradient in a whole window, and that lasts. A mixture is parts
of one shape, side by side or stacked in one variable, beside a router with a unit for each.

It is silent on sparse routing in which experts take turns, on a few idle experts, and on tables
and heads that no router chooses among.
"""

import numpy as np

from tb_layerstats.diagnosis import blame
from tb_layerstats.diagnosis.answer import CLEAR, STUCK, Answer, Found, NotChecked
from tb_layerstats.diagnosis.evidence import missing
from tb_layerstats.diagnosis.evidence.experts import Mixture, gradient_seen, mixtures_of
from tb_layerstats.diagnosis.evidence.numbers import known, last
from tb_layerstats.diagnosis.evidence.run import LASTING, RunView
from tb_layerstats.diagnosis.rule import Cited, Rule

MOST = 0.5  # Uneven routing leaves some experts idle, but not over this share.
CHANCES = 2  # A window must hold so many examples for each busy expert, or it is just too short.


def _curves(run: RunView) -> Cited:
    series = [(run.tensors[each.router], _idle_shares(run, each)) for each in mixtures_of(run)]
    about = "The share of a router's experts that got no gradient in a window."
    return Cited("Share of idle experts", about, MOST, series, "linear")


@Rule(
    "Idle experts",
    stage="layers",
    scope="model",
    severity="warning",
    picture="layer",
    needs=("grad_norm",),
    causes=STUCK,
    cites=_curves,
    blames=blame.LAYER,
    example="""
    class Mixture(nn.Module):
        def __init__(self):
            super().__init__()
            self.router, self.experts = nn.Linear(8, 4), nn.ModuleList(mlp() for _ in range(4))
        def forward(self, inputs):
            shares, chosen = self.router(inputs).softmax(1).max(1)
            outputs = torch.stack([expert(inputs) for expert in self.experts], 1)
            return shares[:, None] * outputs[range(len(inputs)), chosen]
    model = Mixture()
    - model.router.bias.data[0] = 8
    + model.router.bias.data[:] = 0
    """,
)
def idle_experts(run: RunView) -> Answer:
    if not (mixtures := mixtures_of(run)):
        return missing.task(run) or CLEAR
    if gap := missing.steps(run, LASTING) or missing.gradients(run):
        return gap
    shares = [_idle_shares(run, mixture) for mixture in mixtures]
    starts = [run.since(share > MOST, share) for share in shares]
    hits = [i for i, start in enumerate(starts) if start and _are_the_same(run, mixtures[i])]
    if not hits:
        if all(len(known(share)) >= LASTING for share in shares):
            return missing.time_to_develop(run) or CLEAR
        reason = f"Under {LASTING} measurements show which experts had a gradient."
        return NotChecked(reason, "Train for longer, or count the examples that each expert gets.")
    mixture, share = mixtures[hits[0]], shares[hits[0]]
    others = [mixtures[i].router for i in hits]
    evidence = (
        f"Of the {mixture.size:,} experts that it chooses among, {last(share) * mixture.size:,.0f} "
        f"got no gradient in the last window, as most did in the windows before it."
        f"{run.likewise(mixture.router, others)}"
    )
    how = run.words(
        keras="with add_loss()",
        torch="before backward()",
        transformers="with output_router_logits=True in the model's configuration",
    )
    advice = (
        f"Unless there is one, add a load-balancing loss {how}. Check its weight, and that the "
        "router starts with small weights and no bias."
    )
    return Found(evidence, advice, run.steps[starts[hits[0]] or 0], mixture.router, "weight_norm")


def _idle_shares(run: RunView, mixture: Mixture) -> np.ndarray:
    """It is NaN where the window says nothing, as when no expert at all has had a gradient."""
    if mixture.is_stack:
        shares = run.values("idle_slice_fraction", mixture.rows[0])
    else:
        shares = 1 - np.mean([gradient_seen(run, rows) for rows in mixture.experts], axis=0)
    sizes = [max(moment.batch_size, 1) for moment in run.history.moments]
    has_chances = run.overall("window") * sizes >= CHANCES * (1 - shares) * mixture.size
    return np.where((shares < 1) & (has_chances | (shares <= MOST)), shares, np.nan)


def _are_the_same(run: RunView, mixture: Mixture) -> bool:
    """Experts may take turns, as on data that comes by topic. A stack does not show that."""
    if mixture.is_stack:
        return True
    if not set(run.progress.task.loop.unoptimized).isdisjoint(map(run.name, mixture.rows)):
        return False
    latest = np.flatnonzero(~np.isnan(_idle_shares(run, mixture)))[-LASTING:]
    are_idle = [not gradient_seen(run, rows)[latest].any() for rows in mixture.experts]
    return bool(np.mean(are_idle) > MOST)
