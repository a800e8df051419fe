"""Real training in each framework: run "a" is healthy, and "b" has its inputs left unscaled."""

import numpy as np

import tb_layerstats as ls

EPOCHS, BATCHES, BATCH = 4, 100, 16
LAST_STEP = EPOCHS * BATCHES
SCALES = {"a": 1, "b": 1000}


def examples(scale):
    """Training's and validation's inputs and classes."""
    x = np.random.default_rng(0).normal(size=(BATCHES * BATCH + 256, 8)).astype("float32")
    y = x[:, :3].argmax(axis=1)
    return (x[256:] * scale, y[256:]), (x[:256] * scale, y[:256])


def train_keras(logdir, scale):
    import keras

    keras.utils.set_random_seed(0)
    training, validation = examples(scale)
    hidden = [keras.layers.Dense(16, "tanh", name=name) for name in ("first", "second")]
    model = keras.Sequential([keras.Input((8,)), *hidden, keras.layers.Dense(3, "softmax")])
    model.compile(keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy", metrics=["acc"])
    model.fit(*training, BATCH, EPOCHS, 0, [ls.LayerStats(logdir)], validation_data=validation)


def train_torch(logdir, scale):
    import torch
    from torch import nn

    torch.manual_seed(0)
    (x, y), (held_x, held_y) = (map(torch.from_numpy, split) for split in examples(scale))
    model = nn.Sequential()
    for name, inputs in (("first", 8), ("second", 16)):
        model.add_module(name, nn.Linear(inputs, 16))
        model.add_module(f"{name}_tanh", nn.Tanh())
    model.add_module("head", nn.Linear(16, 3))
    criterion, optimizer = nn.CrossEntropyLoss(), torch.optim.Adam(model.parameters(), 3e-3)
    with ls.watch(model, logdir) as recorder:
        for _ in range(EPOCHS):
            model.train()
            for batch in torch.randperm(len(x)).split(BATCH):
                optimizer.zero_grad()
                loss = criterion(model(x[batch]), y[batch])
                loss.backward()
                optimizer.step()
            with torch.no_grad():
                scores = model.eval()(held_x)
                accuracy = (scores.argmax(1) == held_y).float().mean()
                recorder.log(loss=loss, val_loss=criterion(scores, held_y), val_acc=accuracy)
            recorder.end_epoch()


TRAINERS = {"keras": train_keras, "torch": train_torch}
