"""Foresees how far an optimizer's new state will raise training's peak on an accelerator."""

from collections import Counter
from collections.abc import Callable

import torch

from tb_layerstats.backends.torch import private
from tb_layerstats.backends.torch.loop.events import Listener, Update
from tb_layerstats.memory import Memory, Usage

_COPIES = 4
"""Adam keeps two copies of its parameters, and may take two more while it updates them."""
_STEPS = 3
"""By the end of so many, a whole step has run beside the new state."""


class StateGrowth(Listener):
    """The passes before a parameter's first update will be made again, with its state alive."""

    part = "foreseeing training's memory"

    def __init__(self, memory: Memory, make_room: Callable[[], None]) -> None:
        """`make_room` is called whenever the budget may have shrunk."""
        self._memory, self._make_room = memory, make_room
        self._trained: set[int] = set()
        self._waiting: set[int] = set()
        """The parameters on an accelerator that an optimizer holds, and has yet to train."""
        self._before: dict[torch.device, Usage] = {}
        self._steps_left = 0

    def on_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        held = {id(p) for group in optimizer.param_groups for p in group["params"] if not p.is_cpu}
        self._waiting |= held - self._trained
        self.ignore(Listener.before_update, when=not self._waiting)

    def before_update(self, update: Update) -> None:
        sizes: Counter[torch.device] = Counter()
        for parameter in update.parameters:
            if (key := id(parameter)) in self._waiting and parameter.requires_grad:
                self._waiting.remove(key)
                self._trained.add(key)
                if not torch.nn.parameter.is_lazy(parameter):
                    sizes[parameter.device] += private.local_part(parameter).nbytes
        if not sizes:
            return
        for device, size in sizes.items():
            usage = self._memory.usage(device)
            self._before[device] = usage
            self._memory.expected[device] = max(usage.peak, usage.in_use + _COPIES * size)
        self._make_room()
        for device, usage in self._before.items():
            self._before[device] = usage._replace(in_use=self._memory.usage(device).in_use)
        self._steps_left = _STEPS
        self.ignore(Listener.before_update, when=not self._waiting)
        self.ignore(Listener.on_update, Listener.on_step_end, when=False)

    def on_update(self, update: Update) -> None:
        self.ignore(Listener.on_update)
        before, self._before = self._before, {}
        for device, usage in before.items():
            state = self._memory.usage(device).in_use - usage.in_use
            self._memory.expected[device] = usage.peak + max(state, 0)
        if before:
            self._make_room()

    def on_step_end(self, count: int, losses: object) -> None:
        self._steps_left -= 1
        if self._steps_left <= 0:
            self._memory.expected.clear()
            self.ignore(Listener.on_step_end)
