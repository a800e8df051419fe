"""Carries what the other ranks know to the first, which alone writes.

They use the job's key-value store and no collective. So no rank but the first ever waits, and it
waits only for ranks that have said that they are watching, and only for a limited time.
"""

import contextlib
import time
import zlib
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from tb_layerstats.backends.torch import private
from tb_layerstats.backends.torch.distributed import rank, world_size
from tb_layerstats.backends.torch.ranks.mailboxes import Mailboxes

Topic = tuple[Any, ...]
"""A kind of message, and then numbers that grow from one message of that kind to the next."""
_MOST_TIMEOUTS = 2
"""After this many timeouts, the first rank stops waiting for that kind of message."""
_MOST_HELD = 64
"""The first rank holds so many messages of one kind from one rank, until it asks for them."""
_JOINING = 1 << 48
"""Under `join()`, places count on from here."""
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
        self.place = 0
        """Names the latest step alike on all ranks that ran it. Later steps have greater ones."""
        self.readers: dict[str, Callable[[int, Any], None]] = {}
        """Each takes the rank and the value of all messages of its kind, as they are collected."""
        self._timeouts: Counter[str] = Counter()
        self._latest: dict[tuple[str, int], Topic] = {}
        self._held: dict[tuple[str, int], deque[tuple[Topic, Any]]]
        self._held = defaultdict(lambda: deque(maxlen=_MOST_HELD))

    def connect(self, names: Sequence[str]) -> None:
        """The n-th watchers of models with these parameter `names` belong together."""
        if self._others:
            signature = zlib.crc32(" ".join(names).encode())
            _watches[signature] += 1
            prefix = f"tb_layerstats/{signature}/{_watches[signature]}"
            self._store = dist.PrefixStore(prefix, private.default_store())
            if not self.rank:
                self._withdraw_news()
            self._mailboxes = Mailboxes(self._store, self.rank, world_size())
            self.is_connected = True

    def close(self) -> None:
        self._held.clear()
        if self.is_connected and not self.rank:
            with contextlib.suppress(RuntimeError):  # The store may have gone, and the keys too.
                self._mailboxes.close()
                self._withdraw_news()

    def end_steps(self, count: int) -> None:
        wrapper = self.data_parallel()
        self.may_be_out_of_step |= wrapper is not None and private.is_joining(wrapper)
        self.place = self.now() if self.may_be_out_of_step else self.place + count

    def now(self) -> int:
        """Names the present moment alike on all ranks."""
        wrapper = self.data_parallel() if self.may_be_out_of_step else None
        return self.place if wrapper is None else _JOINING + private.collectives_of(wrapper)

    def check_all_watch(self) -> None:
        """Call it after the first step, which has had to wait for every rank."""
        self.all_are_watching = self.is_connected and self.all_watch()

    def all_watch(self) -> bool:
        return self._mailboxes.all_are_open()

    def send(self, topic: Topic, value: object) -> None:
        self._mailboxes.send((topic, value))

    def receive(self, topic: Topic, seconds: float) -> list[Any] | None:
        """Each other rank's value, or None unless all of them have sent one."""
        self.collect(topic, seconds)
        values = []
        for each in self._others:
            held = self._held[topic[0], each]
            while held and held[0][0] < topic:
                held.popleft()
            values += [held.popleft()[1]] if held and held[0][0] == topic else []
            if not held:  # The same topic may come again.
                self._latest.pop((topic[0], each), None)
        return values if len(values) == len(self._others) else None

    def collect(self, topic: Topic, seconds: float) -> None:
        """Empties the store. It waits that long for ranks that have not come as far as `topic`."""
        kind, end = topic[0], time.monotonic() + seconds
        while True:
            for sender, (sent, value) in self._mailboxes.collect():
                self._latest[sent[0], sender] = sent
                if sent[0] in self.readers:
                    self.readers[sent[0]](sender, value)
                else:
                    self._held[sent[0], sender].append((sent, value))
            behind = [each for each in self._others if self._latest.get((kind, each), ()) < topic]
            is_patient = seconds and self._timeouts[kind] < _MOST_TIMEOUTS
            if not (behind and is_patient and self.all_watch()):
                return
            if not self._mailboxes.wait_for(behind, end - time.monotonic()):
                self._timeouts[kind] += 1
                return

    def announce(self, turn: int) -> None:
        """The first rank tells the others of a turn. The news stands until two turns later."""
        self._store.set(f"news/{turn % 2}", str(turn))

    def was_announced(self, turn: int) -> bool:
        # This reads a key without blocking.
        return bool(self._store.compare_set(f"news/{turn % 2}", "?", "?") == str(turn).encode())

    def _withdraw_news(self) -> None:
        for parity in range(2):
            self._store.delete_key(f"news/{parity}")
