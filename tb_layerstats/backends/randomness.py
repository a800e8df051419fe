"""Keeps the user's code, where we run it, away from the random generators that training uses.

This is the one place that replaces the process's random functions. Code that calls `np.random.rand`
offers no other way in, and saving and restoring the state will not do during training: that would
also undo the draws that an input pipeline's threads make meanwhile.
"""

import contextlib
import functools
import gc
import random
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tb_layerstats.backends.patch import Place, SharedPatch

_own: dict[int, dict[str, Any]] = {}
"""The generators of each thread that has its own, by the names of the modules they stand for."""
_others: set[int] = set()
"""The threads that have drawn on the global generators while those were wrapped."""


def _routed(module: str, name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def draw(*args: Any, **kwargs: Any) -> Any:
        if generators := _own.get(threading.get_ident()):
            return getattr(generators[module], name)(*args, **kwargs)
        _others.add(threading.get_ident())
        return original(*args, **kwargs)

    return draw


def _places() -> list[Place]:
    return [
        (module, name, functools.partial(_routed, module.__name__, name))
        for module, kind in ((random, random.Random), (np.random, np.random.RandomState))
        for name in module.__all__
        if hasattr(kind, name)
    ]


_PATCH = SharedPatch(_places)


def own_generator() -> random.Random | None:
    """This thread's stand-in for Python's generator, if it has one at present."""
    return _own.get(threading.get_ident(), {}).get("random")


@contextlib.contextmanager
def own_python_streams() -> Iterator[None]:
    """Makes this thread's `random.*` and `np.random.*` draws private. No other thread's change."""
    thread = threading.get_ident()
    outer = _own.get(thread)
    _own[thread] = outer or {"random": random.Random(0), "numpy.random": np.random.RandomState(0)}
    try:
        with _PATCH.applied():
            yield
    finally:
        if outer is None:
            del _own[thread]


@contextlib.contextmanager
def kept_random_states(fork_torch: bool = True) -> Iterator[None]:
    """Puts every generator back as it was. It is for reading a loader before training starts.

    A loader draws in threads of its own, and on generators that it may share with training's
    loader. Nothing lists those, so the garbage collector is asked. What a thread of the user's may
    have drawn meanwhile is left alone. `fork_torch` is False if PyTorch's draws are intercepted.
    """
    others = [t for t in threading.enumerate() if t is not threading.current_thread()]
    alone = all(thread.daemon for thread in others)
    undo = list(_restorers()) if alone else []
    globals_ = random.getstate(), np.random.get_state(legacy=False)
    torch = sys.modules.get("torch") if fork_torch else None
    _others.clear()
    try:
        with torch.random.fork_rng([]) if torch else contextlib.nullcontext(), own_python_streams():
            yield
    finally:
        if _others.isdisjoint(thread.ident for thread in others if thread.name[:6] != "Dummy-"):
            for restore in undo:
                restore()
            random.setstate(globals_[0])
            np.random.set_state(globals_[1])


def _restorers() -> Iterator[Callable[[], object]]:
    """A function for each generator in the process, that puts its present state back."""
    torch, tf = sys.modules.get("torch"), sys.modules.get("tensorflow")
    kinds = (random.Random, np.random.BitGenerator, *([tf.random.Generator] if tf else []))
    kinds += (torch.utils.data.DataLoader, torch.utils.data.Sampler) if torch else ()
    for each in [each for each in gc.get_objects() if issubclass(type(each), kinds)]:
        if isinstance(each, np.random.BitGenerator):
            yield functools.partial(setattr, each, "state", each.state)
        elif isinstance(each, random.Random):
            if not isinstance(each, random.SystemRandom):
                yield functools.partial(each.setstate, each.getstate())
        elif tf and isinstance(each, tf.random.Generator):
            with contextlib.suppress(Exception):  # One inside a strategy cannot be read here.
                yield functools.partial(each.reset, each.state.numpy())
        elif torch and isinstance(held := getattr(each, "generator", None), torch.Generator):
            yield functools.partial(held.set_state, held.get_state())
