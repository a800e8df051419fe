"""Encodes records as bytes, and decodes them."""

import dataclasses
import functools
import operator
import zlib
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np
from google.protobuf.message import DecodeError

from tb_layerstats.storage import record_pb2 as pb
from tb_layerstats.storage.damage import Damage, Flaw
from tb_layerstats.storage.metadata import FORMAT_VERSION
from tb_layerstats.storage.record import Column, Layer, Layout, Moment, Record, Tensor
from tb_layerstats.words import counted

MAX_LAYOUT_BYTES = 16 << 20
_NARROW, _WIDE = np.dtype("<f4"), np.dtype("<f8")
_MOMENT_FIELDS = dataclasses.fields(Moment)
_Decoded = TypeVar("_Decoded")


class UnreadableRecord(ValueError):
    """The bytes are damaged."""


class NewerRecord(UnreadableRecord):
    """The bytes have a higher format version than this package can read."""


def encode(record: Record) -> bytes:
    layers, tensors = record.layout.layers, record.layout.tensors
    body = pb.Record(
        moment=pb.Moment(**vars(record.moment)),
        layout=_encode_layout(layers, tensors, record.layout.sources),
        columns=[_encode_column(name, c, len(tensors)) for name, c in record.columns.items()],
    ).SerializeToString()
    return sealed(body, FORMAT_VERSION)


def decode(data: bytes) -> Record:
    """Raises `UnreadableRecord`, and nothing else, for bytes that are not a record."""
    try:
        message = pb.Record.FromString(unsealed(data, FORMAT_VERSION))
        layout = _decode_layout(message.layout)
        size = len(layout.tensors)
        columns = {c.statistic: _decode_column(c, size) for c in message.columns}
        return Record(_decode_moment(message.moment), layout, columns)
    except (DecodeError, UnicodeDecodeError, zlib.error) as error:
        raise UnreadableRecord(str(error)) from error


def sealed(body: bytes, version: int) -> bytes:
    return pb.Envelope(version=version, record=body, checksum=zlib.crc32(body)).SerializeToString()


def unsealed(data: bytes, newest: int) -> bytes:
    try:
        envelope = pb.Envelope.FromString(data)
    except DecodeError as error:
        raise UnreadableRecord(str(error)) from error
    if not envelope.version or zlib.crc32(envelope.record) != envelope.checksum:
        raise UnreadableRecord("its checksum does not match")
    if envelope.version > newest:
        raise NewerRecord(f"it has format {envelope.version}")
    return envelope.record


def decode_all(
    decode: Callable[[bytes], _Decoded], blobs: Iterable[bytes], noun: str
) -> tuple[list[_Decoded], list[Damage]]:
    """Returns what can be decoded, and what was skipped."""
    decoded, damaged, newer = [], 0, 0
    for blob in blobs:
        try:
            decoded.append(decode(blob))
        except NewerRecord:
            newer += 1
        except UnreadableRecord:
            damaged += 1
    damage = []
    if damaged:
        damage.append(Damage(Flaw.DAMAGED, f"Skipped {counted(damaged, f'damaged {noun}')}."))
    if newer:
        notice = f"Skipped {counted(newer, noun)} in a newer format. {Flaw.NEWER.cure}"
        damage.append(Damage(Flaw.NEWER, notice))
    return decoded, damage


@functools.lru_cache(maxsize=1)
def _encode_layout(layers: tuple[Layer, ...], tensors: tuple[Tensor, ...], sources: str) -> bytes:
    """Most records have the layout of the one before."""
    message = pb.Layout(sources=sources)
    for layer in layers:
        message.layers.add(**layer._asdict())
    for tensor in tensors:  # The last axis becomes 0, which is what a missing field reads as.
        message.tensors.add(**tensor._asdict()).unit_axis += 1
    return zlib.compress(message.SerializeToString())


def _encode_column(statistic: str, column: Column, size: int) -> pb.Column:
    present = np.zeros(size, bool)
    present[column.rows] = True
    wide = _needs_64_bits(column.values)
    return pb.Column(
        statistic=statistic,
        present=np.packbits(present).tobytes(),
        values=column.values.astype(_WIDE if wide else _NARROW).tobytes(),
        wide=wide,
    )


def _needs_64_bits(values: np.ndarray) -> bool:
    """Whether float32 would round a large count, or lose a vanishing or exploding value."""
    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    return bool(np.any((sizes > 2**24) | (sizes < np.finfo(np.float32).tiny)))


def _decode_column(message: pb.Column, size: int) -> Column:
    rows, values = _shared_rows(message.present[: (size + 7) // 8], size), message.values
    width = _WIDE if message.wide else _NARROW
    if rows is None or len(values) != width.itemsize * len(rows):
        raise UnreadableRecord(f"the values of {message.statistic!r} do not fit its layout")
    return Column(rows, np.frombuffer(values, width))


@functools.lru_cache(maxsize=256)
def _shared_rows(present: bytes, size: int) -> np.ndarray | None:
    # Records repeat a few sets of rows, and a copy for each would take more room than the values.
    rows = np.flatnonzero(np.unpackbits(np.frombuffer(present, np.uint8)))
    rows.flags.writeable = False
    return None if len(rows) and rows[-1] >= size else rows


@functools.lru_cache(maxsize=32)
def _decode_layout(data: bytes) -> Layout:
    inflater = zlib.decompressobj()
    raw = inflater.decompress(data, MAX_LAYOUT_BYTES)
    if not inflater.eof:
        raise UnreadableRecord(f"its layout is cut short or over {MAX_LAYOUT_BYTES >> 20} MiB")
    message = pb.Layout.FromString(raw)
    layers = map(Layer._make, map(operator.attrgetter(*Layer._fields), message.layers))
    stored = map(Tensor._make, map(operator.attrgetter(*Tensor._fields), message.tensors))
    tensors = (t._replace(shape=tuple(t.shape), unit_axis=t.unit_axis - 1) for t in stored)
    return Layout(tuple(layers), tuple(tensors), message.sources)


def _decode_moment(message: pb.Moment) -> Moment:
    values: dict[str, Any] = {}
    for field in _MOMENT_FIELDS:
        value = getattr(message, field.name)
        values[field.name] = tuple(value) if field.default == () else value
    return Moment(**values)
