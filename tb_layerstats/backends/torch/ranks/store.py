"""Carries what the other ranks know to the first, which alone writes.

They use the job's key-value store and no collective. So no rank but the first ever waits, and it
waits only for ranks that have said that they are watching, and only for a limited time.
"""

import datetime
import pickle
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from tb_layerstats.backends.torch import private
from tb_layerstats.backends.torch.distributed import rank, world_size

_MOST_TIMEOUTS = 2
"""After this many timeouts, the first rank stops waiting for that kind of topic."""
_PIECE = 4 << 20
"""The store refuses values of over 8 MB."""
_watches: Counter[int] = Counter()


class Ranks:
    def __init__(self) -> None:
        self.rank, self._others = rank(), range(1, world_size())
        self.is_connected = False
        """Whether `connect` has opened the store."""
        self.all_are_watching = False
        """Whether `check_all_watch` has found every rank of several watching."""
        self.data_parallel: Callable[[], DistributedDataParallel | None] = lambda: None
        self.may_be_out_of_step = False
        """Under `join()`, ranks may have run different numbers of steps."""
        self.place = 0, 0
        """Names the latest step alike on all ranks that ran it. Later steps compare as greater."""
        self._timeouts: Counter[str] = Counter()
        self._posts: Counter[tuple[str, int]] = Counter()

    def connect(self, names: Sequence[str]) -> None:
        """The n-th watchers of models with these parameter `names` belong together."""
        if self._others:
            signature = zlib.crc32(" ".join(names).encode())
            _watches[signature] += 1
            prefix = f"tb_layerstats/{signature}/{_watches[signature]}"
            self._store = dist.PrefixStore(prefix, private.default_store())
            self._store.set(f"watching/{self.rank}", "")
            self.is_connected = True

    def end_steps(self, count: int) -> None:
        wrapper = self.data_parallel()
        self.may_be_out_of_step |= wrapper is not None and private.is_joining(wrapper)
        self.place = self.now() if self.may_be_out_of_step else (0, self.place[1] + count)

    def now(self) -> tuple[int, int]:
        """Names the present moment alike on all ranks."""
        wrapper = self.data_parallel() if self.may_be_out_of_step else None
        return self.place if wrapper is None else (1, private.collectives_of(wrapper))

    def check_all_watch(self) -> None:
        """Call it after the first step, which has had to wait for every rank."""
        self.all_are_watching = self.is_connected and self.all_watch()

    def all_watch(self) -> bool:
        return bool(self._store.check([f"watching/{each}" for each in (0, *self._others)]))

    def send(self, topic: str, value: object) -> None:
        data = pickle.dumps(value)
        starts = range(0, len(data), _PIECE)
        for piece, start in enumerate(starts):
            self._store.set(f"{topic}/{self.rank}/{piece}", data[start : start + _PIECE])
        self._store.set(f"{topic}/{self.rank}", str(len(starts)))

    def receive(self, topic: str, seconds: float) -> list[Any] | None:
        """Each other rank's value, or None unless all of them have sent one."""
        keys = [f"{topic}/{each}" for each in self._others]
        if not self._store.check(keys):
            kind = topic.partition("/")[0]
            if self._timeouts[kind] >= _MOST_TIMEOUTS or not self.all_watch():
                return None
            try:
                self._store.wait(keys, datetime.timedelta(seconds=seconds))
            except RuntimeError:
                self._timeouts[kind] += 1
                return None
        return [self._take(key) for key in keys]

    def post(self, topic: str, value: object) -> None:
        """Sends the next of a series of values."""
        self.send(f"{topic}/{self._posts[topic, self.rank]}", value)
        self._posts[topic, self.rank] += 1

    def take_post(self, topic: str, sender: int, seconds: float) -> Any:
        """That rank's next value, or None if it has not come in time."""
        key = f"{topic}/{self._posts[topic, sender]}/{sender}"
        if not self._store.check([key]):
            if not seconds or self._timeouts[topic]:
                return None
            try:
                self._store.wait([key], datetime.timedelta(seconds=seconds))
            except RuntimeError:
                self._timeouts[topic] += 1
                return None
        self._posts[topic, sender] += 1
        return self._take(key)

    def announce(self, news: str) -> None:
        self._store.set(news, "")

    def was_announced(self, news: str) -> bool:
        return bool(self._store.check([news]))

    def _take(self, key: str) -> Any:
        pieces = [f"{key}/{piece}" for piece in range(int(self._store.get(key)))]
        data = b"".join(map(self._store.get, pieces))
        for each in (key, *pieces):
            self._store.delete_key(each)
        return pickle.loads(data)
