"""Trains in each of the named ways, while the real W&B client follows the event files."""

import sys

import numpy as np
import wandb

import tb_layerstats as ls

X = np.random.default_rng(0).normal(size=(32, 4)).astype("f4")
Y = X[:, :3].argmax(1)


def fit():
    import keras

    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, "softmax", name="fitted")])
    model.compile("sgd", "sparse_categorical_crossentropy")
    model.fit(X, Y, validation_data=(X, Y), callbacks=[ls.LayerStats("logs")], verbose=0)


def recorder():
    import keras

    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, name="recorded")])
    with ls.Recorder("logs/recorder", model) as recorder:
        recorder.record()


def watch():
    import torch

    model = torch.nn.ModuleDict({"watched": torch.nn.Linear(4, 3)})
    optimizer = torch.optim.SGD(model.parameters())
    with ls.watch(model, "logs/watch"):
        model["watched"](torch.from_numpy(X)).sum().backward()
        optimizer.step()


wandb.tensorboard.patch(root_logdir="logs")
with wandb.init(mode="offline", sync_tensorboard=True) as run:
    for name in sys.argv[1:]:
        globals()[name]()
