"""Foresees how far a new optimizer's state will raise training's peak on an accelerator."""

from collections import Counter
from collections.abc import Callable

import torch

from tb_layerstats.backends.torch import private
from tb_layerstats.backends.torch.loop.events import Listener, Update
from tb_layerstats.memory import Memory, Usage

_COPIES = 3
"""Adam makes two copies of its parameters, and may take a third while it updates them."""
_STEPS = 3
"""By the end of so many, a whole step has run beside the new state."""


class StateGrowth(Listener):
    """The passes before an optimizer's first update will be made again, with its state alive."""

    part = "foreseeing training's memory"

    def __init__(self, memory: Memory, make_room: Callable[[], None]) -> None:
        """`make_room` is called whenever the budget may have shrunk."""
        self._memory, self._make_room = memory, make_room
        self._seen: set[int] = set()
        self._before: dict[torch.device, Usage] = {}
        self._steps_left = 0

    def on_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        sizes: Counter[torch.device] = Counter()
        for parameter in (each for group in optimizer.param_groups for each in group["params"]):
            is_new = id(parameter) not in self._seen and not torch.nn.parameter.is_lazy(parameter)
            if is_new and parameter.requires_grad and not parameter.is_cpu:
                self._seen.add(id(parameter))
                sizes[parameter.device] += private.local_part(parameter).nbytes
        for device, size in sizes.items():
            usage = self._before[device] = self._memory.usage(device)
            self._memory.expected[device] = max(usage.peak, usage.in_use + _COPIES * size)
        if sizes:
            self._steps_left = _STEPS
            self.ignore(Listener.on_update, Listener.on_step_end, when=False)
            self._make_room()

    def on_update(self, update: Update) -> None:
        self.ignore(Listener.on_update)
        for device, before in self._before.items():
            state = self._memory.usage(device).in_use - before.in_use
            self._memory.expected[device] = before.peak + max(state, 0)
        self._before = {}
        self._make_room()

    def on_step_end(self, count: int, losses: object) -> None:
        self._steps_left -= 1
        if self._steps_left <= 0:
            self._memory.expected.clear()
            self.ignore(Listener.on_step_end)
