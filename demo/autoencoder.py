"""A hand-written loop with two models, observed by a Recorder, with summaries of its own.

python demo/autoencoder.py --logdir runs/autoencoder
tensorboard --logdir runs/autoencoder
"""

import argparse
from pathlib import Path

import keras
import tensorflow as tf
from keras import layers
from sklearn.datasets import load_digits

import tb_layerstats as ls

BATCH_SIZE = 64
CODE_SIZE = 6


def main(argv=None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--logdir", type=Path, default=Path("runs/autoencoder"))
    parser.add_argument("--epochs", type=int, default=40)
    args = parser.parse_args(argv)

    keras.utils.set_random_seed(0)
    pixels, digits = load_digits(return_X_y=True)
    x = tf.constant(pixels / 16, tf.float32)
    batches = tf.data.Dataset.from_tensor_slices(x).shuffle(len(x)).batch(BATCH_SIZE)
    encoder = keras.Sequential(
        [
            keras.Input((64,)),
            layers.Dense(48, "relu", name="hidden"),
            layers.Dense(CODE_SIZE, name="code"),
            ls.SummaryLayer(name="training_code"),
        ]
    )
    decoder = keras.Sequential(
        [
            keras.Input((CODE_SIZE,)),
            layers.Dense(48, "relu", name="hidden"),
            layers.Dense(64, "sigmoid", name="pixels"),
        ]
    )
    variables = encoder.trainable_weights + decoder.trainable_weights
    optimizer = keras.optimizers.Adam(3e-3)

    def losses(images, rebuilt):
        return tf.reduce_mean((images - rebuilt) ** 2, axis=1)

    @tf.function
    def train_step(images):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(losses(images, decoder(encoder(images))))
        gradients = tape.gradient(loss, variables)
        recorder.observe(gradients, variables, optimizer)
        optimizer.apply(gradients, variables)

    @tf.function
    def evaluate(step):
        rebuilt = decoder(encoder(x))
        each = losses(x, rebuilt)
        # Ten digits in a row, each above its reconstruction.
        rows = [tf.concat(tf.unstack(tf.reshape(v[:10], (10, 8, 8))), 1) for v in (x, rebuilt)]
        picture = tf.repeat(tf.repeat(tf.concat(rows, 0), 6, axis=0), 6, axis=1)
        ls.summary.image("reconstructions", picture[None, :, :, None], step)
        ls.summary.histogram("loss/per_example", each, step)
        ls.summary.histogram("loss/eights_only", each[digits == 8], step)
        return tf.reduce_mean(each)

    recorder = ls.Recorder(
        args.logdir / "train",
        {"encoder": encoder, "decoder": decoder},
        # The probe is fixed, so the decoder's is a sample of codes. Labels give I(T;Y).
        data={"encoder": (x, digits), "decoder": tf.random.normal((512, CODE_SIZE))},
        task="regression",
        batch_size=BATCH_SIZE,
    )
    # A run of its own: TensorBoard follows only one file in a directory at a time.
    writer = tf.summary.create_file_writer(str(args.logdir / "examples"))
    with recorder, writer.as_default():
        for _ in range(args.epochs):
            for images in batches:
                train_step(images)
                recorder.step()
            loss = evaluate(tf.cast(optimizer.iterations, tf.int64))
            recorder.end_epoch({"loss": loss})
    print(f"Mean squared error: {float(loss):.4f}. See: tensorboard --logdir {args.logdir}")


if __name__ == "__main__":
    main()
