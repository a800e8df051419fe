"""Trains a small network on two half moons, and replays the run as one animation.

python demo/replay.py --logdir runs/moons -o moons.gif
"""

import argparse
from pathlib import Path

import keras
from sklearn.datasets import make_moons

import tb_layerstats as ls

VIEWS = ["boundary", "features", "probabilities", "loss", "metric", "activations"]


def network() -> keras.Model:
    model = keras.Sequential(
        [
            keras.Input((2,)),
            keras.layers.Dense(16, "tanh", name="hidden_1"),
            keras.layers.Dense(8, "tanh", name="hidden_2"),
            keras.layers.Dense(2, "tanh", name="plane"),
            keras.layers.Dense(1, "sigmoid", name="moon"),
        ]
    )
    model.compile(keras.optimizers.Adam(0.004), "binary_crossentropy", metrics=["accuracy"])
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--logdir", type=Path, default=Path("runs/moons"))
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("-o", "--output", type=Path, help="by default replay.gif in the logdir")
    args = parser.parse_args()

    keras.utils.set_random_seed(0)
    x, y = make_moons(512, noise=0.14, random_state=0)
    print(f"Training for {args.epochs} epochs...", flush=True)
    network().fit(
        x,
        y,
        epochs=args.epochs,
        validation_data=make_moons(256, noise=0.14, random_state=1),
        callbacks=[ls.LayerStats(args.logdir, schedule=ls.schedule.epochs(1), snapshots=True)],
        verbose=0,
    )

    replay = ls.Replay(args.logdir)
    print(f"Drawing {len(replay.steps)} frames...", flush=True)
    print("Wrote", replay.animate(VIEWS, args.output or args.logdir / "replay.gif", fps=8))


if __name__ == "__main__":
    main()
