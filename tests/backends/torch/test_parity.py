"""The same network, weights and batches give the same numbers under Keras and PyTorch."""

import numpy as np
import pytest
import torch
from torch import nn

import tb_layerstats as ls
from tb_layerstats.storage.logdir import load_folder
from tests.backends.torch.loops import BATCH, STEPS, batches, seeded, train
from tests.support import Table

NAMES = {"conv": "0", "relu": "1", "pool": "2", "hidden": "4", "tanh": "5", "out": "6"}
TENSORS = {"kernel": "weight"}


def test_keras_and_pytorch_record_the_same_numbers(tmp_path):
    keras = pytest.importorskip("keras")
    layers = keras.layers
    ours = seeded(
        lambda: nn.Sequential(
            *(nn.Conv2d(2, 5, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
            *(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3)),
        )
    )
    with torch.no_grad():
        ours[0].bias[0] = -50
        ours[4].weight[:, 2] = 0
    theirs = keras.Sequential(
        [
            keras.Input((6, 6, 2)),
            layers.Conv2D(5, 3, name="conv"),
            layers.ReLU(name="relu"),
            layers.GlobalAveragePooling2D(name="pool"),
            layers.Dense(7, name="hidden"),
            layers.Activation("tanh", name="tanh"),
            layers.Dense(3, name="out"),
        ]
    )
    values = [parameter.detach().numpy() for parameter in ours.parameters()]
    theirs.set_weights([v.transpose(2, 3, 1, 0) if v.ndim == 4 else v.T for v in values])
    data = batches((2, 6, 6))
    x, y = map(torch.cat, zip(*data, strict=True))
    schedule = ls.schedule.epochs(1)

    theirs.compile(
        keras.optimizers.SGD(0.5), keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    )
    callback = ls.LayerStats(tmp_path / "keras", schedule=schedule)
    inputs = x.permute(0, 2, 3, 1).numpy()
    theirs.fit(inputs, y.numpy(), BATCH, shuffle=False, verbose=0, callbacks=[callback])
    loss = nn.CrossEntropyLoss()
    with ls.watch(ours, tmp_path / "torch", loss=loss, schedule=schedule) as recorder:
        train(ours, torch.optim.SGD(ours.parameters(), 0.5), loss, data)
        recorder.end_epoch()

    for folder in ("keras/train", "torch"):
        assert load_folder(str(tmp_path / folder)).moments[-1].optimizer == "SGD"
    expected, found = Table(tmp_path / "keras").cells, Table(tmp_path / "torch")
    del expected[STEPS, "", "", "logs/loss"]  # Keras logs the epoch's mean.
    assert len(expected) > 200
    for (step, layer, tensor, statistic), value in expected.items():
        key = step, NAMES.get(layer, ""), TENSORS.get(tensor, tensor), statistic
        np.testing.assert_allclose(found[key], value, 2e-3, 1e-6, err_msg=str(key))
