"""What the callback adds to the first epoch of a model of very many small layers.

Most of that epoch is tracing. The time runs from before `import tb_layerstats` until every callback
has ended, in a new process.
"""

import argparse
import sys
import tempfile

from benchmarks import pairs

WIDTH, BATCH, STEPS = 16, 32, 64


def deep(layers):
    import keras

    sys.setrecursionlimit(10_000)  # Keras recurses through the layers as it builds the model.
    hidden = [keras.layers.Dense(WIDTH, "tanh") for _ in range(layers - 1)]
    model = keras.Sequential([keras.Input((WIDTH,)), *hidden, keras.layers.Dense(10, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy")
    return model


def examples():
    import numpy as np

    rng = np.random.default_rng(0)
    count = BATCH * STEPS
    return rng.normal(size=(count, WIDTH)).astype("float32"), rng.integers(10, size=count)


def contestant(layers, observer, folder):
    import keras

    keras.utils.set_random_seed(0)
    model, (x, y) = deep(int(layers)), examples()
    callbacks = [keras.callbacks.LambdaCallback(on_train_end=lambda _: pairs.finish())]
    pairs.start()
    if observer == "ours":
        import tb_layerstats as ls

        callbacks.insert(0, ls.LayerStats(folder))
    model.fit(x, y, batch_size=BATCH, verbose=0, callbacks=callbacks)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--contestant", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.contestant:
        return contestant(*args.contestant)
    rounds = []
    for _ in range(args.rounds):
        with tempfile.TemporaryDirectory() as folder:
            lines = [["--contestant", args.layers, each, folder] for each in ("ours", "none")]
            rounds.append(pairs.race(__spec__.name, *lines))
    print(f"{args.layers:,} layers, {STEPS} steps, ours against no callback:")
    pairs.print_ratios(rounds, seconds="s", peak="MB")


if __name__ == "__main__":
    main()
