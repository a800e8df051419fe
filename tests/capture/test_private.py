"""Each private Keras or TensorFlow name that we use. A failure here names what an upgrade broke."""

import random
import re

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import tb_layerstats as ls
from tb_layerstats.capture import private
from tests.support import ROOT, summaries
from tests.training.models import reset


def test_no_other_module_imports_a_private_package():
    pattern = re.compile(r"keras\.src|tensorflow\.python")
    sources = (ROOT / "tb_layerstats").rglob("*.py")
    assert [p.name for p in sources if pattern.search(p.read_text("utf-8"))] == ["private.py"]


def test_sublayers():
    layer = layers.Layer()
    layer.first, layer.more = layers.Dense(1), [keras.Sequential([layers.Dense(1)])]
    assert private.sublayers(layer) == [layer.first, layer.more[0]]


def test_mask_of():
    embedded = layers.Embedding(3, 1, mask_zero=True)(np.array([[2, 0]]))
    assert private.mask_of(embedded).numpy().tolist() == [[True, False]]


def test_batch_counter_and_optimizer_variables():
    variable, optimizer = keras.Variable(1.0), keras.optimizers.SGD(gradient_accumulation_steps=2)
    for _ in range(3):
        optimizer.apply([tf.constant(1.0)], [variable])
    assert int(private.batch_counter(optimizer).numpy()) == 3
    assert private.optimizer_variables(optimizer)[0] is variable


def test_local_variable_and_variable_dtype():
    with tf.distribute.MirroredStrategy(["CPU:0"]).scope():
        variable = private.local_variable(np.zeros(2))
    assert not isinstance(variable, tf.distribute.DistributedValues)
    assert variable.assign([1, 2]).numpy().tolist() == [1, 2]
    assert private.variable_dtype(variable.handle) == tf.float64
    assert private.variable_dtype(tf.constant(1)) is None


def test_tracing_for_xla_and_traces_of():
    for xla in (True, False):
        function = tf.function(lambda _: private.tracing_for_xla(), jit_compile=xla)
        assert private.traces_of(function) == []
        assert bool(function(0)) == xla
        assert len(private.traces_of(function)) == 1


def test_resource_deleter():
    handle = tf.raw_ops.VarHandleOp(dtype=tf.int32, shape=None, shared_name="to_be_deleted")
    tf.raw_ops.AssignVariableOp(resource=handle, value=1)
    deleter = private.resource_deleter(handle)
    assert tf.raw_ops.VarIsInitializedOp(resource=handle)
    del deleter
    assert not tf.raw_ops.VarIsInitializedOp(resource=handle)


def test_clone_dataset():
    def epochs(read_a_clone):
        reset()
        noise = layers.GaussianNoise(0.1)
        dataset = tf.data.Dataset.range(20, output_type=tf.float32).shuffle(20).cache()
        dataset = dataset.shuffle(20).batch(20).map(lambda x: noise(x, training=True))
        if read_a_clone:
            assert len(list(private.clone_dataset(dataset.repeat(2)))) == 2
        return [batch.numpy().tolist() for _ in range(2) for batch in dataset]

    assert epochs(True) == epochs(False)


def test_eager_seed_source():
    reset()
    ((owner, name),) = private.eager_seed_source()
    before = getattr(owner, name).getstate()
    tf.random.uniform(())
    assert getattr(owner, name).getstate() != before


def test_kept_keras_seed_generator():
    def draw(meddle):
        reset()
        with private.kept_keras_seed_generator():
            if meddle:
                keras.random.uniform(())
        random.seed(5)
        return float(keras.random.uniform(()))

    assert draw(True) == draw(False)


def test_default_writer(tmp_path):
    writer = tf.summary.create_file_writer(str(tmp_path))
    with private.default_writer(writer, step=4):
        tf.summary.scalar("inside", 1)
    assert not tf.summary.scalar("outside", 1, step=0)
    writer.close()
    assert summaries(tmp_path) == {(".", "inside"): [(4, 1)]}


def test_the_stock_callbacks_hooks_and_counters(tmp_path):
    overridden = [name for name in vars(private.StockTensorBoard) if re.match("_(?!_|stock)", name)]
    assert len(overridden) == 8
    assert all(hasattr(keras.callbacks.TensorBoard, name) for name in overridden)
    counters = {"_global_train_batch", "_global_test_batch", "_start_batch", "_stop_batch"}
    assert counters <= set(vars(ls.LayerStats(tmp_path)))
