"""Lets several cores reduce the outputs of a forward pass on a CPU.

PyTorch's own threads spin for a while after each operation. Others get a core only if the pass
pauses for long, so outputs are gathered first.
"""

from collections.abc import Callable

import torch

from tb_layerstats.backends.torch.tensors.memory import as_float
from tb_layerstats.core.calls import Output
from tb_layerstats.stats import threads

_MOST_BYTES = 48 << 20
_SMALL = 1 << 16
"""With fewer values, most of the work holds the interpreter's lock."""


class Backlog:
    def __init__(self, consume: Callable[[Output, torch.Tensor], None], room: int) -> None:
        self._consume, self._most = consume, min(room // 2, _MOST_BYTES)
        self._waiting: list[tuple[Output, torch.Tensor]] = []
        self._bytes = 0

    def add(self, output: Output, tensor: torch.Tensor) -> None:
        if not tensor.is_cpu or not _SMALL <= tensor.numel() <= self._most // 8:
            return self._consume(output, tensor)
        # The model may go on to change it in place.
        copy = tensor.to(as_float(tensor), copy=True, memory_format=torch.contiguous_format)
        self._waiting.append((output, copy))
        self._bytes += copy.nbytes
        if self._bytes >= self._most:
            self.finish()

    def finish(self) -> None:
        waiting, self._waiting, self._bytes = self._waiting, [], 0
        waiting.sort(key=lambda pair: -pair[1].numel())
        threads.mapped(lambda pair: self._consume(*pair), waiting)
