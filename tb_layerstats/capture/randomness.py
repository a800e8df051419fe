"""Keeps whatever runs on our behalf away from the global random generators that training uses."""

import contextlib
import random
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from tb_layerstats.capture import private


class _ByThread:
    """Looks like `ours` to the thread that made it, and like `theirs` to all others."""

    def __init__(self, ours: Any, theirs: Any) -> None:
        self._thread, self._ours, self._theirs = threading.get_ident(), ours, theirs
        self.active = True

    def _chosen(self) -> Any:
        mine = self.active and threading.get_ident() == self._thread
        return self._ours if mine else self._theirs

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._chosen()(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._chosen(), name)


@contextlib.contextmanager
def own_random_streams() -> Iterator[None]:
    """This thread's `random.*`, `np.random.*`, eager `tf.random` and Keras draws become private.

    Saving and restoring the states will not do during training: that would also undo the draws
    of an input pipeline's threads.
    """
    pairs = [(random, random.Random(0)), (np.random, np.random.RandomState(0))]
    swaps = [
        (module, name, getattr(generator, name))
        for module, generator in pairs
        for name in module.__all__
        if hasattr(generator, name)
    ]
    swaps += [(*place, random.Random("tb_layerstats")) for place in private.eager_seed_source()]
    proxies = [(o, name, _ByThread(ours, getattr(o, name))) for o, name, ours in swaps]
    try:
        for owner, name, proxy in proxies:
            setattr(owner, name, proxy)
        with private.kept_keras_seed_generator():
            yield
    finally:
        for owner, name, proxy in proxies:
            proxy.active = False  # a module imported meanwhile may hold on to it
            if getattr(owner, name) is proxy:
                setattr(owner, name, proxy._theirs)


@contextlib.contextmanager
def kept_random_state() -> Iterator[None]:
    """Also undoes other threads' draws, such as a dataset's. Only for use before training."""
    states = random.getstate(), np.random.get_state()
    try:
        with own_random_streams():
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
