"""A queue of messages from each rank to the first, in the job's key-value store.

A rank's header says that it is watching, and how many pieces it has put into its queue. Reading a
key that is not there blocks, so only keys that nobody else may delete are read in that way.
"""

import contextlib
import datetime
import io
import os
import pickle
import uuid
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist

_PIECE = 4 << 20
"""The store refuses values of over 8 MB."""
_MOST_UNREAD = 256
"""With so many of its pieces in the store, a rank takes it that nobody reads them."""


class _Header(NamedTuple):
    node: str
    restarts: str
    """Each node's `torchrun` has its own count, and a change of members is not counted."""
    sender: str
    """Tells the watchers of different attempts apart."""
    pieces: int = 0


class Mailboxes:
    """`torchrun` keeps the store across restarts, so each rank begins by emptying its own queue."""

    def __init__(self, store: dist.Store, rank: int, ranks: int) -> None:
        self._store, self._rank, self._ranks = store, rank, range(ranks)
        node, restarts = os.getenv("GROUP_RANK", ""), os.getenv("TORCHELASTIC_RESTART_COUNT", "")
        self._header = _Header(node, restarts, uuid.uuid4().hex[:12])
        self._read: dict[str, int] = {}
        """On the first rank, the pieces that it has taken from each sender."""
        self._headers: list[_Header] = []
        self._all_are_open = self._has_seen_first = False
        self._clear(rank)
        store.multi_set([str(rank)], [pickle.dumps(tuple(self._header))])

    def all_are_open(self) -> bool:
        if not self._all_are_open and self._store.check([*map(str, self._ranks)]):
            self._has_seen_first = True
            self._all_are_open = self._rank > 0 or self._read_headers()
        return self._all_are_open

    def send(self, message: object) -> None:
        """It never waits for the first rank, which may even have yet to begin."""
        is_first_there, count = self._store.check(["0"]), self._header.pieces
        if self._has_seen_first and not is_first_there:
            return self._clear(self._rank)
        self._has_seen_first = is_first_there
        if count >= _MOST_UNREAD and self._store.check([f"{self._rank}/{count - _MOST_UNREAD}"]):
            return
        data = pickle.dumps(message)
        pieces = [data[start : start + _PIECE] for start in range(0, len(data), _PIECE)]
        keys = [f"{self._rank}/{count + piece}" for piece in range(len(pieces))]
        self._header = self._header._replace(pieces=count + len(pieces))
        self._store.multi_set(
            [*keys, str(self._rank)], [*pieces, pickle.dumps(tuple(self._header))]
        )

    def collect(self) -> Iterator[tuple[int, Any]]:
        """Takes all that has been sent out of the store, and yields each message with its rank."""
        if not (self.all_are_open() and self._read_headers()):
            return
        unread = [self._unread(rank) for rank in self._ranks]
        keys = [key for each in unread for key in each]
        if not (keys and self._store.check(keys)):
            return
        pieces = dict(zip(keys, self._store.multi_get(keys), strict=True))
        self._read = {header.sender: header.pieces for header in self._headers}
        for key in keys:
            self._store.delete_key(key)
        for rank, own in enumerate(unread):
            stream = io.BytesIO(data := b"".join(map(pieces.pop, own)))
            while stream.tell() < len(data):
                yield rank, pickle.load(stream)

    def wait_for(self, ranks: Sequence[int], seconds: float) -> bool:
        """Whether each of these ranks sends more, after the last `collect`, within that time."""
        keys = [f"{rank}/{self._headers[rank].pieces}" for rank in ranks]
        with contextlib.suppress(RuntimeError):
            if seconds > 0.001:  # The store takes a timeout of zero for none.
                self._store.wait(keys, datetime.timedelta(seconds=seconds))
                return True
        return False

    def close(self) -> None:
        """The first rank deletes all keys, its own first, so that the others stop sending."""
        for rank in () if self._rank else self._ranks:
            self._clear(rank)

    def _read_headers(self) -> bool:
        """Returns False if one of them is known to be of an earlier attempt."""
        keys, own = [*map(str, self._ranks)], self._header
        if not self._store.check(keys):
            return False
        self._headers = [_Header(*pickle.loads(each)) for each in self._store.multi_get(keys)]
        return all(each.restarts == own.restarts for each in self._headers if each.node == own.node)

    def _unread(self, rank: int) -> list[str]:
        header = self._headers[rank]
        return [f"{rank}/{at}" for at in range(self._read.get(header.sender, 0), header.pieces)]

    def _clear(self, rank: int) -> None:
        # This reads a key without blocking. It gives back the "?" if there is none.
        if (header := self._store.compare_set(str(rank), "?", "?")) != b"?":
            self._store.delete_key(str(rank))
            for piece in reversed(range(_Header(*pickle.loads(header)).pieces)):
                if not self._store.delete_key(f"{rank}/{piece}"):
                    break
