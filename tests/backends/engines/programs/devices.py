"""Trains on one device, and then with and without the callback on two, under JAX."""

import os
import sys

os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"

import keras
from keras import distribution, layers

import tb_layerstats as ls
from tests.backends.keras.models import X, Y, assert_same_state, fit, reset, stack
from tests.support import quiet


def train(strategy, *callbacks):
    reset()
    distribution.set_distribution(strategy)
    hidden = layers.Dense(8, "tanh", name="hidden"), layers.BatchNormalization(name="norm")
    model = stack(*hidden, ls.SummaryLayer(name="seen"), steps_per_execution=2)
    fit(model, *callbacks, validation_data=(X, Y))
    return model


folder, kind = sys.argv[1:]
strategy = distribution.DataParallel()
if kind == "ModelParallel":
    layout = distribution.LayoutMap(distribution.DeviceMesh((1, 2), ["batch", "model"]))
    layout["hidden/kernel"] = (None, "model")
    strategy = keras.distribution.ModelParallel(layout_map=layout, batch_dim_name="batch")
with quiet():
    train(None, ls.LayerStats(f"{folder}/one", gradient_window=2))
    model = train(strategy, ls.LayerStats(f"{folder}/two", gradient_window=2))
assert len(model.weights[0].value.sharding.device_set) == 2
assert_same_state(model, train(strategy), 1e-6)
