"""Encodes blocks of the trace as bytes, and decodes them. docs/format.md describes the bytes."""

import json
import struct
import zlib

import numpy as np

from tb_layerstats.storage.codec import UnreadableRecord, sealed, unsealed
from tb_layerstats.storage.metadata import TRACE_VERSION
from tb_layerstats.storage.trace import NO_NORMS, ROW, Block, LayerNorms

MAX_BLOCK_BYTES = 64 << 20
_HEADER = struct.Struct("<qIII")
"""The first step, and the numbers of rows, of steps with layers' norms, and of bytes of names."""
_COUNTERS = ("step", "epoch", "batch")


def encode(block: Block) -> bytes:
    rows, (steps, layers, norms) = block.rows.copy(), block.detail
    for name in _COUNTERS:
        rows[name][1:] -= block.rows[name][:-1]
    names = json.dumps(layers).encode() if len(steps) else b""
    parts = (
        _HEADER.pack(block.first, len(rows), len(steps), len(names)),
        to_planes(rows),
        names,
        to_planes(steps.astype("<i8")),
        to_planes(norms.astype("<f4").ravel()),
    )
    return sealed(zlib.compress(b"".join(parts)), TRACE_VERSION)


def decode(data: bytes) -> Block:
    """Raises `UnreadableRecord`, and nothing else, for bytes that are not a block."""
    body = unsealed(data, TRACE_VERSION)
    try:
        raw = zlib.decompressobj().decompress(body, MAX_BLOCK_BYTES)
        first, count, detailed, name_bytes = _HEADER.unpack_from(raw)
        rows = from_planes(raw, _HEADER.size, count, ROW)
        for name in _COUNTERS:
            np.cumsum(rows[name], out=rows[name])
        if not detailed:
            return Block(first, rows, NO_NORMS)
        start = _HEADER.size + rows.nbytes + name_bytes
        layers = tuple(map(str, json.loads(raw[start - name_bytes : start])))
        steps = from_planes(raw, start, detailed, np.dtype("<i8"))
        norms = from_planes(raw, start + steps.nbytes, detailed * len(layers), np.dtype("<f4"))
        return Block(first, rows, LayerNorms(steps, layers, norms.reshape(detailed, len(layers))))
    except (zlib.error, struct.error, ValueError, TypeError) as error:
        raise UnreadableRecord(str(error)) from error


def to_planes(values: np.ndarray) -> bytes:
    """Groups all first bytes, then all second ones, and so on, which compresses far better."""
    return values.view(np.uint8).reshape(len(values), values.itemsize).T.tobytes()


def from_planes(raw: bytes, offset: int, count: int, dtype: np.dtype) -> np.ndarray:
    planes = np.frombuffer(raw, np.uint8, count * dtype.itemsize, offset)
    return planes.reshape(dtype.itemsize, count).T.copy().ravel().view(dtype)
