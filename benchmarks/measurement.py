"""What a measurement of a Keras model costs, on the back end that KERAS_BACKEND names.

Weights and data are random. Within one `fit()`, measurements take turns with what they are
compared with. The first one, which also traces the probe, is left out.
"""

import argparse
import os
import tempfile
import time

import numpy as np

from benchmarks import pairs

RANDOM = np.random.default_rng(0)
CYCLE = 3
"""Steps: one outside a window, one inside it, and one inside it that a measurement follows."""


def transformer():
    """4 blocks of width 256, on 128 tokens from a vocabulary of 30,000."""
    import keras
    from keras import layers

    ids = keras.Input((128,), dtype="int32")
    x = layers.Embedding(30_000, 256)(ids)
    for _ in range(4):
        normed = layers.LayerNormalization()(x)
        attended = layers.MultiHeadAttention(4, 64)(normed, normed, use_causal_mask=True)
        x = layers.Add()([x, attended])
        hidden = layers.Dense(1024, "gelu")(layers.LayerNormalization()(x))
        x = layers.Add()([x, layers.Dense(256)(hidden)])
    model = keras.Model(ids, layers.Dense(30_000)(layers.LayerNormalization()(x)))
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    tokens = RANDOM.integers(0, 30_000, (1024, 129), np.int32)
    return model, tokens[:, :-1], tokens[:, 1:]


def resnet(side, classes, examples):
    import keras

    model = keras.applications.ResNet50(weights=None, input_shape=(side, side, 3), classes=classes)
    model.compile(keras.optimizers.SGD(1e-3, 0.9), "sparse_categorical_crossentropy")
    x = RANDOM.standard_normal((examples, side, side, 3), np.float32)
    return model, x, np.arange(examples) % classes


def now():
    return np.array([time.perf_counter(), time.process_time()])


def measurements(model, x, y, batch_size, rounds, rival=None, **options):
    """For each round, the times of a measurement and of `rival`, or else of a training step."""
    import keras

    import tb_layerstats as ls

    begun, ended, rivals = [], [], []

    def between_steps(batch=None, logs=None):
        ended.append(now())
        if rival and len(begun) % CYCLE == 0 and begun:
            rival()
            rivals.append(now() - ended[-1])
        begun.append(now())

    clock = keras.callbacks.LambdaCallback(
        on_train_batch_begin=between_steps, on_epoch_end=between_steps
    )
    rows = np.arange((rounds + 1) * CYCLE * batch_size) % len(x)
    options |= {"schedule": ls.schedule.steps(CYCLE), "gradient_window": 2, "write_graph": False}
    with tempfile.TemporaryDirectory() as folder:
        ours = ls.LayerStats(folder, data=(x, y), **options)
        model.fit(x[rows], y[rows], batch_size, verbose=0, callbacks=[ours, clock])
    steps = (np.array(ended[1:]) - begun[:-1]).reshape(-1, CYCLE, 2)[1:]
    return zip(steps[:, 2] - steps[:, 1], rivals[1:] or steps[:, 0], strict=True)


def report(times):
    rounds = [[{"seconds": s, "cpu": cpu} for s, cpu in pair] for pair in times]
    pairs.print_ratios(rounds, seconds="s", cpu="s of CPU")


def transformer_row(args):
    print("The transformer at batch 16: a default measurement, against a training step")
    report(measurements(*transformer(), 16, args.rounds))


def resnet_row(args):
    print(f"ResNet50 at batch 32 and {args.side} pixels: the same")
    report(measurements(*resnet(args.side, 1000, 64), 32, args.rounds))


def probe_row(args):
    print("ResNet50 with probe_size=1024 at 64 pixels: a measurement, against predict()")
    model, x, y = resnet(64, 10, 1024)

    def predict():
        for start in range(0, len(x), 32):
            model.predict_on_batch(x[start : start + 32])

    report(measurements(model, x, y, 32, 1, predict, probe_size=1024))


ROWS = {"transformer": transformer_row, "resnet": resnet_row, "probe": probe_row}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--rounds", type=int, default=3, help="of the first two rows")
    parser.add_argument("--side", type=int, default=128, help="of the images in the row resnet")
    args = parser.parse_args()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    for name in args.rows:
        ROWS[name](args)


if __name__ == "__main__":
    main()
