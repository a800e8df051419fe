"""The memory that the callback adds, and whether it grows with the number of measurements."""

import argparse
import tempfile

from benchmarks import pairs, training

MEASUREMENTS = 2000
PROBE = 1024
CASES = "large weights", "101M parameters", "large activations", "many measurements"


def build(network):
    import keras
    from keras import layers

    shape, hidden = {
        "large weights": ((4096,), [layers.Dense(4096, "relu") for _ in range(4)]),
        "101M parameters": ((4096,), [layers.Dense(4096, "relu") for _ in range(6)]),
        "large activations": (
            (64, 64, 3),
            [
                *(layers.Conv2D(32, 3, activation="relu") for _ in range(4)),
                layers.GlobalAvgPool2D(),
            ],
        ),
        "many measurements": ((16,), [layers.Dense(16, "relu") for _ in range(2)]),
    }[network]
    model = keras.Sequential([keras.Input(shape), *hidden, layers.Dense(4, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy")
    return model


def contestant(network, observer, folder):
    import keras
    import numpy as np

    model, many, resident = build(network), network == "many measurements", []
    x = np.random.default_rng(0).standard_normal((PROBE, *model.input_shape[1:]), np.float32)
    y = np.arange(PROBE) % 4
    data = training.batches(x, y, 8 if network == "101M parameters" else 128)
    callbacks = [
        keras.callbacks.LambdaCallback(lambda *_: resident.append(pairs.megabytes("VmRSS")))
    ]
    pairs.start()
    if observer == "ours":
        import tb_layerstats as ls

        schedule = ls.schedule.steps(2) if many else None
        callbacks.append(ls.LayerStats(folder, schedule=schedule))
    epochs, steps = (11, 2 * MEASUREMENTS // 10) if many else (2, PROBE // 128)
    training.fit(model, data, epochs, steps, callbacks)
    pairs.finish(resident=resident)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", default=list(CASES), choices=CASES)
    parser.add_argument("--contestant", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.contestant:
        return contestant(*args.contestant)
    from tb_layerstats import memory  # A contestant must not load the package before its start.

    for network in args.networks:
        with tempfile.TemporaryDirectory() as folder:
            lines = [["--contestant", network, observer, folder] for observer in ("ours", "none")]
            ours, none = pairs.race(__spec__.name, *lines)
        budget = max(memory.LEAST / 1e6, memory.SHARE_OF_PEAK * none["peak"])
        print(
            f"{network}: the peak is {ours['peak'] - none['peak']:,.0f} MB higher, or "
            f"{ours['peak'] / none['peak']:.3f} times; the budget is {budget:,.0f} MB"
        )
        if network == "many measurements":
            tenths = ours["resident"][1:]
            print(f"  MB resident, every {MEASUREMENTS // 10}:", *map(round, tenths), flush=True)


if __name__ == "__main__":
    main()
