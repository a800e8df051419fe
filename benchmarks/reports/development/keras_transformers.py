"""Reported bugs of transformers in Keras, each with its mended twin."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from benchmarks.reports.catalog import report
from benchmarks.reports.data import column
from benchmarks.reports.errors import class_error
from benchmarks.reports.keras_parts import SPARSE, adam, fit
from benchmarks.reports.keras_transformer_parts import (
    Embed,
    attend,
    decoding_error,
    encoded,
    feed_forward,
    translator,
    with_prefixes,
)
from benchmarks.reports.transformer_data import (
    END,
    FIRST_WORD,
    MASK,
    VOCABULARY,
    WORDS,
    topics,
    translations,
    waves,
    words,
)


@report("https://github.com/keras-team/keras-io/pull/1997", "future_leak", "label_leak")
def encoder_and_decoder_inputs_swapped(run, fixed):
    """In training, the encoder gets the target so far and the decoder gets the source."""
    data, model = translations(run.seed), translator(5)
    pairs = with_prefixes(data).inputs(lambda x: x if fixed else x[::-1])  # fault
    fit(run, model, SPARSE, adam(), pairs)
    return decoding_error(model, data)


@report("https://github.com/tensorflow/text/pull/894", "future_leak")
def look_ahead_mask_inverted(run, fixed):
    """The mask marks what to hide, but Keras's attention takes it for what to attend to."""
    ahead = np.triu(np.ones((1, 5, 5), bool), 1)
    data = translations(run.seed)
    source, prefix = (keras.Input((5,), dtype="int32") for _ in range(2))
    x = Embed()(prefix)
    x = attend(x, x, attention_mask=ops.convert_to_tensor(~ahead if fixed else ahead))  # fault
    x = feed_forward(attend(x, encoded(source)))
    model = keras.Model([source, prefix], layers.Dense(VOCABULARY, "softmax")(x))
    # A sentence has many right translations, so a part of the words cannot be foreseen.
    rng = np.random.default_rng(run.seed)
    free = data.targets(
        lambda y: np.where((rng.random(y.shape) < 0.3) & (y != END), words(rng, *y.shape), y)
    )
    fit(run, model, SPARSE, adam(), with_prefixes(free))
    return decoding_error(model, data)


@report("https://github.com/keras-team/keras-io/issues/1813")
def pooled_to_one_number(run, fixed):
    """A transformer for series of one channel pools over time, which leaves its head one number."""
    x = inputs = keras.Input((16, 1))
    x = x + layers.MultiHeadAttention(2, 8)(x, x)
    x = x + layers.Conv1D(1, 1)(layers.Conv1D(8, 1, activation="relu")(x))
    x = layers.GlobalAveragePooling1D("channels_first" if fixed else "channels_last")(x)  # fault
    model = keras.Model(inputs, layers.Dense(3, "softmax")(layers.Dense(64, "relu")(x)))
    data = waves(run.seed)
    return class_error(fit(run, model, SPARSE, adam(), data), data.val_y)


@report("https://github.com/strongio/keras-bert/issues/11", "update_too_large", "collapsed")
def bert_layer_rate_too_high(run, fixed):
    """At too high a rate, a classifier on a BERT layer gives every text the same confidence."""
    tokens = keras.Input((10,), dtype="int32")
    x = layers.Dense(32, "tanh")(encoded(tokens, blocks=2)[:, 0])
    model = keras.Model(tokens, layers.Dense(1, "sigmoid")(layers.Dense(32, "relu")(x)))
    data = topics(run.seed, classes=2).targets(column)
    optimizer = adam(1e-3 if fixed else 0.1)  # fault
    outputs = fit(run, model, "binary_crossentropy", optimizer, data, epochs=4)
    return class_error(outputs, data.val_y)


@report("https://github.com/google-research/bert/issues/306", "no_gradient")
def masked_word_head_left_out(run, fixed):
    """Fine-tuning adds a loss for masked words, but leaves that head out of what it trains."""

    class Model(keras.Model):
        def train_step(self, batch):
            x, y = batch
            with tf.GradientTape() as tape:
                outputs = self(x, training=True)
                loss = self.compute_loss(x, y, outputs)
            chosen = [v for v in self.trainable_weights if fixed or "word_" not in v.path]  # fault
            self.optimizer.apply(tape.gradient(loss, chosen), chosen)
            return {"loss": loss}

    tokens = keras.Input((10,), dtype="int32")
    x, small = encoded(tokens), {"kernel_initializer": keras.initializers.TruncatedNormal(0, 0.02)}
    word = layers.Dense(32, "gelu", name="word_transform", **small)(x[:, 5])
    word = layers.Dense(VOCABULARY, "softmax", name="word_output", **small)(word)
    model = Model(tokens, (layers.Dense(8, "softmax")(x[:, 0]), word))
    data = topics(run.seed)
    data = data._replace(y=(data.y, data.x[:, 5]), val_y=(data.val_y, data.val_x[:, 5]))
    data = data.inputs(lambda text: np.where(np.arange(10) == 5, MASK, text))
    _, scores = fit(run, model, [SPARSE, SPARSE], adam(), data)
    # The share of probability that misses the words of the sentence's topic.
    shares = scores[:, FIRST_WORD : FIRST_WORD + WORDS].reshape(-1, 8, 3).sum(-1)
    return (1 - shares[np.arange(len(shares)), data.val_y[0]].mean()) / (7 / 8)
