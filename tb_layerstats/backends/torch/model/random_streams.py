"""Gives one thread random numbers of its own.

PyTorch's generators are shared by all threads, so saving and restoring them would undo the draws
of an input pipeline. Instead each random operation of this thread is handed another generator.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tb_layerstats.backends.patch import Place, SharedPatch
from tb_layerstats.backends.randomness import (
    GLOBAL_GENERATORS,
    is_alone,
    own_python_streams,
    put_back,
)
from tb_layerstats.backends.torch import private

Check = Callable[[private.Operator, tuple, dict[str, Any]], None]
_RATES = {"dropout", "dropout_p"}
_thread = threading.local()


class OwnGenerator(torch.Generator):
    """Training never draws on it."""

    @classmethod
    def like(cls, generator: torch.Generator) -> "OwnGenerator":
        twin = cls(generator.device)
        twin.set_state(generator.get_state())
        return twin


@contextlib.contextmanager
def own_random_streams(check: Check | None = None) -> Iterator[None]:
    """Nothing that this thread draws meanwhile moves the generators that training uses."""
    outer, _thread.draws = getattr(_thread, "draws", None), _Draws(check)
    try:
        with (
            put_back(GLOBAL_GENERATORS if is_alone() else ()),
            own_python_streams(),
            _SEEDING.applied(),
            private.run_uncompiled(),  # A compiled graph draws without the dispatcher.
            private.on_this_thread(_thread.draws),
        ):
            yield
    finally:
        _thread.draws = outer


class _Draws(private.DispatchMode):
    def __init__(self, check: Check | None) -> None:
        super().__init__()
        self._check = check
        self._defaults: dict[torch.device, OwnGenerator] = {}
        self._twins: dict[torch.Generator, tuple[torch.Tensor, OwnGenerator]] = {}

    def default(self, device: torch.device) -> OwnGenerator:
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        if device not in self._defaults:
            self._defaults[device] = OwnGenerator(device)
        return self._defaults[device]

    def __torch_dispatch__(
        self, func: private.Operator, types: object, args: tuple = (), kwargs: Any = None
    ) -> object:
        kwargs = kwargs or {}
        if self._check:
            self._check(func, args, kwargs)
        return self._draw(func, args, kwargs) if _is_random(func) else func(*args, **kwargs)

    def _draw(self, func: private.Operator, args: tuple, kwargs: dict[str, Any]) -> object:
        names = private.argument_names(func)
        given = dict(zip(names, args, strict=False)) | kwargs
        devices = (each.device for each in given.values() if isinstance(each, torch.Tensor))
        device = given.get("device") or next(devices, torch.device("cpu"))
        if "generator" in names:
            if device.type != "meta":
                given["generator"] = self._stand_in(given.get("generator"), device)
        elif func is torch.ops.aten.native_dropout.default and given["train"] is not False:
            x, share = given["input"], 1 - given["p"]
            kept = torch.empty_like(x).bernoulli_(share, generator=self.default(device))
            return x * kept / (share or 1), kept.bool()
        elif rates := given.keys() & _RATES:  # A fused kernel takes no generator.
            given |= dict.fromkeys(rates, 0.0)
        elif private.is_made_of_others(func):
            with private.on_this_thread(self):
                return private.call_its_parts(func, args, kwargs)
        positional = [given.pop(name) for name in names[: len(args)]]
        return func(*positional, **given)

    def _stand_in(self, generator: torch.Generator | None, device: torch.device) -> OwnGenerator:
        if generator is None:
            return self.default(device)
        if isinstance(generator, OwnGenerator):
            return generator
        state, known = generator.get_state(), self._twins.get(generator)
        if known is None or not torch.equal(known[0], state):  # It has been seeded anew.
            known = self._twins[generator] = state, OwnGenerator.like(generator)
        return known[1]


@functools.cache
def _is_random(func: private.Operator) -> bool:
    """The backward pass of a fused dropout counts, as it has to agree with the forward pass."""
    names = private.argument_names(func)
    is_seeded = torch.Tag.nondeterministic_seeded in func.tags
    return is_seeded or "generator" in names or "dropout_p" in names


class _RoutedGenerator:
    """What `torch.manual_seed` and `torch.set_rng_state` act on. Checkpointing calls the latter."""

    def __init__(self, original: torch.Generator) -> None:
        self._original = original

    def __getattr__(self, name: str) -> object:
        draws = getattr(_thread, "draws", None)
        return getattr(draws.default(torch.device("cpu")) if draws else self._original, name)


def _routed(own: Callable[..., object], original: Callable[..., object]) -> Callable[..., object]:
    def call(*args: object, **kwargs: object) -> object:
        return (own if getattr(_thread, "draws", None) else original)(*args, **kwargs)

    return call


def _on_gpu(device: int | str | torch.device = "cuda") -> OwnGenerator:
    named = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    return _thread.draws.default(named)


def _seeding() -> list[Place]:
    on_gpu: dict[str, Callable[..., object]] = {
        "get_rng_state": lambda device="cuda": _on_gpu(device).get_state(),
        "set_rng_state": lambda new_state, device="cuda": _on_gpu(device).set_state(new_state),
        "manual_seed": lambda seed: _on_gpu().manual_seed(seed),
        "manual_seed_all": lambda seed: _on_gpu().manual_seed(seed),
    }
    places: list[Place] = [(torch.random, "default_generator", _RoutedGenerator)]
    for name, own in on_gpu.items() if torch.cuda.is_initialized() else ():
        places.append((torch.cuda, name, functools.partial(_routed, own)))
    return places


_SEEDING = SharedPatch(_seeding)
