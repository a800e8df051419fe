"""fit() on a device that has the megabytes given. It prints the weights' checksum and warnings."""

import json
import os
import sys
import zlib

folder, megabytes, kind = sys.argv[1:]
os.environ["TF_CPU_ALLOCATOR_USE_BFC"] = "true"
os.environ["TF_CPU_BFC_MEM_LIMIT_IN_MB"] = megabytes
os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"  # oneDNN brings an allocator with no limit.

import numpy as np  # noqa: E402
import tensorflow as tf  # noqa: E402
from keras import layers  # noqa: E402

import tb_layerstats as ls  # noqa: E402
from tb_layerstats.memory import Usage  # noqa: E402
from tests.backends.keras.models import Y, fit, reset, stack  # noqa: E402
from tests.support import our_warnings  # noqa: E402


class Greedy(layers.Layer):
    """Takes 400 MB for a moment, in training only."""

    def call(self, x, training=False):
        pieces = [tf.fill([1 << 20], tf.reduce_max(x) + at) for at in range(100 * training)]
        with tf.control_dependencies(pieces):
            return x + 0 * sum(piece[-1] for piece in pieces)


def usage():
    """The limit is on TensorFlow's allocator, which stands in for the host."""
    held = tf.config.experimental.get_memory_info("CPU:0")
    return Usage(held["current"], held["peak"], (int(megabytes) << 20) - held["peak"])


ls.memory.host_usage = usage
reset()
if kind == "weights":
    x, batch_size = np.ones((16, 1024), "float32"), 4
    hidden = [layers.Dense(1024, "tanh") for _ in range(8)]
else:
    x, batch_size = np.ones((8, 4, 1024), "float32"), 4
    hidden = [layers.Dense(1024, "tanh") for _ in range(8)]
    hidden += [layers.BatchNormalization(), layers.Dropout(0.5), Greedy(), layers.Flatten()]
model = stack(*hidden, shape=x.shape[1:])
before = tf.config.experimental.get_memory_info("CPU:0")["current"]
with our_warnings() as said:
    callbacks = [ls.LayerStats(folder, probe_size=4)] if folder != "-" else []
    fit(model, *callbacks, x=x, y=Y[: len(x)], batch_size=batch_size, epochs=1)
memory = tf.config.experimental.get_memory_info("CPU:0")
checksum = zlib.crc32(b"".join(weight.numpy().tobytes() for weight in model.weights))
kept = memory["current"] - before
print(json.dumps({"checksum": checksum, "said": said, "kept": kept, "peak": memory["peak"]}))
