"""What the callback adds to `fit()` on Fashion-MNIST, at batch size 128.

"whole" runs from before `import tb_layerstats` until every callback has ended, in a new process.
"idle" covers epochs in which no gradient window is open.
"""

import argparse
import math
import tempfile

from benchmarks import pairs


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


def contestant(network, span, observer, epochs, folder):
    import keras

    from demo import fashion_mnist

    (x, y), _ = fashion_mnist.load()
    keras.utils.set_random_seed(0)
    model = mlp() if network == "mlp" else fashion_mnist.cnn()
    data = batches(x.reshape(-1, *model.input_shape[1:]), y)
    callbacks = []
    if span == "whole":
        pairs.start()
    else:
        marks = {1: pairs.start, 1 + epochs: pairs.finish}
        mark = keras.callbacks.LambdaCallback(lambda epoch, _: marks.get(epoch, lambda: None)())
        callbacks, epochs = [mark], epochs + 2
    if observer == "stock":
        callbacks.append(keras.callbacks.TensorBoard(folder, histogram_freq=1))
    elif observer == "ours":
        import tb_layerstats as ls

        schedule = ls.schedule.epochs(epochs) if span == "idle" else None
        callbacks.append(ls.LayerStats(folder, schedule=schedule))
    callbacks.append(keras.callbacks.LambdaCallback(on_train_end=lambda _: pairs.finish()))
    steps = math.ceil(len(x) / 128)
    model.fit(
        data, epochs=epochs, steps_per_epoch=steps, shuffle=False, verbose=0, callbacks=callbacks
    )


def compare(network, span, observers, epochs, rounds):
    times = {observer: [] for observer in observers}
    for turn in range(rounds):
        order = observers[turn % len(observers) :] + observers[: turn % len(observers)]
        with tempfile.TemporaryDirectory() as folder:
            lines = [["--contestant", network, span, o, epochs, f"{folder}/{o}"] for o in order]
            for observer, result in zip(order, pairs.race(__spec__.name, *lines), strict=True):
                times[observer].append(result["seconds"])
    print(f"{network}, {span}, {epochs} epochs: {pairs.spread(times['none'])} s with no callback")
    for one, other in (("ours", "none"), ("ours", "stock"), ("again", "none")):
        if {one, other} <= set(times):
            extra = [a / b - 1 for a, b in zip(times[one], times[other], strict=True)]
            print(f"  {one} against {other}: {pairs.spread(extra, '{:+.1%}')}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", default=["mlp", "cnn"], choices=["mlp", "cnn"])
    parser.add_argument("--spans", nargs="+", default=["whole", "idle"], choices=["whole", "idle"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--contestant", nargs=5, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.contestant:
        network, span, observer, epochs, folder = args.contestant
        return contestant(network, span, observer, int(epochs), folder)
    for network in args.networks:
        for span in args.spans:
            # "again" is a second run with no callback: its gap to the first is the noise.
            third = {("mlp", "whole"): ["stock"], ("mlp", "idle"): ["again"]}.get((network, span))
            epochs = 10 if span == "whole" else {"mlp": 6, "cnn": 3}[network]
            compare(network, span, ["none", "ours", *(third or [])], epochs, args.rounds)


if __name__ == "__main__":
    main()
