"""A layer's largest attention logit has grown large and its entropy has fallen, so that each query
sees one key, and the loss has not fallen far. Or a fresh model starts and stays so. The limits
follow Wortsman et al. 2023 (arXiv:2309.14322).

It is silent on a pretrained model's sharp heads, and on attention that sharpens as the model
learns.
"""

from dataclasses import replace

import numpy as np

from tb_layerstats.diagnosis import blame
from tb_layerstats.diagnosis.answer import CLEAR, STUCK, Answer, Found
from tb_layerstats.diagnosis.evidence import missing, recipe
from tb_layerstats.diagnosis.evidence.advice import either, scale_the_inputs, warm_up
from tb_layerstats.diagnosis.evidence.numbers import first, largest, last, number
from tb_layerstats.diagnosis.evidence.run import RunView
from tb_layerstats.diagnosis.finding import Severity
from tb_layerstats.diagnosis.rule import Rule

LARGE_LOGIT, FATAL_LOGIT = 1e3, 1e4  # Runs degrade near the first, and diverge past the second.
SHARP_LOGIT, ONE_KEY = 100, 0.1  # With so few bits, one key has about 99% of a query's attention.
GROWTH = 10  # Trained models may have huge logits, so it takes growth by this factor.
LEARNT = 0.25  # With less than this share of the first loss left, only a fatal logit counts.
HARDLY_LEARNT = 0.8  # With more left, one key is not what the task asks for.
FALL = 1000  # If the outputs' spread has fallen by this factor, the whole model has collapsed.


@Rule(
    "Attention collapse",
    stage="layers",
    scope="model",
    severity="warning",
    picture="layer",
    needs=("attention_max_logit",),
    shows="collapse",
    causes=("leap", *STUCK),
    example="""
    class Attention(nn.Linear):
        def forward(self, tokens):
            q, k, v = super().forward(tokens).chunk(3, -1)
    -         return nn.functional.scaled_dot_product_attention(q, k, v, scale=10_000)
    +         return nn.functional.scaled_dot_product_attention(q, k, v)
    model = nn.Sequential(nn.Unflatten(1, (4, 2)), Attention(2, 24), nn.Flatten(), model[-1])
    """,
)
def attention_collapse(run: RunView) -> Answer:
    hits = [(start, row) for row in run.attention if (start := _since(run, row)) is not None]
    if not hits:
        if not run.attention and all(x.family != "query_or_key" for x in run.layers.values()):
            return missing.activations(run) or CLEAR
        cure = "Use a kind of attention that the docs list, and do not exclude its layer."
        logits = missing.measurements(run, "attention_max_logit", "attention logits", cure)
        return missing.activations(run) or logits or missing.time_to_develop(run) or CLEAR
    start, row = min(hits)
    logit, entropy = _series(run, row)
    norm = run.words(keras="LayerNormalization", torch="nn.LayerNorm")
    normalize = f"normalize queries and keys with {norm}"
    normalize *= run.from_scratch and not recipe.normalizes_queries(run, row)
    if start:
        evidence = (
            f"Its largest attention logit has grown from {number(first(logit))} to "
            f"{number(last(logit))}, and its entropy has fallen from {number(first(entropy))} to "
            f"{number(last(entropy))} bits"
        )
        advice = either(f"lower {run.the_rate()}", warm_up(run), normalize)
    else:
        evidence = (
            f"It starts with attention logits of up to {number(first(logit))}, and an entropy of "
            f"{number(first(entropy))} bits"
        )
        advice = either(scale_the_inputs(run), "use a smaller initializer", normalize)
    evidence += f"; at 0 each query sees one key.{run.likewise(row, [i for _, i in hits])}"
    spread = largest(run.values("activation_spread", run.outputs))
    is_lost = last(logit) > FATAL_LOGIT or last(spread) < first(spread) / FALL
    severity: Severity = "error" if is_lost else "warning"
    found = Found(evidence, advice, run.steps[start], row, "attention_max_logit", severity=severity)
    return replace(found, blames=blame.OPTIMIZER if start else blame.ATTENTION | blame.CALL)


def _since(run: RunView, row: int) -> int | None:
    logit, entropy = _series(run, row)
    if last(logit) < FATAL_LOGIT and run.loss_left < LEARNT:
        return None
    is_large, is_stuck = logit > LARGE_LOGIT, run.loss_left > HARDLY_LEARNT
    is_sharp = (logit > SHARP_LOGIT) & (entropy < ONE_KEY) & is_stuck
    holds = (is_large | is_sharp) & (logit > GROWTH * first(logit)) & (entropy < first(entropy) / 2)
    if run.from_scratch and first(logit) > LARGE_LOGIT:
        holds = is_large & (entropy < ONE_KEY)
    start = run.since(holds, logit)
    # Logits can grow a hundredfold between two measurements, so a large one need not last.
    if start is None and holds[-1] and is_large[-1] and is_stuck:
        return int(np.flatnonzero(np.r_[True, ~holds])[-1])
    return start


def _series(run: RunView, row: int) -> tuple[np.ndarray, np.ndarray]:
    return run.values("attention_max_logit", row), run.values("attention_entropy", row)
