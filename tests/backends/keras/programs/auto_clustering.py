"""fit() while XLA takes over parts of the graph: plain, and mirrored on two devices."""

import os
import sys
from pathlib import Path

os.environ["TF_XLA_FLAGS"] = "--tf_xla_auto_jit=2 --tf_xla_cpu_global_jit"

import tensorflow as tf

cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)

from keras import layers  # noqa: E402

import tb_layerstats as ls  # noqa: E402
from tests.backends.keras.models import IDS, Y, assert_same_state, fit, reset, stack  # noqa: E402
from tests.support import quiet  # noqa: E402


def train(strategy, folder):
    reset()
    with strategy.scope():
        hidden = [layers.Embedding(20, 4, name="ids"), layers.Flatten()]
        model = stack(*hidden, shape=(7,), dtype="int32")
    callbacks = [ls.LayerStats(Path(sys.argv[1], folder), gradient_window=3)] if folder else []
    with quiet():
        fit(model, *callbacks, x=IDS, y=Y, epochs=3)
        fit(model, x=IDS, y=Y, epochs=1)
    return model


plain = train(tf.distribute.get_strategy(), None)
assert_same_state(train(tf.distribute.get_strategy(), "one"), plain, 1e-5)
assert_same_state(train(tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]), "two"), plain, 1e-5)
