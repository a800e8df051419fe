"""The frames of an event file, and a reader that finds the records around any damage.

TensorBoard's own reader stops at the first bad byte, and trusts a length before it has the data.
A frame is: length (8 bytes), its checksum (4), the event, its checksum (4).
"""

import struct
from collections.abc import Iterator
from typing import BinaryIO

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


class EventFile:
    """Iterates over encoded records, and gathers the trace, the logs and the HParams as it goes.

    Afterwards `skipped_bytes` says how much was unreadable.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self.skipped_bytes = 0
        self.blocks: list[bytes] = []
        self.log_blocks: list[bytes] = []
        self.hparams = b""

    def __iter__(self) -> Iterator[bytes]:
        prefix, self.blocks, self.log_blocks = f"{PLUGIN_NAME}/".encode(), [], []
        for data in self._events():
            if prefix not in data and HPARAMS_TAG.encode() not in data[:_TAG_BYTES]:
                continue
            try:
                event = event_pb2.Event.FromString(data)
            except (DecodeError, UnicodeDecodeError):
                self.skipped_bytes += len(data)
                continue
            for value in event.summary.value:
                if value.tag == RECORD_TAG:
                    yield from value.tensor.string_val[:1] or [b""]
                elif value.tag == TRACE_TAG:
                    self.blocks += value.tensor.string_val[:1] or [b""]
                elif value.tag == LOGS_TAG:
                    self.log_blocks += value.tensor.string_val[:1] or [b""]
                elif value.tag == HPARAMS_TAG:
                    self.hparams = value.metadata.plugin_data.content

    def _events(self) -> Iterator[bytes]:
        self.skipped_bytes = 0
        position, end = 0, files.size(self.path)
        with files.open_binary(self.path) as file:
            while position < end:
                file.seek(position)
                length = _length(file.read(_HEADER.size))
                after = position + _HEADER.size + (length or 0) + _FOOTER_BYTES
                intact = length is not None and after <= end
                if length is not None and intact and length <= MAX_EVENT_BYTES:
                    data = file.read(length)
                    intact = _checksum(data) == int.from_bytes(file.read(_FOOTER_BYTES), "little")
                    if intact:
                        yield data
                if not intact:  # A torn frame is shorter than it says, and others may follow it.
                    after = _next_header(file, position + 1, end)
                    self.skipped_bytes += after - position
                position = after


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
