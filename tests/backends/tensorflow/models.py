"""Models, data and training loops that need TensorFlow's own functions."""

import keras
import tensorflow as tf
from keras import layers

from tests.backends.keras.models import BATCH, IDS, N, X, Y, batches


class TapeGan(keras.Model):
    """Its two optimizers are built by the first step, and the compiled one is never used."""

    def __init__(self):
        super().__init__(name="gan")
        self.generator = keras.Sequential(
            [keras.Input((2,)), layers.Dense(6, "tanh", name="dense")], name="generator"
        )
        self.critic = keras.Sequential(
            [
                keras.Input((6,)),
                layers.Dense(4, "relu", name="dense"),
                layers.Dense(1, name="score"),
            ],
            name="critic",
        )
        self.g_optimizer = keras.optimizers.Adam(1e-2)
        self.c_optimizer = keras.optimizers.SGD(1e-1)
        self.built = True
        self.compile()

    def train_step(self, real):
        for model, optimizer, sign in [
            (self.critic, self.c_optimizer, 1),
            (self.generator, self.g_optimizer, -1),
        ]:
            with tf.GradientTape() as tape:
                fake = self.generator(tf.random.normal((tf.shape(real)[0], 2)))
                gap = sign * (self.critic(fake) - self.critic(real))
                loss = tf.reduce_mean(tf.nn.softplus(gap))
            variables = model.trainable_weights
            optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))
        return {"loss": loss}


class Stateful(layers.Layer):
    """Has its own tf.function, and state that Keras knows nothing of."""

    def __init__(self):
        super().__init__(name="own")
        self.inner = layers.Dense(4, name="inner")
        self.inner.build((None, 6))
        self.generator = tf.random.Generator.from_seed(3)

    @tf.function
    def call(self, x, training=False):
        return self.inner(x) + 0.1 * self.generator.normal([4])

    def compute_output_shape(self, shape):
        return (shape[0], 4)


def unknown_length():
    dataset = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(N).filter(lambda *_: True)
    return {"x": dataset.batch(BATCH)}


def uneven_lengths():
    def generate():
        for index, (ids, labels) in enumerate(batches(IDS)):
            yield ids[:, : 3 + index % 3], labels

    spec = (tf.TensorSpec((None, None), tf.int64), tf.TensorSpec((None,), tf.int64))
    return {"x": tf.data.Dataset.from_generator(generate, output_signature=spec)}


def make_step(model, recorder, global_batch=BATCH):
    """A hand-written training step for a compiled classifier."""

    def step(x, y):
        with tf.GradientTape() as tape:
            losses = keras.losses.sparse_categorical_crossentropy(y, model(x, training=True))
            loss = tf.reduce_sum(losses) / global_batch
            scaled = model.optimizer.scale_loss(loss)
        gradients = tape.gradient(scaled, model.trainable_weights)
        if recorder:
            recorder.observe(gradients, model.trainable_weights, model.optimizer)
        model.optimizer.apply(gradients, model.trainable_weights)
        return loss

    return step


def run_loop(step, recorder, epochs=2):
    for _ in range(epochs):
        for x, y in batches():
            loss = step(tf.constant(x), tf.constant(y))
            if recorder:
                recorder.step()
        if recorder:
            recorder.end_epoch({"loss": loss})
