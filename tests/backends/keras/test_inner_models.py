"""Models whose `train_step` calls inner models on inputs of its own making."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from sklearn.metrics import average_precision_score

import tb_layerstats as ls
from tb_layerstats.storage.logdir import load_folder
from tests.backends.keras.models import LONG, LOSS, N, X, Y, assert_same_state, fit, reset
from tests.backends.tensorflow.models import TapeGan
from tests.support import Table, our_warnings, quiet


class Stepping(keras.Model):
    """A subclass gives `loss_on`. Nothing is built until the first step."""

    def __init__(self, **parts):
        super().__init__(name="whole")
        for name, part in parts.items():
            setattr(self, name, part)
        self.seed = keras.random.SeedGenerator(0)
        self.traces = 0
        self.compile("adam")

    def train_step(self, data):
        self.traces += 1
        with tf.GradientTape() as tape:
            loss = self.loss_on(data)
        gradients = tape.gradient(loss, self.trainable_weights)
        self.optimizer.apply(tf.clip_by_global_norm(gradients, 5)[0], self.trainable_weights)
        return {"loss": loss}


def inner(name, *hidden):
    return keras.Sequential([*hidden], name=name)


class Autoencoder(Stepping):
    def __init__(self):
        encoder = [
            layers.Dense(8),
            layers.BatchNormalization(name="norm"),
            layers.Dense(2, name="z"),
        ]
        super().__init__(
            encoder=inner("encoder", *encoder),
            decoder=inner("decoder", layers.Dense(6, name="image"), layers.Dropout(0.5)),
        )

    def loss_on(self, x):
        code = self.encoder(3 * x + 1, training=True)
        return ops.mean((self.decoder(code**2, training=True) - x) ** 2)


def trained(make, *callbacks, **options):
    reset()
    model = make()
    fit(model, *callbacks, **{"x": X, **options})
    return model


@pytest.mark.parametrize(
    "data", [None, pytest.param(X, marks=LONG)], ids=["training's batches", "data="]
)
def test_each_inner_model_is_probed_on_what_training_feeds_it(data, tmp_path):
    plain = trained(Autoencoder)
    with quiet():
        model = trained(Autoencoder, ls.LayerStats(tmp_path, data=data))
    assert_same_state(model, plain)
    assert model.traces == plain.traces
    table = Table(tmp_path)
    assert table.layers("activation_std", 0) == table.layers("activation_std", 12)
    at_rest = model.encoder(3 * X + 1).numpy()
    assert table[12, "encoder/z", "output", "activation_std"] == pytest.approx(at_rest.std(), 1e-4)
    codes = np.concatenate([model.encoder(3 * x + 1, training=True) for x in np.split(X, 6)])
    images = model.decoder(codes**2).numpy()
    assert table[12, "decoder/image", "output", "activation_std"] == pytest.approx(
        images.std(), 1e-4
    )
    assert ls.diagnose(tmp_path) == []


class Generating(Stepping):
    def __init__(self):
        super().__init__(maker=inner("maker", layers.Dense(6, name="dense")))

    @tf.function
    def loss_on(self, x):
        noise = keras.random.normal(ops.shape(x), seed=self.seed)
        with tf.GradientTape() as tape:
            tape.watch(noise)
            made = self.maker(noise)
        return ops.mean((made - x) ** 2) + ops.mean(tape.gradient(made, noise) ** 2)


def test_each_batch_meets_other_noise_and_a_gradient_penalty_runs(tmp_path):
    with quiet():
        model = trained(Generating, ls.LayerStats(tmp_path, estimator=ls.estimators.Binning(1e-3)))
    assert_same_state(model, trained(Generating))
    assert Table(tmp_path)[12, "maker/dense", "output", "info_xt"] == pytest.approx(np.log2(N))


class Augmenting(Stepping):
    def __init__(self):
        super().__init__(net=inner("net", layers.Dense(3, "softmax", name="out")))
        self.compile("adam", LOSS)

    def call(self, x):
        return self.net(x)

    def loss_on(self, data):
        return self.compute_loss(y=data[1], y_pred=self(10 * data[0]))


def test_a_classifier_that_changes_its_inputs_keeps_the_precision_of_predict(tmp_path):
    with quiet():
        model = trained(Augmenting, ls.LayerStats(tmp_path), y=Y)
    table, key = Table(tmp_path), (12, "net/out", "output")
    assert table[(*key, "activation_std")] == pytest.approx(model(10 * X).numpy().std(), 1e-4)
    right = average_precision_score(np.eye(3)[Y], model(X).numpy())
    assert table[(*key, "average_precision")] == pytest.approx(right, abs=1e-3)


class Graphs(Stepping):
    def __init__(self):
        super().__init__(nodes=layers.Dense(4, name="nodes"), score=layers.Dense(1, name="score"))

    def loss_on(self, data):
        features, edges, graph_of_node, y = data
        summed = tf.gather(self.nodes(features), edges[:, 0])
        pooled = tf.math.unsorted_segment_sum(summed, tf.gather(graph_of_node, edges[:, 1]), 2)
        return ops.mean((self.score(pooled) - y) ** 2)


def graph_batches():
    rng = np.random.default_rng(0)
    for size in (5, 9, 7, 6):
        edges = rng.integers(0, size, (3 * size, 2))
        yield X[:size], edges, np.arange(size) % 2, X[:2, :1]


@pytest.mark.parametrize("given", [False, pytest.param(True, marks=LONG)])
def test_batches_of_graphs_are_never_cut_or_joined(given, tmp_path):
    shapes = [(None, 6), (None, 2), (None,), (None, 1)]
    spec = tuple(map(tf.TensorSpec, shapes, ["float32", "int64", "int64", "float32"]))
    dataset = tf.data.Dataset.from_generator(graph_batches, output_signature=spec)
    with quiet():
        callback = ls.LayerStats(tmp_path, data=graph_batches() if given else None)
        model = trained(Graphs, callback, x=dataset, epochs=1)
    outputs = np.concatenate([model.nodes(batch[0]) for batch in graph_batches()])
    assert Table(tmp_path)[4, "nodes", "output", "activation_mean"] == pytest.approx(outputs.mean())


class Counting(Autoencoder):
    calls = 0

    def loss_on(self, x):
        def count():
            type(self).calls += 1
            return 0.0

        return super().loss_on(x) + tf.py_function(count, [], tf.float32)


def test_a_step_with_lasting_effects_is_not_repeated_and_unseen_layers_are_named(tmp_path):
    with our_warnings() as said:
        trained(Counting, ls.LayerStats(tmp_path))
    assert Counting.calls == 12
    (message,) = said
    assert "decoder/image" in message and "cannot be undone" in message
    assert load_folder(str(tmp_path / "train")).moments[-1].notes[0] in message
    assert "encoder/z" in Table(tmp_path).layers("activation_std")


def test_inspect_names_the_half_that_it_cannot_run():
    with our_warnings() as said:
        shown = repr(ls.inspect(TapeGan(), X))
    assert "No activations are recorded for generator/dense" in shown
    assert len(said) == 1


def test_data_that_suits_nothing_fails_before_the_first_step(tmp_path):
    model = TapeGan()
    with pytest.raises(ValueError, match="cannot run on the probe's examples"):
        fit(model, ls.LayerStats(tmp_path, data=X[:, :5]), x=X)
    assert int(model.c_optimizer.iterations) == 0
