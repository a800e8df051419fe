"""Summary values built on the host, so that a whole measurement goes out in one write."""

import functools
import struct
import textwrap
from typing import TypeAlias

import numpy as np
from tensorboard.compat.proto import summary_pb2, tensor_pb2, types_pb2
from tensorboard.plugins.pr_curve.metadata import create_summary_metadata as pr_curve_metadata

from tb_layerstats.stats.precision_recall import THRESHOLDS
from tb_layerstats.storage import codec, logged, trace_codec, trackers
from tb_layerstats.storage.metadata import (
    FINDINGS_TAG,
    LOGS_TAG,
    PLUGIN_NAME,
    RECORD_TAG,
    TRACE_TAG,
)
from tb_layerstats.storage.record import Record
from tb_layerstats.storage.trace import Block

Value: TypeAlias = summary_pb2.Summary.Value
_FLOATS = {2: types_pb2.DT_HALF, 4: types_pb2.DT_FLOAT, 8: types_pb2.DT_DOUBLE}


@functools.lru_cache(maxsize=64)
def metadata(plugin: str, description: str | None = None) -> summary_pb2.SummaryMetadata:
    if plugin == "pr_curves":
        return pr_curve_metadata(None, description, THRESHOLDS)
    result = summary_pb2.SummaryMetadata(summary_description=description)
    result.plugin_data.plugin_name = plugin
    if plugin == PLUGIN_NAME:  # TensorBoard infers the class only for its own plugins.
        result.data_class = summary_pb2.DATA_CLASS_TENSOR
    return result


def scalar(tag: str, value: float) -> Value:
    return _numbers(tag, "scalars", np.array(value, "<f4"))


def further_scalar(tag: str, value: float) -> Value:
    """It leaves out the metadata, which TensorBoard takes from the tag's first `scalar`."""
    return Value(tag=tag, tensor={"dtype": types_pb2.DT_FLOAT, "float_val": [value]})


def histogram(tag: str, buckets: np.ndarray) -> Value:
    """It is stored in float32, unless that would round a count or move an edge visibly."""
    low, high = buckets.item(0), buckets.item(-2)
    size = max(-low, high)
    edges_fit = not size or (1e-30 < size < 1e30 and high - low > size / 100)
    fits = edges_fit and max(buckets[:, 2].tolist()) <= 2**24
    return _numbers(tag, "histograms", buckets.astype("<f4" if fits else "<f8"))


def stock_histogram(tag: str, buckets: np.ndarray) -> Value:
    return _numbers(tag, "histograms", buckets.astype("<f8"))


def pr_curve(tag: str, rows: np.ndarray) -> Value:
    """It is stored in float16 if that holds every count exactly. The ratios keep three digits."""
    fits = rows[:4, 0].sum() <= 2048 and not trackers.are_listening()  # W&B cannot read float16.
    return _numbers(tag, "pr_curves", rows.astype("<f2" if fits else "<f4"))


def image(tag: str, png: bytes) -> Value:
    return _strings(tag, "images", (3,), image_strings(png))


def record(measured: Record) -> Value:
    return encoded_record(codec.encode(measured))


def encoded_record(data: bytes) -> Value:
    return _strings(RECORD_TAG, PLUGIN_NAME, (), [data])


def trace(block: Block) -> Value:
    """Write it at the step `block.first`, so that TensorBoard drops only what it replaces."""
    return _strings(TRACE_TAG, PLUGIN_NAME, (), [trace_codec.encode(block)])


def logs(block: logged.LogBlock) -> Value:
    """Like a block of the trace, it is written at the step `block.first`."""
    return _strings(LOGS_TAG, PLUGIN_NAME, (), [logged.encode(block)])


def findings(text: str) -> Value:
    """For the Text dashboard. As a block of code, no name in it can be taken for Markdown."""
    return _strings(FINDINGS_TAG, "text", (), [textwrap.indent(text, "    ").encode()])


def keras_model(config: str) -> Value:
    """A model's JSON, as the graph dashboard reads it."""
    value = _strings("keras", "graph_keras_model", (), [config.encode()])
    value.metadata.plugin_data.content = b"1"
    return value


def image_strings(png: bytes) -> list[bytes]:
    """Width, height and file, as the image dashboard reads them."""
    return [*(b"%d" % size for size in struct.unpack_from(">II", png, 16)), png]


def _numbers(tag: str, plugin: str, array: np.ndarray) -> Value:
    value = _value(tag, plugin, array.shape, _FLOATS[array.itemsize])
    value.tensor.tensor_content = array.tobytes()
    return value


def _strings(tag: str, plugin: str, shape: tuple[int, ...], strings: list[bytes]) -> Value:
    value = _value(tag, plugin, shape, types_pb2.DT_STRING)
    value.tensor.string_val.extend(strings)
    return value


def _value(tag: str, plugin: str, shape: tuple[int, ...], dtype: int) -> Value:
    value = Value.FromString(_blank(plugin, shape, dtype))
    value.tag = tag
    return value


@functools.lru_cache(maxsize=256)
def _blank(plugin: str, shape: tuple[int, ...], dtype: int) -> bytes:
    """Parsing these bytes is several times as fast as building the nested messages."""
    tensor = tensor_pb2.TensorProto(dtype=dtype, tensor_shape={"dim": [{"size": n} for n in shape]})
    return Value(metadata=metadata(plugin), tensor=tensor).SerializeToString()
