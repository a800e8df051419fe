"""What the callback adds to `fit()` on Fashion-MNIST, and on a transformer with random text.

The time runs from before `import tb_layerstats` until every callback has ended, in a new process.
"""

import argparse
import math
import tempfile

from benchmarks import measurement, pairs

EPOCHS = 10
OBSERVERS = {
    "mlp": ["none", "ours", "no trace"],
    "cnn": ["none", "ours"],
    "transformer": ["none", "ours"],
}


def mlp():
    import keras

    hidden = [keras.layers.Dense(units, "relu") for units in (1024, 20, 20, 20)]
    model = keras.Sequential([keras.Input((784,)), *hidden, keras.layers.Dense(10, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def batches(x, y, size=128):
    """One endless iterator, as ending one can stall for seconds, whatever the callbacks."""
    import tensorflow as tf

    x, y = tf.Variable(x), tf.Variable(y)
    rows = tf.data.Dataset.range(x.shape[0]).shuffle(x.shape[0]).batch(size).repeat()
    return rows.map(lambda at: (tf.gather(x, at), tf.gather(y, at))).prefetch(2)


def fit(model, data, epochs, steps, callbacks):
    model.fit(
        data, epochs=epochs, steps_per_epoch=steps, shuffle=False, verbose=0, callbacks=callbacks
    )


def job(network, steps):
    """The model, its data, the number of epochs and the steps in each."""
    if network == "transformer":
        model, x, y = measurement.transformer()
        return model, batches(x, y, 16), 1, steps
    from demo import fashion_mnist

    (x, y), _ = fashion_mnist.load()
    model = mlp() if network == "mlp" else fashion_mnist.cnn()
    return model, batches(x.reshape(-1, *model.input_shape[1:]), y), EPOCHS, math.ceil(len(x) / 128)


def contestant(network, observer, folder, steps):
    import keras

    keras.utils.set_random_seed(0)
    work = job(network, int(steps))
    callbacks = [keras.callbacks.LambdaCallback(on_train_end=lambda _: pairs.finish())]
    pairs.start()
    if observer != "none":
        import tb_layerstats as ls

        callbacks.insert(0, ls.LayerStats(folder, trace=observer == "ours"))
    fit(*work, callbacks)


def compare(network, observers, args):
    results = {observer: [] for observer in observers}
    for turn in range(args.rounds):
        order = observers[turn % len(observers) :] + observers[: turn % len(observers)]
        with tempfile.TemporaryDirectory() as folder:
            lines = [["--contestant", network, o, f"{folder}/{o}", args.steps] for o in order]
            for observer, result in zip(order, pairs.race(__spec__.name, *lines), strict=True):
                results[observer].append(result)
    pairs.print_extras(network, results)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", default=list(OBSERVERS), choices=OBSERVERS)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--steps", type=int, default=1000, help="of the transformer")
    parser.add_argument("--contestant", nargs=4, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.contestant:
        return contestant(*args.contestant)
    for network in args.networks:
        compare(network, OBSERVERS[network], args)


if __name__ == "__main__":
    main()
