"""The frames of an event file, and a reader that finds the records around any damage.

TensorBoard's own reader stops at the first bad byte, and trusts a length before it has the data.
A frame is: length (8 bytes), its checksum (4), the event, its checksum (4).
"""

import os
import re
import struct
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import google_crc32c
import numpy as np
from google.protobuf.message import DecodeError
from tensorboard.compat.proto import event_pb2

from tb_layerstats.storage import files
from tb_layerstats.storage.metadata import HPARAMS_TAG, LOGS_TAG, PLUGIN_NAME, RECORD_TAG, TRACE_TAG

_HEADER = struct.Struct("<QI")
_FOOTER_BYTES = 4
_TAG_BYTES = 256
_SCAN_BYTES = 1 << 20
MAX_EVENT_BYTES = 64 << 20
"""Larger events are other plugins' (graphs, images) and are stepped over unread."""


class Link(NamedTuple):
    """What a file's first event says of the file before it."""

    key: str
    size: int

    def __str__(self) -> str:
        return f"tb_layerstats, after {self.size} bytes of {self.key}"


_LINK = re.compile(r"tb_layerstats, after (\d{1,18}) bytes of (.+)")


class EventFile:
    """Iterates over encoded records, and gathers the trace, the logs and the HParams as it goes.

    A further iteration reads only what has been added since.
    """

    def __init__(self, path: str) -> None:
        self.path, self.name = path, os.path.basename(path)
        self.blocks: list[bytes] = []
        self.log_blocks: list[bytes] = []
        self.hparams = b""
        self.size, self.is_read = 0, False
        self.skipped_bytes = 0
        self.torn_bytes = 0
        """Those of a last frame that is right as far as it goes."""
        self.follows: Link | None = None
        self.first_step: int | None = None
        """That of the first record."""
        self.wall_time = 0.0
        """That of the last of our events."""
        self._position = 0

    def __iter__(self) -> Iterator[bytes]:
        prefix, self.is_read = f"{PLUGIN_NAME}/".encode(), False
        for start, data in self._events():
            if start and prefix not in data and HPARAMS_TAG.encode() not in data[:_TAG_BYTES]:
                continue
            try:
                event = event_pb2.Event.FromString(data)
            except (DecodeError, UnicodeDecodeError):
                self.skipped_bytes += len(data)
                continue
            self.wall_time = event.wall_time
            if not start and (link := _LINK.fullmatch(event.source_metadata.writer)):
                self.follows = Link(link[2], int(link[1]))
            for value in event.summary.value:
                if value.tag == RECORD_TAG:
                    self.first_step = event.step if self.first_step is None else self.first_step
                    yield from value.tensor.string_val[:1] or [b""]
                elif value.tag == TRACE_TAG:
                    self.blocks += value.tensor.string_val[:1] or [b""]
                elif value.tag == LOGS_TAG:
                    self.log_blocks += value.tensor.string_val[:1] or [b""]
                elif value.tag == HPARAMS_TAG:
                    self.hparams = value.metadata.plugin_data.content
        self.is_read = True

    def _events(self) -> Iterator[tuple[int, bytes]]:
        """Yields each intact event with its position."""
        self.torn_bytes = 0
        self.size = end = files.size(self.path)
        with files.open_binary(self.path) as file:
            while (position := self._position) < end:
                file.seek(position)
                length = _length(file.read(_HEADER.size))
                after = position + _HEADER.size + (length or 0) + _FOOTER_BYTES
                intact = length is not None and after <= end
                if length is not None and intact and length <= MAX_EVENT_BYTES:
                    data = file.read(length)
                    intact = _checksum(data) == int.from_bytes(file.read(_FOOTER_BYTES), "little")
                    if intact:
                        yield position, data
                if not intact:  # A torn frame is shorter than it says, and others may follow it.
                    is_torn = after > end and (length is not None or end - position < _HEADER.size)
                    after = _next_header(file, position + 1, end)
                    if is_torn and after == end:
                        # If the file has grown meanwhile, a writer is finishing the frame.
                        self.torn_bytes = (end - position) * (files.size(self.path) <= end)
                        return
                    self.skipped_bytes += after - position
                self._position = after


def frame(event: bytes) -> bytes:
    header = _HEADER.pack(len(event), _checksum(len(event).to_bytes(8, "little")))
    return header + event + _checksum(event).to_bytes(_FOOTER_BYTES, "little")


def is_whole(frames: bytes) -> bool:
    """Whether the bytes end where a frame does."""
    position = 0
    while (length := _length(frames[position : position + _HEADER.size])) is not None:
        position += _HEADER.size + length + _FOOTER_BYTES
    return position == len(frames)


def _checksum(data: bytes) -> int:
    crc = int(google_crc32c.value(data))
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _length(header: bytes) -> int | None:
    if len(header) < _HEADER.size:
        return None
    length, checksum = _HEADER.unpack(header)
    return length if _checksum(header[:8]) == checksum else None


def _next_header(file: BinaryIO, start: int, end: int) -> int:
    """The position of the next header with a right checksum, or `end`."""
    stride = 4096  # Damage is usually short, so the search starts with small reads.
    while start < end:
        file.seek(start)
        block = file.read(stride + _HEADER.size - 1)
        if len(block) < _HEADER.size:
            break
        # Only a length from 1 to 4 GiB is worth a checksum.
        lengths = np.ndarray((len(block) - _HEADER.size + 1,), "<u8", block, strides=(1,))
        for offset in np.flatnonzero((lengths > 0) & (lengths < 2**32)).tolist():
            if _length(block[offset : offset + _HEADER.size]) is not None:
                return start + offset
        start += stride
        stride = min(2 * stride, _SCAN_BYTES)
    return end
