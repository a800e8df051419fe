"""The memory that the callback adds, and whether it grows with the number of measurements."""

import argparse
import tempfile

from benchmarks import pairs, training

MEASUREMENTS = 2000
PROBE = 1024
CASES = {
    "large weights": 3,
    "large weights after step 0": 2,
    "large activations": 3,
    "many measurements": 3,
}
"""Each with the copies of the weights that it is allowed."""


def build(network):
    import keras
    from keras import layers

    shape, hidden = {
        "large weights": ((4096,), [layers.Dense(4096, "relu") for _ in range(4)]),
        "large activations": (
            (64, 64, 3),
            [
                *(layers.Conv2D(32, 3, activation="relu") for _ in range(4)),
                layers.GlobalAvgPool2D(),
            ],
        ),
        "many measurements": ((16,), [layers.Dense(16, "relu") for _ in range(2)]),
    }[network.removesuffix(" after step 0")]
    model = keras.Sequential([keras.Input(shape), *hidden, layers.Dense(4, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy")
    return model


def contestant(network, observer, folder):
    import keras
    import numpy as np

    model, many, resident = build(network), network == "many measurements", []
    x = np.random.default_rng(0).standard_normal((PROBE, *model.input_shape[1:]), np.float32)
    y = np.arange(PROBE) % 4
    data = training.batches(x, y)
    callbacks = [
        keras.callbacks.LambdaCallback(lambda *_: resident.append(pairs.megabytes("VmRSS")))
    ]
    pairs.start()
    if observer == "ours":
        import tb_layerstats as ls

        # Without data=, step 0 is still waiting for the probe when the first window ends.
        options = {"data": (x, y), "gradient_window": 4} if CASES[network] == 2 else {}
        schedule = ls.schedule.steps(2) if many else None
        callbacks.append(ls.LayerStats(folder, schedule=schedule, **options))
    epochs, steps = (11, 2 * MEASUREMENTS // 10) if many else (2, PROBE // 128)
    training.fit(model, data, epochs, steps, callbacks)
    pairs.finish(weights=4 * model.count_params() / 1e6, probe=x.nbytes / 1e6, resident=resident)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", default=list(CASES), choices=CASES)
    parser.add_argument("--contestant", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.contestant:
        return contestant(*args.contestant)
    for network in args.networks:
        with tempfile.TemporaryDirectory() as folder:
            lines = [["--contestant", network, observer, folder] for observer in ("ours", "none")]
            ours, none = pairs.race(__spec__.name, *lines)
        allowed = CASES[network] * ours["weights"] + ours["probe"] + 256
        print(
            f"{network}: the peak is {ours['peak'] - none['peak']:,.0f} MB higher; allowed "
            f"{CASES[network]} × {ours['weights']:.0f} (weights) + {ours['probe']:.0f} (probe) "
            f"+ 256 = {allowed:,.0f}"
        )
        if network == "many measurements":
            tenths = ours["resident"][1:]
            print(f"  MB resident, every {MEASUREMENTS // 10}:", *map(round, tenths), flush=True)


if __name__ == "__main__":
    main()
