"""Brings many tensors to the host in one transfer for each device, which nothing waits for."""

from collections.abc import Sequence

import numpy as np
import torch

from tb_layerstats.backends.torch import private


class Transfer:
    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._shapes = [tensor.shape for tensor in tensors]
        self._copies: list[tuple[list[int], torch.Tensor]] = []
        """For each device and type, the tensors' places, and their values on the host."""
        self._events: list[torch.Event] = []
        groups: dict[torch.device, dict[torch.dtype, list[int]]] = {}
        for place, tensor in enumerate(tensors):
            groups.setdefault(tensor.device, {}).setdefault(tensor.dtype, []).append(place)
        for device, by_type in groups.items():
            # With the widest first, each type starts at a multiple of its size.
            types = sorted(by_type, key=lambda dtype: -dtype.itemsize)
            flats = [private.flattened([tensors[at] for at in by_type[each]]) for each in types]
            can_overlap = device.type in ("cuda", "xpu")
            if device.type != "cpu":
                joined = torch.cat([flat.view(torch.uint8) for flat in flats])
                parts = joined.to("cpu", non_blocking=can_overlap).split([f.nbytes for f in flats])
                flats = [part.view(dtype) for part, dtype in zip(parts, types, strict=True)]
            self._copies += zip(map(by_type.__getitem__, types), flats, strict=True)
            if can_overlap:
                self._events.append(torch.accelerator.current_stream(device).record_event())

    def is_done(self) -> bool:
        return all(event.query() for event in self._events)

    def result(self) -> list[np.ndarray]:
        """Waits if need be. Narrow floats become float32."""
        for event in self._events:
            if not event.query():
                event.synchronize()
        values: dict[int, np.ndarray] = {}
        for places, copy in self._copies:
            is_narrow = copy.is_floating_point() and copy.itemsize < 4
            flat, start = (copy.float() if is_narrow else copy).numpy(force=True), 0
            for place in places:
                shape = self._shapes[place]
                values[place] = flat[start : (start := start + shape.numel())].reshape(shape)
        return [values[place] for place in range(len(values))]


def numbers(values: Sequence[torch.Tensor | float]) -> list[float]:
    """Reads single values as floats, with one wait for each device that holds any."""
    far = [each for each in values if isinstance(each, torch.Tensor) and not each.is_cpu]
    fetched = dict(zip(map(id, far), Transfer(far).result(), strict=True))
    return [fetched[id(each)].item() if id(each) in fetched else float(each) for each in values]
