"""Event files with records of known content, written without TensorFlow."""

import time
from pathlib import Path

import google_crc32c
import numpy as np
from tensorboard.compat.proto import event_pb2, summary_pb2
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.util.tensor_util import make_tensor_proto

from tb_layerstats.storage import codec, trace_codec
from tb_layerstats.storage.metadata import PLUGIN_NAME, RECORD_TAG, TRACE_TAG, histogram_tag
from tb_layerstats.storage.record import RUN, Layer, Moment, Record, Tensor
from tb_layerstats.storage.trace import NO_NORMS, ROW, Block, Flag, LayerNorms

EPOCH_LENGTH = 100


class Log:
    """One event file. Every write is on disk when it returns."""

    def __init__(self, folder):
        Path(folder).mkdir(parents=True, exist_ok=True)
        self.path = Path(folder, f"events.out.tfevents.{time.time_ns()}.test")
        self._write(event_pb2.Event(file_version="brain.Event:2"))

    def record(self, record):
        self.tensor(record.moment.step, RECORD_TAG, codec.encode(record))

    def trace(self, rows, detail=NO_NORMS):
        block = Block(int(rows["step"][0]), rows, detail)
        self.tensor(block.first, TRACE_TAG, trace_codec.encode(block))

    def hparams(self, values):
        self._write(event_pb2.Event(summary=hparams_pb(values)))

    def histogram(self, step, kind, layer, tensor, values):
        counts, edges = np.histogram(values, 30)
        buckets = np.stack([edges[:-1], edges[1:], counts], axis=1)
        self.tensor(step, histogram_tag(kind, layer, tensor), buckets, "histograms")

    def tensor(self, step, tag, value, plugin=PLUGIN_NAME):
        event = event_pb2.Event(step=step)
        summary = event.summary.value.add(tag=tag, tensor=make_tensor_proto(value))
        summary.metadata.plugin_data.plugin_name = plugin
        summary.metadata.data_class = summary_pb2.DATA_CLASS_TENSOR
        self._write(event)

    def _write(self, event):
        event.wall_time = time.time()
        data = event.SerializeToString()
        with self.path.open("ab") as file:
            file.write(_checked(len(data).to_bytes(8, "little")) + _checked(data))


def _checked(data):
    """With its checksum. TensorBoard's own writer takes a second for three megabytes."""
    crc = google_crc32c.value(data)
    return data + (((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32).to_bytes(4, "little")


def dense_names(count, first=0):
    return [f"dense_{i}" if i else "dense" for i in range(first, first + count)]


def make_record(step, names, seed=0, change=None, sources="", **moment):
    """A healthy network of Dense layers at `step`. `change(tensor, statistics)` may edit a row."""
    noise = np.random.default_rng([seed, step])
    learned = step / (step + 300)
    rows = {RUN: {"probe_size": 1024, "label_entropy": np.log2(10), "learning_rate": 1e-3}}
    if step:
        rows[RUN] |= {"window": 32, "logs/loss": 2.3 * (1.02 - learned) + seed / 10}
        rows[RUN] |= {"noise_scale": 20 + step / 4, "grad_global_norm": 3 - 2 * learned}
    for i, name in enumerate(names):
        depth = (i + 1) / len(names)
        for variable, shape, size in [("kernel", (32, 32), 6), ("bias", (32,), 0.5)]:
            row = {"weight_norm": size * (1 + depth * learned), "weight_mean": 0.01 * depth}
            row |= {"weight_std": 0.2, "average_norm": 1, "zero_rows": 0, "weight_nonfinite": 0}
            if step:
                std = size * 0.05 * (1 + depth) * noise.uniform(0.9, 1.1)
                snr = 0.15 + 2 * (1 - learned) ** 2 * (1 + depth)
                row |= {"grad_mean_norm": snr * std, "grad_std_norm": std, "grad_snr": snr}
                row |= {"grad_norm": std * np.hypot(1, snr), "update_ratio": 2e-3 * (2 - learned)}
                row |= {"grad_abs_mean": std / 40, "grad_std": std / 32, "grad_nonfinite": 0}
            rows[Tensor(name, variable, "weight", shape, trainable=True)] = row
        rows[Tensor(name, "output", "activation", (32,), is_output=depth == 1)] = {
            "activation_mean": 0.3 + depth * learned,
            "activation_std": 0.5 + depth * learned,
            "activation_nonfinite": 0,
            "dead_fraction": 0.1 * depth * learned,
            "info_xt": 9 - depth * (2 + 3 * learned),
            "info_ty": 2 - depth + learned * (0.5 + 1.5 * depth),
            "info_xt_at_ceiling": 0,
            "info_ty_at_ceiling": 0,
        }
    if change:
        for tensor, statistics in rows.items():
            change(tensor, statistics)
    epoch, epoch_step = divmod(step, EPOCH_LENGTH)
    defaults = {"epoch_length": EPOCH_LENGTH, "batch_size": 64, "estimator": "Adaptive(noise=0.1)"}
    layers = [Layer(name, "Dense", "relu") for name in names]
    moment = Moment(step, epoch, epoch_step, **defaults | moment)
    return Record.build(moment, layers, rows, sources)


def write_run(folder, names, steps, seed=0, change=None, histograms=False, **moment):
    log = Log(folder)
    for step in steps:
        log.record(make_record(step, names, seed, change, **moment))
        for name in names if histograms else []:
            values = np.random.default_rng(step).normal(0, 1 + step / 1000, 500)
            log.histogram(step, "weight", name, "kernel", values)
            log.histogram(step, "activation", name, "output", np.maximum(values, 0))
            if step:
                log.histogram(step, "gradient", name, "kernel", values / step)
    return log


def make_rows(steps, spike=None, nan=None):
    """A calm trace. It leaps for three steps from `spike` on, and is NaN from `nan` on."""
    rows = np.zeros(steps, ROW)
    rows["step"] = np.arange(1, steps + 1)
    rows["epoch"], rows["batch"] = (
        np.arange(steps) // EPOCH_LENGTH,
        np.arange(steps) % EPOCH_LENGTH + 1,
    )
    noise = np.random.default_rng(0).uniform(0.95, 1.05, (2, steps))
    rows["loss"], rows["grad_global_norm"] = noise[0] * (0.5 + 20 / (10 + rows["step"])), noise[1]
    rows["learning_rate"], rows["flags"] = 1e-3, Flag.HAS_LOSS | Flag.HAS_NORM | Flag.ONE_RATE
    if spike:
        leap = rows[spike - 1 : spike + 2]
        leap["loss"], leap["grad_global_norm"] = [40, 50, 30], 60
        leap["flags"] |= Flag.LOSS_LEAP | Flag.NORM_LEAP
    if nan:
        rows["loss"][nan - 1 :] = rows["grad_global_norm"][nan - 1 :] = np.nan
    return rows


def write_spike(log, names, steps, spike, nan=None):
    """Layer i has a norm of i + 1, and at the spike the second layer has 50 times its own."""
    around = np.arange(spike - 48, spike + 40)
    norms = np.tile(np.arange(1, len(names) + 1, dtype=np.float32), (len(around), 1))
    norms[48:51, 1] *= 50
    log.trace(make_rows(steps, spike, nan), LayerNorms(around, tuple(names), norms))
