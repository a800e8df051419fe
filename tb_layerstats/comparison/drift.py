"""Differences in what was measured, beyond those between two seeds.

Seeds pass through the same values at somewhat different times. So a value is compared with all
that the other run showed from half to twice its step, and must lie outside that by a tolerance.

These are the least tolerances. They widen for small tensors, and for narrow or deep models.

- The loss of one step: the first is 3 times apart; a bad batch or a lasting NaN is in only one run;
  or losses that were equal for 8 steps part by 5% at once.
- `weight_norm`: 10% at step 0, or 2% if the random values are the same. Later, 1.35 times for a
  kernel.
- `update_ratio` and `grad_norm` of a kernel: 3 times, or 100 times once both losses are under a
  fifth of their start.
- `activation_std`: 1.5 times at step 0, and 2.25 times later.
- `dead_fraction` and `saturated_fraction`: 0.15.
- The median loss of 32 steps: twice, and by a quarter of its start.
"""

import math
from collections.abc import Iterator

import numpy as np

from tb_layerstats.comparison.pair import Clue, Difference, Pair, Rank, finite
from tb_layerstats.diagnosis.evidence.episodes import episodes_of
from tb_layerstats.storage.history import History

_FLOORS = {"weight_norm": 1e-38, "update_ratio": 1e-8, "activation_std": 1e-6, "grad_norm": 1e-38}
"""These statistics are compared as ratios. Under its floor, a value is only rounding."""
_LOSS_STEPS = 32


def clues(pair: Pair) -> list[Clue]:
    return [*_broken(pair), *_layers(pair), *_loss(pair), *_leaps(pair)]


def _broken(pair: Pair) -> Iterator[Clue]:
    """Finds NaN that only one of the runs has, and gradients that only one has."""
    for kind in ("weight", "activation"):
        statistic = f"{kind}_nonfinite"
        base, other = np.subtract(
            pair.matched(statistic), np.nan_to_num(pair.matched(f"{kind}_masked"))
        )
        apart = ((base > 0) & (other == 0)) | ((base == 0) & (other > 0))
        for row in np.flatnonzero(apart[:, -1]).tolist():
            at = int(apart[row].argmax())
            yield Clue(pair.at(row, at, statistic, base[row, at], other[row, at]), Rank.BROKEN, row)
    base, other = pair.matched("grad_norm")
    # An expert or a rare branch may miss the last batch, but not a whole window.
    has, other_has = np.fmax((base, other), pair.matched("grad_mean_norm")) > 0
    flows = has.any(axis=0) & other_has.any(axis=0)
    apart = (has != other_has)[:, flows]
    for row in np.flatnonzero(apart[:, -2:].all(axis=1)).tolist() if flows.any() else []:
        if pair.tensors[row].is_kernel:
            at = int(np.flatnonzero(flows)[np.flatnonzero(np.r_[True, ~apart[row]])[-1]])
            difference = pair.at(row, at, "grad_norm", base[row, at], other[row, at])
            # Where the graph is cut, all earlier layers lose their gradient. The last goes first.
            is_cut = math.isnan(base[row, at] + other[row, at])
            yield Clue(difference, Rank.BROKEN if is_cut else Rank.GRADIENTS, -row)


def _layers(pair: Pair) -> Iterator[Clue]:
    tensors, is_start = pair.tensors, pair.steps == 0
    is_kernel = np.array([[tensor.is_kernel] for tensor in tensors], bool)
    sizes = np.array([[max(abs(math.prod(tensor.shape)), 1)] for tensor in tensors], float)
    units = np.array([[max(tensor.units, 1)] for tensor in tensors], float)
    same_draws = _same_draws(pair)
    in_training = _seed_effect(pair, np.zeros_like(same_draws))
    by_seed = np.where(is_start, _seed_effect(pair, same_draws), in_training)

    # Chance moves the norm of n random values by about 1/√n, and that of very few by far more.
    chance = np.maximum(6 / np.sqrt(sizes), 12 / sizes)
    # Biases start at 0 and then wander, so they are compared only at the start.
    weights = np.where(is_start, np.maximum(chance, 0.1), np.where(is_kernel, 0.3 + chance, np.inf))
    outputs = math.log(1.5) + by_seed + np.where(is_start, 0, math.log(1.5))
    weights[same_draws, 0] = 0.02
    # Near a loss of 0, the size of a gradient depends on a few hard examples.
    losses = _losses(pair)
    is_learnt = np.fmax(*(now / _start(whole) for whole, now in losses)) < 0.2
    steps = np.where(is_kernel, np.where(is_learnt, math.log(100), math.log(3)), np.inf)
    steps = steps + by_seed.max(initial=0) / 2

    shares = 0.15 + 2.5 / np.sqrt(units) + by_seed / 20
    for statistic, rank, tolerance in (
        ("weight_norm", Rank.WEIGHTS, weights),
        ("update_ratio", Rank.UPDATES, steps),
        ("activation_std", Rank.OUTPUTS, outputs),
        ("dead_fraction", Rank.OUTPUTS, shares),
        ("saturated_fraction", Rank.OUTPUTS, shares),
        ("grad_norm", Rank.GRADIENTS, steps),
    ):
        tables = pair.tables(statistic)
        if floor := _FLOORS.get(statistic):
            tables = np.log(np.maximum(tables[0], floor)), np.log(np.maximum(tables[1], floor))
        gaps = _gaps(pair, *tables)
        onsets = _onsets(gaps / tolerance, is_start)
        base, other = pair.matched(statistic)
        widest = np.fmax.reduce(np.abs(gaps[list(onsets)]), axis=0, initial=0)
        for row, at in onsets.items():
            if tensors[row].role == "weight" and tensors[row].shape != pair.base_tensors[row].shape:
                continue
            gap = abs(gaps[row, at])
            if rank == Rank.OUTPUTS or is_start[at]:
                order = float(row)  # Outputs carry a change forward.
            elif rank == Rank.WEIGHTS or gap < 0.7 * widest[at]:
                order = -gap
            else:
                order = -widest[at] - row  # Gradients carry one backward.
            yield Clue(pair.at(row, at, statistic, base[row, at], other[row, at]), rank, order)


def _seed_effect(pair: Pair, same_draws: np.ndarray) -> np.ndarray:
    """How far two seeds can move each row's output: four deviations of the ratio's logarithm.

    Each kernel adds to it, a narrow one most, unless it has the same initial values in both runs.
    """
    families = {layer.name: layer.family for layer in pair.other.layers}
    variance, variances = 0.0, []
    for row, tensor in enumerate(pair.tensors):
        if tensor.is_kernel:
            variance += 0 if same_draws[row] else 2 / max(tensor.units, 4)
        elif tensor.purpose == "scale" and families.get(tensor.layer) != "batch_norm":
            variance /= 4  # Normalisation resets the size, but batch norm only in training.
        variances.append([variance])
    return 4 * np.sqrt(variances)


def _same_draws(pair: Pair) -> np.ndarray:
    """Whether each tensor starts from the same random values in both runs, up to a scale."""
    means, spreads = pair.matched("weight_mean"), pair.matched("weight_std")
    base, other = (mean[:, 0] / spread[:, 0] for mean, spread in zip(means, spreads, strict=True))
    return (np.abs(other / base - 1) < 1e-4) & (pair.steps[0] == 0)


def _gaps(pair: Pair, base: np.ndarray, other: np.ndarray) -> np.ndarray:
    """How far either run lies outside the other's range; positive where `other` is the higher."""
    gaps = np.empty((len(base), len(pair.steps)))
    for column, (i, j) in enumerate(zip(pair.nearest, pair.columns, strict=True)):
        above = _outside(other[:, j], pair.other.steps[j], base, pair.base.steps)
        below = _outside(base[:, i], pair.base.steps[i], other, pair.other.steps)
        wider = np.where(np.abs(above) > np.abs(below), above, -below)
        gaps[:, column] = np.where(np.isnan(above + below), np.nan, wider)
    return gaps


def _outside(values: np.ndarray, step: int, table: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """How far values lie outside the table's range around `step`. See the module's docstring."""
    start, stop, before, after = np.searchsorted(steps, [step / 2, 2 * step + 1, step + 1, step])
    # The measurements on either side of `step` always count, however far away they are.
    around = table[:, max(min(start, before - 1), 0) : max(stop, after + 1)]
    return values - np.clip(values, np.fmin.reduce(around, axis=1), np.fmax.reduce(around, axis=1))


def _onsets(excess: np.ndarray, is_start: np.ndarray) -> dict[int, int]:
    """Maps each row that exceeds its tolerance to the column in which it passed half of it.

    A row must exceed it at two measurements in a row, or at step 0, or twofold at the last one.
    """
    onsets = {}
    for row in np.flatnonzero((np.abs(excess) > 1).any(axis=1)).tolist():
        known = np.flatnonzero(~np.isnan(excess[row]))
        size, sign = np.abs(excess[row, known]), np.sign(excess[row, known])
        stays = np.r_[(size[1:] > 1) & (sign[1:] == sign[:-1]), size[-1] > 2] | is_start[known]
        if (sure := (size > 1) & stays).any():
            at = int(sure.argmax())
            while at and size[at - 1] > 0.5 and sign[at - 1] == sign[at]:
                at -= 1
            onsets[row] = int(known[at])
    return onsets


def _losses(pair: Pair) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each run's loss at all of its measurements, and at the matched ones."""
    is_traced = all(run.trace.has("loss").any() for run in (pair.base, pair.other))
    base, other = (_loss_of(run, is_traced) for run in (pair.base, pair.other))
    return [(base, base[pair.nearest]), (other, other[pair.columns])]


def _loss_of(history: History, is_traced: bool) -> np.ndarray:
    if not is_traced:
        return history.get("logs/loss")
    losses = history.trace.rows["loss"]
    ends = np.searchsorted(history.trace.steps, history.steps + 1)
    parts = (losses[max(end - _LOSS_STEPS, 0) : end] for end in ends)
    return np.array([np.median(part) if len(part) else np.nan for part in parts], float)


def _start(losses: np.ndarray) -> float:
    return abs(next(iter(losses[np.isfinite(losses)]), math.nan))


def _loss(pair: Pair) -> Iterator[Clue]:
    (whole, base), (other_whole, other) = _losses(pair)
    start = max(_start(whole), _start(other_whole))
    tolerance = np.fmax(0.25 * start, np.fmin(abs(base), abs(other)))
    gaps = _gaps(pair, whole[None], other_whole[None])
    for at in _onsets(gaps / tolerance, pair.steps == 0).values():
        values = finite(base[at]), finite(other[at])
        yield Clue(Difference("", "", "loss", int(pair.steps[at]), *values), Rank.LOSS)


def _leaps(pair: Pair) -> Iterator[Clue]:
    """Finds the exact steps at which the traced losses part."""
    steps, base, other = pair.traced("loss")
    if not len(steps):
        return
    base, other = base.astype(float), other.astype(float)

    def clue(at: int, rank: Rank) -> Clue:
        values = finite(base[at]), finite(other[at])
        return Clue(Difference("", "", "loss", int(steps[at]), *values), rank, at)

    # The first loss comes before any update, so it differs only with the data or the loss itself.
    by_seed = _seed_effect(pair, _same_draws(pair)).max(initial=0) / 2
    if steps[0] == 1 and abs(np.log(other[0] / base[0])) > math.log(3) + by_seed:
        yield clue(0, Rank.FIRST_LOSS)
    # Runs with equal losses so far share their seeds. Rounding would part them only slowly.
    change = np.abs(other - base) / np.fmax(np.abs(base), np.abs(other))
    at = int(np.argmax(change > 1e-5))
    if at >= 8 and change[at] > 0.05:
        yield clue(at, Rank.DATA)
    if np.isfinite(base[-1]) != np.isfinite(other[-1]):
        yield clue(int(np.flatnonzero(np.r_[True, np.isfinite(base + other)])[-1]), Rank.DATA)
    for run, calm in ((pair.base, other), (pair.other, base)):
        for episode in episodes_of(run.trace):
            near = calm[(episode.step / 2 <= steps) & (steps <= 2 * episode.step)]
            highest = np.fmax.reduce(near, initial=0)
            is_alone = episode.statistic == "loss" and episode.peak > 2 * highest
            if is_alone and steps[0] <= episode.step <= steps[-1]:
                rank = Rank.DATA if episode.cause == "batch" else Rank.LOSS
                yield clue(int(np.searchsorted(steps, episode.step)), rank)
                break
