"""What the callback adds to `fit()` on Fashion-MNIST, at batch size 128.

The time runs from before `import tb_layerstats` until every callback has ended, in a new process.
"""

import argparse
import math
import tempfile

from benchmarks import pairs

EPOCHS = 10
OBSERVERS = {"mlp": ["none", "ours", "no trace"], "cnn": ["none", "ours"]}


def mlp():
    import keras

    hidden = [keras.layers.Dense(units, "relu") for units in (1024, 20, 20, 20)]
    model = keras.Sequential([keras.Input((784,)), *hidden, keras.layers.Dense(10, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def batches(x, y):
    """One endless iterator, as ending one can stall for seconds, whatever the callbacks."""
    import tensorflow as tf

    x, y = tf.Variable(x), tf.Variable(y)
    rows = tf.data.Dataset.range(x.shape[0]).shuffle(x.shape[0]).batch(128).repeat()
    return rows.map(lambda at: (tf.gather(x, at), tf.gather(y, at))).prefetch(2)


def fit(model, data, epochs, steps, callbacks):
    model.fit(
        data, epochs=epochs, steps_per_epoch=steps, shuffle=False, verbose=0, callbacks=callbacks
    )


def contestant(network, observer, folder):
    import keras

    from demo import fashion_mnist

    (x, y), _ = fashion_mnist.load()
    keras.utils.set_random_seed(0)
    model = mlp() if network == "mlp" else fashion_mnist.cnn()
    data = batches(x.reshape(-1, *model.input_shape[1:]), y)
    callbacks = [keras.callbacks.LambdaCallback(on_train_end=lambda _: pairs.finish())]
    pairs.start()
    if observer != "none":
        import tb_layerstats as ls

        callbacks.insert(0, ls.LayerStats(folder, trace=observer == "ours"))
    fit(model, data, EPOCHS, math.ceil(len(x) / 128), callbacks)


def compare(network, observers, rounds):
    times = {observer: [] for observer in observers}
    for turn in range(rounds):
        order = observers[turn % len(observers) :] + observers[: turn % len(observers)]
        with tempfile.TemporaryDirectory() as folder:
            lines = [["--contestant", network, o, f"{folder}/{o}"] for o in order]
            for observer, result in zip(order, pairs.race(__spec__.name, *lines), strict=True):
                times[observer].append(result["seconds"])
    print(f"{network}, {EPOCHS} epochs: {pairs.spread(times['none'])} s with no callback")
    for other in observers[1:]:
        extra = [a / b - 1 for a, b in zip(times[other], times["none"], strict=True)]
        print(f"  {other}: {pairs.spread(extra, '{:+.1%}')}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", default=list(OBSERVERS), choices=OBSERVERS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--contestant", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.contestant:
        return contestant(*args.contestant)
    for network in args.networks:
        compare(network, OBSERVERS[network], args.rounds)


if __name__ == "__main__":
    main()
