"""Trains two sound networks and a sick one on scikit-learn's digits. Needs no download.

python demo/digits.py --logdir runs/digits
tensorboard --logdir runs/digits
"""

import argparse
from pathlib import Path

import keras
from keras.optimizers import Adam
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import tb_layerstats

RUNS = {"tanh": ("tanh", 1e-3), "relu": ("relu", 1e-3), "too_fast": ("relu", 0.5)}
SICK_EPOCHS = 20


def network(activation: str) -> keras.Model:
    hidden = [
        keras.layers.Dense(units, activation, name=f"hidden_{depth}")
        for depth, units in enumerate([64, 32, 16, 8], 1)
    ]
    output = keras.layers.Dense(10, "softmax", name="digit")
    return keras.Sequential([keras.Input((64,)), *hidden, output])


def main(argv=None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--logdir", type=Path, default=Path("runs/digits"))
    parser.add_argument("--epochs", type=int, default=100)
    args = parser.parse_args(argv)

    pixels, digits = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(pixels / 16, digits, test_size=0.2, random_state=0)
    for name, (activation, rate) in RUNS.items():
        epochs = min(args.epochs, SICK_EPOCHS) if name == "too_fast" else args.epochs
        print(f"Training {name} at a rate of {rate} for {epochs} epochs...", flush=True)
        keras.utils.set_random_seed(0)
        model = network(activation)
        model.compile(Adam(rate), "sparse_categorical_crossentropy", metrics=["accuracy"])
        history = model.fit(
            x,
            y,
            epochs=epochs,
            validation_data=(x_test, y_test),
            validation_batch_size=len(x_test),
            callbacks=[tb_layerstats.LayerStats(args.logdir / name)],
            verbose=0,
        )
        print(f"  accuracy on held-out digits: {history.history['val_accuracy'][-1]:.1%}")
    print(f"See the Layer Stats tab of: tensorboard --logdir {args.logdir}")


if __name__ == "__main__":
    main()
