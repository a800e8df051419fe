"""Trains a small network on three spirals, and replays the run as one animation.

python demo/replay.py --logdir runs/spirals -o spirals.gif
"""

import argparse
from pathlib import Path

import keras
import numpy as np

import tb_layerstats as ls

VIEWS = ["boundary", "features", "probabilities", "loss", "activations", "gradients"]


def spirals(count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    arm = np.arange(count) % 3
    radius = np.sqrt(rng.uniform(0.02, 1, count))
    angle = 2 * np.pi * arm / 3 + 3.5 * radius + rng.normal(0, 0.28, count)
    return 2 * radius[:, None] * np.stack([np.cos(angle), np.sin(angle)], axis=1), arm


def network() -> keras.Model:
    model = keras.Sequential(
        [
            keras.Input((2,)),
            keras.layers.Dense(16, "tanh", name="hidden_1"),
            keras.layers.Dense(16, "tanh", name="hidden_2"),
            keras.layers.Dense(2, "tanh", name="plane"),
            keras.layers.Dense(3, "softmax", name="arm"),
        ]
    )
    model.compile(
        keras.optimizers.Adam(0.005), "sparse_categorical_crossentropy", metrics=["accuracy"]
    )
    return model


def main(argv=None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--logdir", type=Path, default=Path("runs/spirals"))
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("-o", "--output", type=Path, help="by default replay.gif in the logdir")
    args = parser.parse_args(argv)

    keras.utils.set_random_seed(0)
    x, y = spirals(512, seed=0)
    print(f"Training for {args.epochs} epochs...", flush=True)
    network().fit(
        x,
        y,
        epochs=args.epochs,
        validation_data=spirals(512, seed=1),
        callbacks=[ls.LayerStats(args.logdir, schedule=ls.schedule.epochs(1), snapshots=True)],
        verbose=0,
    )

    replay = ls.Replay(args.logdir)
    print(f"Drawing {len(replay.steps)} frames...", flush=True)
    print("Wrote", replay.animate(VIEWS, args.output or args.logdir / "replay.gif", fps=8))


if __name__ == "__main__":
    main()
