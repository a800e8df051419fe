"""Trains a tanh and a ReLU network on scikit-learn's handwritten digits. Needs no download.

python demo/digits.py --logdir runs/digits
tensorboard --logdir runs/digits
"""

import argparse
from pathlib import Path

import keras
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import tb_layerstats


def network(activation: str) -> keras.Model:
    hidden = [
        keras.layers.Dense(units, activation, name=f"hidden_{depth}")
        for depth, units in enumerate([64, 32, 16, 8], 1)
    ]
    output = keras.layers.Dense(10, "softmax", name="digit")
    model = keras.Sequential([keras.Input((64,)), *hidden, output])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def main(argv=None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--logdir", type=Path, default=Path("runs/digits"))
    parser.add_argument("--epochs", type=int, default=100)
    args = parser.parse_args(argv)

    pixels, digits = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(pixels / 16, digits, test_size=0.2, random_state=0)
    for activation in ("tanh", "relu"):
        print(f"Training the {activation} network for {args.epochs} epochs...", flush=True)
        keras.utils.set_random_seed(0)
        history = network(activation).fit(
            x,
            y,
            epochs=args.epochs,
            validation_data=(x_test, y_test),
            validation_batch_size=len(x_test),
            callbacks=[tb_layerstats.LayerStats(args.logdir / activation)],
            verbose=0,
        )
        print(f"  accuracy on held-out digits: {history.history['val_accuracy'][-1]:.1%}")
    print(f"See the Layer Stats tab of: tensorboard --logdir {args.logdir}")


if __name__ == "__main__":
    main()
