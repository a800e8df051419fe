"""Makes the rows of the trace from tensors that stay on their device until they are fetched.

A step only notes what it has seen. The rows are laid out when they are fetched, many at a time.
"""

import itertools
import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from tb_layerstats.backends.steps import Keys
from tb_layerstats.backends.torch.loop.events import GradientSet, Listener, Update
from tb_layerstats.backends.torch.tensors.scalars import Number
from tb_layerstats.backends.torch.tensors.transfer import Transfer
from tb_layerstats.core import tracing
from tb_layerstats.core.tap import Steps
from tb_layerstats.storage.trace import ABSENT

_MOST_UPDATES = 1 << 14
"""In one step. Others may go on updating after the optimizer that makes the steps has stopped."""

_Layout = tuple[int, int, tuple[Keys, ...]]
"""An update's optimizer, its number of rates, and the keys of each of its `Norms`. There, None
replaces the keys that it has not used."""
_Update = tuple[_Layout, Sequence[object]]
"""It holds whether it was skipped, its rates, and the values and the scale of each `Norms`."""
_Step = tuple[Sequence[object], Sequence[_Update]]
"""Its losses and its updates."""


class _Block(NamedTuple):
    """Consecutive steps of one layout."""

    count_of_losses: int
    updates: list[_Layout]
    held: list[list[object]]
    """For each step, its losses and then what each update holds."""


class _BlockTransfer:
    """Brings the blocks' tensors to the host together, and lays the rows out there."""

    def __init__(self, blocks: Sequence[_Block]) -> None:
        self._blocks = blocks
        self._columns = [[*map(_gathered, zip(*each.held, strict=True))] for each in blocks]
        pieces = (piece for block in self._columns for column in block for piece in column)
        self._tensors = [each for each in pieces if isinstance(each, torch.Tensor)]
        self._transfer = Transfer(self._tensors)

    def is_done(self) -> bool:
        return self._transfer.is_done()

    def result(self) -> list[Steps]:
        arrived = dict(zip(map(id, self._tensors), self._transfer.result(), strict=True))
        with np.errstate(all="ignore"):
            return [
                _steps(block, [_on_host(each, arrived) for each in columns])
                for block, columns in zip(self._blocks, self._columns, strict=True)
            ]


def _gathered(column: Sequence[object]) -> list[object]:
    """One of the things that each step holds, in as few arrays as may be, with a row for each."""
    kinds = set(map(type, column))
    if kinds <= {float, int, bool}:
        return [np.array(column)]
    values: list = [each.tensor if isinstance(each, Number) else each for each in column]
    if kinds <= {torch.Tensor, Number} and len({(v.device, v.dtype, v.shape) for v in values}) == 1:
        return [torch.stack(values)]
    return [v[None] if isinstance(v, torch.Tensor) else _mean_of(v) for v in values]


def _mean_of(value: object) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.asarray(value).astype(np.float64).mean()[None]


def _on_host(column: list[object], arrived: dict[int, np.ndarray]) -> np.ndarray:
    pieces = [np.asarray(arrived.get(id(each), each), np.float64) for each in column]
    pieces = [each.reshape(len(each), -1) for each in pieces]
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


def _steps(block: _Block, columns: list[np.ndarray]) -> Steps:
    everywhere = (key for _, _, norms in block.updates for keys in norms for key in keys)
    keys = tuple(key for key in dict.fromkeys(everywhere) if key is not None)
    steps, held = Steps.blank(len(block.held), keys), iter(columns)
    if losses := [*itertools.islice(held, block.count_of_losses)]:
        steps.losses[:], steps.has_loss[:] = np.hstack(losses).mean(axis=1), True
    steps.optimizers[:] = len({optimizer for optimizer, _, _ in block.updates})
    column_of = {key: column for column, key in enumerate(keys)}
    least, most = steps.rates[:, :1], steps.rates[:, 1:]
    for _, count_of_rates, norms in block.updates:
        is_skipped = next(held)
        for rate in itertools.islice(held, count_of_rates):
            least[:], most[:] = np.fmin(least, rate), np.fmax(most, rate)
        for own in norms:
            squares = np.where(is_skipped, ABSENT, (next(held) / next(held)) ** 2)
            used = {column_of[key]: at for at, key in enumerate(own) if key is not None}
            steps.squares[:, list(used)] = squares[:, list(used.values())]
    return steps


class TraceListener(Listener):
    """Implements `core.tap.StepSource`."""

    part = tracing.PART

    def __init__(self) -> None:
        self._updates: deque[_Update] = deque(maxlen=_MOST_UPDATES)
        self._heard: list[_Step] = []
        """The steps that are ending, until the core has counted them."""
        self._counted: list[_Step] = []
        self._sent: deque[_BlockTransfer] = deque()
        self._ends = 0
        self._has_other = self._logs_late = False

    def on_gradients(self, gradients: GradientSet) -> None:
        _ = gradients.norms  # They have to be computed before the loop clips the gradients.

    def on_update(self, update: Update) -> None:
        optimizer, used = update.optimizer, update.used
        # A fused optimizer is called even for a step that the scaler skips.
        held = [getattr(optimizer, "found_inf", False)]
        for group in optimizer.param_groups:
            if group["params"] and (rate := group.get("lr")) is not None:
                held.append(rate)
        count_of_rates = len(held) - 1
        keys: list[Keys] = []
        if not {bool, float}.issuperset(map(type, held)):
            held = [v.detach().clone() if isinstance(v, torch.Tensor) else v for v in held]
        for source in (sources := dict.fromkeys(used.values())):
            for norms in source.norms:
                held += norms.values, 1.0 if norms.scale is None else norms.scale
                if len(sources) == 1 and len(used) == source.size:
                    keys.append(norms.keys)
                else:
                    keys.append(tuple(k if used.get(k) is source else None for k in norms.keys))
        self._updates.append(((update.author, count_of_rates, tuple(keys)), held))

    def on_other_update(self, optimizer: object) -> None:
        """A model that is not watched may be this one's adversary."""
        self._has_other = True

    def on_step_end(self, count: int, losses: Sequence[object]) -> None:
        """Lightning counts each optimizer's update as a step, and tells of them together."""
        updates, others = list(self._updates), [_bare(0)] if self._has_other else []
        self._updates.clear()
        self._has_other = False
        if count == 1:
            return self._heard.append((losses, updates + others))
        steps: list[list[_Update]] = [[]] * (count - 1) + [updates]
        if len(updates) == count > 1:
            steps = [[own, *(_bare(layout[0]) for layout, _ in updates)] for own in updates]
        for place, step in enumerate(steps, 1):
            self._heard.append((losses if place == count else (), step + others))
        return None

    def on_late_loss(self, losses: Sequence[object]) -> None:
        self._logs_late = True
        if self._counted:
            self._counted[-1] = losses, self._counted[-1][1]

    def end_steps(self, count: int, loss: object) -> None:
        heard, self._heard = self._heard, []
        self._counted += heard if len(heard) == count else [((), ())] * count
        self._ends += 1

    def fetch(self, wait: bool, is_last: bool) -> list[Steps]:
        # The first step shows whether the loop logs a step's loss after its update.
        holds_last = (self._logs_late or self._ends == 1) and not is_last
        count = len(self._counted) - holds_last
        steps, self._counted = self._counted[:count], self._counted[count:]
        groups = itertools.groupby(steps, _layout_of)
        if blocks := [_Block(*layout, [*map(_held_by, group)]) for layout, group in groups]:
            self._sent.append(_BlockTransfer(blocks))
        return self.arrived(math.inf if wait else 0)

    def fetch_overdue(self, count: int) -> list[Steps]:
        return self.arrived(count)

    def arrived(self, least: float = 0) -> list[Steps]:
        """Starts no transfer, and waits only until it has the `least` number of steps."""
        found: list[Steps] = []
        while self._sent and (least > 0 or self._sent[0].is_done()):
            found += (read := self._sent.popleft().result())
            least -= sum(len(steps.losses) for steps in read)
        return found

    def agree(self, step: int, has_leapt: bool) -> bool:
        return has_leapt


def _bare(optimizer: int) -> _Update:
    """An update of which nothing is known but that it was made."""
    return (optimizer, 0, ()), [False]


def _held_by(step: _Step) -> list[object]:
    held = [*step[0]]
    for _, each in step[1]:
        held += each
    return held


def _layout_of(step: _Step) -> tuple[int, list[_Layout]]:
    return len(step[0]), [layout for layout, _ in step[1]]
