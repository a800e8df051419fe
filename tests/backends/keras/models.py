"""Small models and data that train on every engine of Keras. TensorFlow need not be installed."""

import keras
import numpy as np
import pytest
from keras import layers, ops

BACKEND = keras.backend.backend()
N, BATCH = 96, 16
STEPS = N // BATCH
_rng = np.random.default_rng(0)
X = _rng.normal(size=(N, 6)).astype("float32")
Y = (X[:, :3] + 0.5 * _rng.normal(size=(N, 3))).argmax(axis=1)
IDS = _rng.integers(1, 20, size=(N, 7))
PADDED = IDS * (np.arange(7) < _rng.integers(3, 8, size=(N, 1)))
IMAGES = _rng.random((N, 8, 8, 3)).astype("float32")
LOSS = "sparse_categorical_crossentropy"
LONG = pytest.mark.long


def only_on(*backends):
    return pytest.mark.skipif(BACKEND not in backends, reason=f"it is for {backends}")


def long_except_on(*backends):
    """The mark `long`, or on these back ends a mark that does nothing."""
    return only_on(*backends) if BACKEND in backends else LONG


def reset():
    keras.backend.clear_session(free_memory=False)
    keras.utils.set_random_seed(1)


def stack(*hidden, shape=(6,), dtype=None, optimizer="sgd", **options):
    """A three-class classifier on top of `hidden`."""
    hidden = hidden or [layers.Dense(8, "tanh", name="hidden")]
    model = keras.Sequential(
        [keras.Input(shape, dtype=dtype), *hidden, layers.Dense(3, "softmax", name="out")]
    )
    model.compile(optimizer, LOSS, **options)
    return model


def fit(model, *callbacks, **options):
    """Two epochs of six steps in a fixed order, unless `options` say otherwise."""
    data = {} if "x" in options else {"x": X, "y": Y}
    defaults = {"batch_size": BATCH, "epochs": 2, "verbose": 0, "shuffle": False}
    return model.fit(**data | defaults | options, callbacks=list(callbacks))


def batches(x=X, y=Y):
    return [(x[start : start + BATCH], y[start : start + BATCH]) for start in range(0, N, BATCH)]


def assert_same_state(model, other, tolerance=0.0):
    """Weights, seeds, recurrent state and the optimizer's own variables."""
    states = ([*each.variables, *each.optimizer.variables] for each in (model, other))
    for mine, theirs in zip(*states, strict=True):
        if tolerance:
            np.testing.assert_allclose(mine.numpy(), theirs.numpy(), rtol=0, atol=tolerance)
        else:
            assert mine.numpy().tobytes() == theirs.numpy().tobytes(), mine.path


@keras.saving.register_keras_serializable("tests")
class Sampling(layers.Layer):
    """Draws noise in every mode, from the framework's global generator if there is one."""

    def build(self, shape):
        self.seeds = keras.random.SeedGenerator(0) if BACKEND == "jax" else None

    def call(self, x):
        if BACKEND == "tensorflow":
            import tensorflow as tf

            return x + 0.1 * tf.random.normal(tf.shape(x))
        if BACKEND == "torch":
            return x + 0.1 * x.new_empty(x.shape).normal_()
        return x + 0.1 * keras.random.normal(x.shape, seed=self.seeds)

    def compute_output_shape(self, shape):
        return shape


class Subclassed(keras.Model):
    """Declares its layers in another order than it calls them, and uses one twice."""

    def __init__(self):
        super().__init__(name="net")
        self.out = layers.Dense(3, name="out")
        self.norm = layers.BatchNormalization(name="norm")
        self.twice = layers.Dense(8, "relu", name="twice")
        self.first = layers.Dense(8, "tanh", name="first")

    def call(self, x):
        return keras.ops.softmax(self.out(self.norm(self.twice(self.twice(self.first(x))))))


class Batches(keras.utils.PyDataset):
    """Shuffles with NumPy's global generator after each epoch."""

    def __init__(self):
        super().__init__()
        self.order = np.arange(N)

    def __len__(self):
        return STEPS

    def __getitem__(self, index):
        rows = self.order[index * BATCH : (index + 1) * BATCH]
        return X[rows], Y[rows]

    def on_epoch_end(self):
        self.order = np.random.permutation(N)


class OwnStep(keras.Model):
    """Its `train_step` is written as Keras's guide for each back end has it.

    `objectives` gives, for each optimizer, the model that it trains and the loss of a batch.
    """

    def train_step(self, *arguments):
        return getattr(self, f"_step_on_{BACKEND}")(*arguments)

    def _step_on_tensorflow(self, data):
        import tensorflow as tf

        for optimizer, part, objective in self.objectives():
            with tf.GradientTape() as tape:
                loss = objective(data)
            optimizer.apply(tape.gradient(loss, part.trainable_weights), part.trainable_weights)
        return {"loss": loss}

    def _step_on_torch(self, data):
        import torch

        for optimizer, part, objective in self.objectives():
            self.zero_grad()
            (loss := objective(data)).backward()
            with torch.no_grad():
                weights = part.trainable_weights
                optimizer.apply([weight.value.grad for weight in weights], weights)
        return {"loss": loss}

    def _step_on_jax(self, state, data):
        import jax

        kinds = self.trainable_variables, self.non_trainable_variables, self.optimizer.variables
        held = {
            id(variable): (variable, value)
            for variables, values in zip(kinds, state, strict=False)
            for variable, value in zip(variables, values, strict=True)
        }

        def read(variables):
            return [held[id(variable)][1] for variable in variables]

        def write(variables, values):
            held.update({id(v): (v, x) for v, x in zip(variables, values, strict=True)})

        def loss_of(values, part, objective):
            mapping = [*held.values(), *zip(part.trainable_variables, values, strict=True)]
            with keras.StatelessScope(mapping) as scope:
                loss = objective(data)
            return loss, [scope.get_current_value(v) for v in self.non_trainable_variables]

        for optimizer, part, objective in self.objectives():
            weights = read(part.trainable_variables)
            function = jax.value_and_grad(loss_of, has_aux=True)
            (loss, moved), gradients = function(weights, part, objective)
            write(self.non_trainable_variables, moved)
            weights, own = optimizer.stateless_apply(read(optimizer.variables), gradients, weights)
            write(part.trainable_variables, weights)
            write(optimizer.variables, own)
        return {"loss": loss}, (*map(read, kinds), state[3])


class Classifier(OwnStep):
    def __init__(self):
        super().__init__(name="classifier")
        self.hidden = layers.Dense(8, "tanh", name="hidden")
        self.out = layers.Dense(3, "softmax", name="out")
        self.compile("sgd", LOSS)
        self(X[:1])
        self.optimizer.build(self.trainable_variables)

    def call(self, x):
        return self.out(self.hidden(x))

    def objectives(self):
        def loss(data):
            predicted = self(data[0], training=True)
            return ops.mean(keras.losses.sparse_categorical_crossentropy(data[1], predicted))

        return [(self.optimizer, self, loss)]


class _Both(keras.optimizers.SGD):
    """JAX's `fit()` carries the variables of one optimizer only, so this stands for two."""

    def __init__(self, *parts):
        super().__init__()
        self.parts, self.built = parts, True

    @property
    def variables(self):
        return [*self._variables, *(v for part in self.parts for v in part.variables)]


class Gan(OwnStep):
    def __init__(self):
        super().__init__(name="gan")
        self.generator = keras.Sequential(
            [keras.Input((2,)), layers.Dense(6, "tanh", name="dense")], name="generator"
        )
        hidden = layers.Dense(4, "relu", name="dense")
        self.critic = keras.Sequential(
            [keras.Input((6,)), hidden, layers.Dense(1, use_bias=False, name="score")],
            name="critic",
        )
        self.seeds = keras.random.SeedGenerator(3)
        self.g_optimizer, self.c_optimizer = keras.optimizers.Adam(1e-2), keras.optimizers.SGD(0.1)
        self.g_optimizer.build(self.generator.trainable_variables)
        self.c_optimizer.build(self.critic.trainable_variables)
        self.built = True
        self.compile(_Both(self.g_optimizer, self.c_optimizer))
        self._compile_loss = None

    def objectives(self):
        def gap(real):
            noise = keras.random.normal((ops.shape(real)[0], 2), seed=self.seeds)
            return -self.critic(real) + self.critic(self.generator(noise, training=True))

        return [
            (self.c_optimizer, self.critic, lambda real: ops.mean(ops.softplus(gap(real)))),
            (self.g_optimizer, self.generator, lambda real: ops.mean(ops.softplus(-gap(real)))),
        ]
