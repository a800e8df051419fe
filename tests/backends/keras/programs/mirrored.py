"""fit() on one device, mirrored on two and split over two, into subfolders of the folder given."""

import sys
from pathlib import Path

import tensorflow as tf

cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)

from keras import layers  # noqa: E402

import tb_layerstats as ls  # noqa: E402
from tests.backends.keras.models import IDS, Y, assert_same_state, fit, reset, stack  # noqa: E402
from tests.support import quiet  # noqa: E402


class Elsewhere(layers.Embedding):
    def build(self, shape):
        with tf.device("CPU:1"):
            super().build(shape)


def train(strategy, folder, embedding=layers.Embedding):
    reset()
    with strategy.scope():
        hidden = [embedding(20, 4, name="ids"), ls.SummaryLayer(), layers.Flatten()]
        model = stack(*hidden, shape=(7,), dtype="int32")
    options = {"gradient_window": 4, "check_numerics": True, "histogram_freq": 1}
    callbacks = [ls.LayerStats(Path(sys.argv[1], folder), **options)] if folder else []
    with quiet():
        fit(model, *callbacks, x=IDS, y=Y, validation_data=(IDS[:41], Y[:41]))
    return model


two = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
train(tf.distribute.get_strategy(), "one")
split = train(tf.distribute.get_strategy(), "split", Elsewhere)
assert len({weight.value.device for weight in split.weights}) == 2
assert_same_state(train(two, "two"), train(two, None))
