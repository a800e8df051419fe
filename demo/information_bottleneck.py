"""Fitting and compression (Shwartz-Ziv & Tishby 2017), and ReLU's lack of it (Saxe et al. 2018).

Trains a 12-10-7-5-4-3-2 network with tanh and with ReLU, prints the headline numbers, and draws
the papers' figures. To explore the runs: tensorboard --logdir runs/information_bottleneck
"""

import argparse
import itertools
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from matplotlib.figure import Figure
from numpy.polynomial.legendre import legval

import tb_layerstats as ls

ACTIVATIONS = {"tanh": "tanh", "relu": "ReLU"}
WIDTHS = (10, 7, 5, 4, 3)
BATCH_SIZE = 256


def make_task():
    """All 4,096 patterns of 12 bits, with a label that no rotation of the pattern changes.

    The papers' data may not be redistributed; this task is built the same way. The bits sit on an
    icosahedron's vertices, and the label thresholds a sum of their spherical power spectrum.
    """
    golden = (1 + 5**0.5) / 2
    corners = [(0, a, b) for a in (-1, 1) for b in (-golden, golden)]
    vertices = np.array([np.roll(corner, shift) for corner in corners for shift in range(3)])
    vertices /= np.linalg.norm(vertices, axis=1, keepdims=True)
    x = np.array(list(itertools.product((0, 1), repeat=12)), np.float32)
    coupling = legval(vertices @ vertices.T, [0.25, 1, 0.5])
    power = np.einsum("ni,ij,nj->n", x, coupling, x).round(6)
    threshold = min(np.unique(power), key=lambda level: abs(np.mean(power > level) - 0.5))
    return x, (power > threshold).astype(np.int32)


def train(log_dir, activation, epochs, seed):
    """Returns the accuracy on all patterns, and on the 20% that training leaves out."""
    keras.utils.set_random_seed(seed)
    x, y = make_task()
    seen, unseen = np.split(np.random.permutation(len(x)), [round(0.8 * len(x))])
    hidden = [keras.layers.Dense(width, activation, name=f"hidden_{width}") for width in WIDTHS]
    model = keras.Sequential(
        [keras.Input((12,)), *hidden, keras.layers.Dense(2, "softmax", name="output")]
    )
    batches = -(-len(seen) // BATCH_SIZE)
    model.compile(
        keras.optimizers.Adam(4e-4),
        "sparse_categorical_crossentropy",
        steps_per_execution=batches,  # an epoch in one call, as the steps are tiny
    )
    callback = ls.LayerStats(
        log_dir,
        data=(x, y),
        probe_size=len(x),
        estimator=ls.estimators.Binning(0.07),
        gradient_window="epoch",
    )
    # With arrays, fit() would spend most of each epoch on starting a new input pipeline.
    stream = tf.data.Dataset.from_tensor_slices((x[seen], y[seen]))
    stream = stream.shuffle(len(seen)).batch(BATCH_SIZE).repeat()
    model.fit(
        stream,
        epochs=epochs,
        steps_per_epoch=batches,
        shuffle=False,
        verbose=0,
        callbacks=[callback],
    )
    right = np.argmax(model(x), axis=1) == y
    return right.mean(), right[unseen].mean()


def peak_and_end(log_dir, layer, tensor, statistic):
    table = ls.read(log_dir)
    rows = (table["layer"] == layer) & (table["tensor"] == tensor)
    values = table["value"][rows & (table["statistic"] == statistic)]
    return values.max(), values[-1]


def draw(runs, path, plot):
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    axes = figure.subplots(1, len(runs), sharex=True, sharey=True)
    for ax, (activation, log_dir) in zip(axes, runs.items(), strict=True):
        plot(log_dir, ax).set_title(ACTIVATIONS[activation], loc="left", fontweight="bold")
        ax.tick_params(labelleft=True)
    figure.savefig(path, dpi=130)
    print(f"Wrote {path}")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logdir", type=Path, default=Path("runs/information_bottleneck"))
    parser.add_argument("--epochs", type=int, default=3000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    runs = {name: args.logdir / f"{name}-{args.seed}" for name in ACTIVATIONS}
    for activation, log_dir in runs.items():
        print(f"Training with {activation} for {args.epochs:,} epochs", flush=True)
        accuracy = train(log_dir, activation, args.epochs, args.seed)
        bits = peak_and_end(log_dir, f"hidden_{WIDTHS[-1]}", "output", "info_xt")
        snr = peak_and_end(log_dir, f"hidden_{WIDTHS[0]}", "kernel", "grad_snr")
        print("  accuracy: {:.3f} on all patterns, {:.3f} on unseen ones".format(*accuracy))
        print("  I(X;T) of the 3-unit layer, peak to end: {:.1f} to {:.1f} bits".format(*bits))
        print("  first layer's gradient SNR, peak to end: {:.2f} to {:.2f}".format(*snr))
    plots = {
        "information_plane": lambda run, ax: ls.figures.information_plane(run, by="step", ax=ax),
        "gradient_snr": lambda run, ax: ls.figures.gradient_snr(run, ax=ax),
    }
    for name, plot in plots.items():
        draw(runs, args.logdir / f"{name}-{args.seed}.png", plot)


if __name__ == "__main__":
    main()
