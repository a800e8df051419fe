"""Each private part of Keras that we use. A failure here names what an upgrade broke."""

import inspect
import random
import re

import keras
import numpy as np
import scipy.sparse
import tensorflow as tf
from keras import layers

import tb_layerstats as ls
from tb_layerstats.backends.keras import private
from tb_layerstats.backends.keras.stock.private import StockTensorBoard
from tests.backends.keras.models import reset
from tests.support import OLD_KERAS


def test_the_names_of_modules():
    assert layers.Dense.__module__.startswith(private.LAYER_MODULES)
    assert keras.saving.load_model.__module__.startswith(private.SAVING_MODULES)
    assert keras.config.disable_traceback_filtering.__module__ == private.TRACEBACK_MODULE
    assert tf.autograph.to_graph.__module__.startswith(private.AUTOGRAPH_MODULES)
    operators = keras.ops.log, keras.activations.relu, keras.KerasTensor
    for operator, module in zip(operators, private.OPERATOR_MODULES, strict=True):
        assert operator.__module__.startswith(module)


def test_fit_arguments_tf_functions_and_takes_batches():
    model, x = keras.Sequential([layers.Dense(1)]), np.ones((4, 1), "float32")
    model.compile("sgd", "mse")
    seen = {}
    spy = keras.callbacks.LambdaCallback(
        on_train_begin=lambda _: seen.update(private.fit_arguments(model))
    )
    model.fit(x, x, verbose=0, callbacks=[spy])
    assert seen["x"] is x
    functions = {f.__name__: f for f in private.tf_functions(model.train_function)}
    assert functions["one_step_on_data"].experimental_get_tracing_count()
    loop_ran = functions["multi_step_on_iterator"].experimental_get_tracing_count()
    assert private.takes_batches(model.train_function, 1) == (not loop_ran)


def test_sublayers():
    layer = layers.Layer()
    layer.first, layer.more = layers.Dense(1), [keras.Sequential([layers.Dense(1)])]
    assert private.sublayers(layer) == [layer.first, layer.more[0]]


def test_mask_of():
    embedded = layers.Embedding(3, 1, mask_zero=True)(np.array([[2, 0]]))
    assert private.mask_of(embedded).numpy().tolist() == [[True, False]]


def test_set_mask():
    private.set_mask(tensor := tf.ones((1, 2, 1)), tf.constant([[True, False]]))
    assert private.mask_of(layers.Dense(1)(tensor)).numpy().tolist() == [[True, False]]


def test_random_functions(monkeypatch):
    monkeypatch.setattr(private.random_functions(), "dropout", lambda x, rate, **_: x + rate)
    monkeypatch.setattr(private.random_functions(), "normal", lambda *_, **__: 7.0)
    assert layers.Dropout(0.5)(tf.ones(1), training=True).numpy() == 1.5
    assert keras.random.normal((1,)) == 7


def test_what_attention_layers_hand_to_their_inner_methods():
    query, key, mask = object(), object(), object()
    for layer in (layers.MultiHeadAttention(1, 4), layers.GroupQueryAttention(4, 1, 1)):
        layer(np.ones((1, 2, 3)), np.ones((1, 2, 3)))
        found = private.head_arguments(layer, (query, key, None, mask), {})
        assert found == (query, key, 0.5, mask, False)
    method = getattr(layers.Attention(), private.SCORES_METHOD)
    assert list(inspect.signature(method).parameters)[:3] == ["scores", "value", "scores_mask"]


def test_moments():
    optimizer = keras.optimizers.Adam(beta_1=0.5, beta_2=0.5)
    optimizer.apply([tf.constant(4.0)], [keras.Variable(1.0)])
    assert [float(each.numpy()) for each in private.moments(optimizer, 0)] == [8, 2]


def test_batch_counter_and_optimizer_variables():
    variable, optimizer = keras.Variable(1.0), keras.optimizers.SGD(gradient_accumulation_steps=2)
    for _ in range(3):
        optimizer.apply([tf.constant(1.0)], [variable])
    assert int(private.batch_counter(optimizer).numpy()) == 3
    assert private.optimizer_variables(optimizer)[0] is variable


def test_kept_keras_seed_generator():
    def draw(meddle):
        reset()
        with private.kept_keras_seed_generator():
            if meddle:
                keras.random.uniform(())
        random.seed(5)
        return float(keras.random.uniform(()))

    assert draw(True) == draw(False)


def test_the_stock_callbacks_hooks_and_counters(tmp_path):
    ours = "_(_|stock|run$|settings$|writing$)"
    overridden = [name for name in vars(StockTensorBoard) if not re.match(ours, name)]
    assert len(overridden) == 11
    if OLD_KERAS:  # It calls `tf.summary` itself.
        overridden.remove("_write_scalar")
    assert all(hasattr(keras.callbacks.TensorBoard, name) for name in overridden)
    counters = {"_global_train_batch", "_global_test_batch", "_start_batch", "_stop_batch"}
    assert counters <= set(vars(ls.LayerStats(tmp_path)))


def test_sparse_arrays_seeds_losses_and_the_weights_file(tmp_path):
    matrix = scipy.sparse.csr_matrix(np.eye(2, dtype="float32"))
    assert private.is_foreign_sparse(matrix) and not private.is_foreign_sparse(np.eye(2))
    assert tf.sparse.to_dense(private.as_tf_sparse(matrix)).numpy().tolist() == [[1, 0], [0, 1]]
    assert private.class_axis(keras.losses.CategoricalCrossentropy(axis=1)) == 1
    assert float(private.as_loss("mse")(np.arange(2.0), np.arange(2.0)[:, None])) == 0

    reset()
    models = [
        keras.Sequential([keras.Input((2,)), layers.Dense(2), layers.Dropout(0.5, seed=7)])
        for _ in range(2)
    ]
    assert private.seed_states(models[0])[0].numpy().tolist() == [7, 0]
    (tmp_path / "a.weights.h5").write_bytes(private.weights_file(models[0], []).getvalue())
    models[1].load_weights(tmp_path / "a.weights.h5")
    np.testing.assert_array_equal(*(model.weights[0].numpy() for model in models))
