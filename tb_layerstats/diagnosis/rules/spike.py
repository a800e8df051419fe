"""In the trace, the loss or the gradient's norm leaps and comes back. Several spikes make one
finding, which begins with the highest and gives the size and the cause of each.

It is silent on small batches, rare classes, warm restarts, unfreezing, a GAN's swings, and a loss
that follows an agent's returns.
"""

from dataclasses import replace

from tb_layerstats.diagnosis.answer import CLEAR, Answer
from tb_layerstats.diagnosis.evidence import leaps
from tb_layerstats.diagnosis.evidence.episodes import Episode
from tb_layerstats.diagnosis.evidence.numbers import number
from tb_layerstats.diagnosis.evidence.run import RunView
from tb_layerstats.diagnosis.rule import Rule
from tb_layerstats.words import listed

MOST_LISTED = 12  # Further leaps of one cause are only counted. The dashboard explains each.

_POINTS_TO = {
    "batch": "it leapt at once, which points to a bad batch",
    "weights": "a leap built up, which points to unstable weights",
    "rate": "it leapt after a jump of the learning rate",
    "unknown": "it leapt for no cause that the trace shows",
}


@Rule(
    "Spike",
    stage="optimizer",
    scope="trace",
    severity="warning",
    picture="steps",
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
        return leaps.unjudged(run) or CLEAR
    worst = max(spikes, key=lambda each: (each.statistic == "loss", each.peak - each.before))
    found = leaps.found(run, worst)
    evidence, advice = [found.evidence], [found.advice]
    for cause, words in _POINTS_TO.items():
        if others := [each for each in spikes if each.cause == cause and each is not worst]:
            evidence.append(f"Also at {listed(map(_in_brief, others), MOST_LISTED)}, {words}.")
            if cause != worst.cause:
                advice.append(leaps.cure(run, others[0]))
            elif cause in ("batch", "unknown"):
                batches = (run.batch_of(each.step) for each in others)
                advice.append(f"Do the same for {listed(batches, MOST_LISTED)}.")
    # No other trouble accounts for all of them, unless it does for a bad batch.
    has_bad_batch = any(each.cause == "batch" and each.is_brief for each in spikes)
    shows = "bad_batch" if has_bad_batch else found.shows
    return replace(found, evidence=" ".join(evidence), advice=" ".join(advice), shows=shows)


def _in_brief(episode: Episode) -> str:
    what = "loss" if episode.statistic == "loss" else "gradient's norm"
    sizes = f"from {number(episode.before)} to {number(episode.peak)}"
    return f"step {episode.step:,} (the {what} {sizes})"
