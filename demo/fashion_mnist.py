"""Trains a small CNN on Fashion-MNIST (Zalando Research).

    python demo/fashion_mnist.py --logdir runs/fashion
    tensorboard --logdir runs/fashion

The data comes from --data, or from Debian's dataset-fashion-mnist, or else Keras downloads it.
"""

import argparse
import gzip
from pathlib import Path

import keras
import numpy as np
from keras import layers

import tb_layerstats

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")


def load(folder: Path | None = None) -> list[tuple[np.ndarray, np.ndarray]]:
    """The training and the test set: images of shape (28, 28, 1) in [0, 1], and labels."""
    if folder or DEBIAN_FOLDER.is_dir():
        sets = [read_set(folder or DEBIAN_FOLDER, name) for name in ("train", "t10k")]
    else:
        sets = keras.datasets.fashion_mnist.load_data()
    return [(x.reshape(-1, 28, 28, 1).astype("float32") / 255, y) for x, y in sets]


def read_set(folder: Path, name: str) -> tuple[np.ndarray, np.ndarray]:
    def read(stem: str, header: int) -> np.ndarray:
        packed, plain = folder / f"{stem}.gz", folder / stem
        if not packed.exists() and not plain.exists():
            raise SystemExit(f"{packed} is missing. --data must hold the four IDX files.")
        data = gzip.decompress(packed.read_bytes()) if packed.exists() else plain.read_bytes()
        return np.frombuffer(data, np.uint8, offset=header)

    return read(f"{name}-images-idx3-ubyte", 16), read(f"{name}-labels-idx1-ubyte", 8)


def cnn() -> keras.Model:
    model = keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            layers.Conv2D(16, 3, activation="relu", name="conv_1"),
            layers.MaxPooling2D(name="pool_1"),
            layers.Conv2D(32, 3, activation="relu", name="conv_2"),
            layers.MaxPooling2D(name="pool_2"),
            layers.Flatten(name="flatten"),
            layers.Dense(64, "relu", name="hidden"),
            layers.Dense(10, "softmax", name="garment"),
        ]
    )
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def main(argv=None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--logdir", type=Path, default=Path("runs/fashion"))
    parser.add_argument("--data", type=Path, help="a folder with the four IDX files")
    parser.add_argument("--epochs", type=int, default=10)
    args = parser.parse_args(argv)

    train, test = load(args.data)
    keras.utils.set_random_seed(0)
    callback = tb_layerstats.LayerStats(args.logdir)
    cnn().fit(
        *train, batch_size=128, epochs=args.epochs, validation_data=test, callbacks=[callback]
    )
    print(f"See the Layer Stats tab of: tensorboard --logdir {args.logdir}")


if __name__ == "__main__":
    main()
