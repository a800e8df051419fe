"""How many bytes the default run of a small MLP leaves in its log_dir, and of what kind.

The data are scikit-learn's digits. To compare with another version of the package, run this file
by its path, with that version on PYTHONPATH.
"""

import argparse
import collections
import struct
import tempfile
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from tensorboard.compat.proto.event_pb2 import Event

import tb_layerstats as ls

RUNS = {
    "digits": {},
    "no-validation": {"validates": False},
    "two-classes": {"classes": 2},
    "shallow": {"widths": (64, 32)},
    "deep": {"widths": (32,) * 12},
}


def data(classes):
    pixels, digits = load_digits(return_X_y=True)
    x, y = np.float32(pixels / 16), digits % classes
    return (x[:1437], y[:1437]), (x[1437:], y[1437:])


def with_keras(folder, epochs, widths=(64, 32, 16, 8), classes=10, validates=True):
    import keras

    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(units, "relu") for units in widths]
    model = keras.Sequential([keras.Input((64,)), *hidden, keras.layers.Dense(classes, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    training, validation = data(classes)
    settings = {"epochs": epochs, "validation_data": validation if validates else None}
    model.fit(*training, **settings, verbose=0, callbacks=[ls.LayerStats(folder)])
    keras.backend.clear_session()  # Every run then has the same names.


def with_torch(folder, epochs, widths=(64, 32, 16, 8), classes=10, validates=True):
    import torch
    from torch import nn

    torch.manual_seed(0)
    model = nn.Sequential()
    for inputs, units in zip((64, *widths), widths, strict=False):
        model.extend([nn.Linear(inputs, units), nn.ReLU()])
    model.append(nn.Linear(widths[-1], classes))
    loss, optimizer = nn.CrossEntropyLoss(), torch.optim.Adam(model.parameters())
    (x, y), (x_test, y_test) = (map(torch.from_numpy, part) for part in data(classes))
    with ls.watch(model, folder, loss=loss) as recorder:
        for _ in range(epochs):
            model.train()
            for rows in torch.randperm(len(x)).split(32):
                optimizer.zero_grad()
                loss(model(x[rows]), y[rows]).backward()
                optimizer.step()
            if validates:
                with torch.no_grad():
                    loss(model.eval()(x_test), y_test)
            recorder.end_epoch()


def events_in(path):
    frames, position = path.read_bytes(), 0
    while position < len(frames):
        (length,) = struct.unpack_from("<Q", frames, position)
        yield Event.FromString(frames[position + 12 : position + 12 + length])
        position += length + 16


def bytes_by_kind(folder):
    sizes, points, kinds = collections.Counter(), collections.Counter(), {}
    paths = [path for path in Path(folder).rglob("*") if path.is_file()]
    for event in (e for path in sorted(paths) if "tfevents" in path.name for e in events_in(path)):
        sizes["graph"] += len(event.graph_def)
        for value in event.summary.value:
            plugin = value.metadata.plugin_data.plugin_name
            kind = kinds.setdefault(value.tag, value.tag if plugin == "layerstats" else plugin)
            sizes[kind] += value.ByteSize() - value.metadata.ByteSize()
            sizes["metadata"] += value.metadata.ByteSize()
            points[kind] += 1
    sizes["other"] = sum(path.stat().st_size for path in paths) - sizes.total()
    return +sizes, points


def main():
    trainers = {"keras": with_keras, "torch": with_torch}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frameworks", nargs="+", default=list(trainers), choices=trainers)
    parser.add_argument("--runs", nargs="+", default=list(RUNS), choices=RUNS)
    parser.add_argument("--epochs", type=int, default=10)
    args = parser.parse_args()
    for framework in args.frameworks:
        for run in args.runs:
            with tempfile.TemporaryDirectory() as folder:
                trainers[framework](folder, args.epochs, **RUNS[run])
                sizes, points = bytes_by_kind(folder)
            print(f"{framework}, {run}, {args.epochs} epochs: {sizes.total() / 1000:.0f} kB")
            for kind, size in sizes.most_common():
                count = f" in {points[kind]} points" * (kind in points)
                print(f"  {size / 1000:6.1f} {kind}{count}", flush=True)


if __name__ == "__main__":
    main()
