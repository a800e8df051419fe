"""The numbers that training logged, at any step. docs/format.md describes their bytes."""

import json
import zlib
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tb_layerstats.storage.codec import UnreadableRecord, sealed, unsealed
from tb_layerstats.storage.metadata import LOGS_VERSION
from tb_layerstats.storage.trace_codec import MAX_BLOCK_BYTES, from_planes, to_planes

POINT = np.dtype([("step", "<i8"), ("epoch", "<i4"), ("value", "<f8")])
Logged = dict[str, np.ndarray]
"""The `POINT`s of each statistic, such as "logs/reward", by rising step."""


class LogBlock(NamedTuple):
    """The numbers of one write. They replace all that was written for `first` and later steps."""

    first: int
    logged: Logged


def joined(blocks: Iterable[LogBlock]) -> Logged:
    """Takes blocks in the order written."""
    parts: dict[str, list[np.ndarray]] = {}
    replaced_from = np.inf
    for first, logged in reversed(list(blocks)):
        for name, points in logged.items():
            if len(kept := points[points["step"] < replaced_from]):
                parts.setdefault(name, []).append(kept)
        replaced_from = min(replaced_from, first)
    return {name: np.concatenate(parts[name][::-1]) for name in sorted(parts)}


def encode(block: LogBlock) -> bytes:
    counts = {name: len(points) for name, points in block.logged.items()}
    points = np.concatenate([np.empty(0, POINT), *block.logged.values()])
    points["step"] = np.diff(points["step"], prepend=block.first)
    header = json.dumps([block.first, counts], separators=(",", ":")).encode()
    return sealed(zlib.compress(header + b"\n" + to_planes(points)), LOGS_VERSION)


def decode(data: bytes) -> LogBlock:
    """Raises `UnreadableRecord`, and nothing else, for bytes that are not a block."""
    body = unsealed(data, LOGS_VERSION)
    try:
        header, _, raw = zlib.decompressobj().decompress(body, MAX_BLOCK_BYTES).partition(b"\n")
        first, counts = json.loads(header)
        ends = np.cumsum([0, *counts.values()])
        points = from_planes(raw, 0, ends[-1], POINT)
        points["step"] = first + np.cumsum(points["step"])
        return LogBlock(int(first), dict(zip(counts, np.split(points, ends[1:-1]), strict=False)))
    except (zlib.error, ValueError, TypeError, AttributeError, OverflowError) as error:
        raise UnreadableRecord(str(error)) from error
