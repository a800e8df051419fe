"""Each private part of TensorFlow that we use. A failure here names what an upgrade broke."""

import re

import numpy as np
import tensorflow as tf
from keras import layers

from tb_layerstats.backends.keras.tf_interop import private
from tests.backends.keras.models import reset
from tests.support import ROOT


def test_no_other_module_imports_a_private_package():
    pattern = re.compile(r"keras\.src|tensorflow\.python|__internal__")
    sources = (ROOT / "tb_layerstats").rglob("*.py")
    assert {p.name for p in sources if pattern.search(p.read_text("utf-8"))} == {"private.py"}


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


def test_eager_seed_source(monkeypatch):
    reset()
    asked = []
    monkeypatch.setattr(*private.eager_seed_source(), lambda _: asked.append(1) or 7)
    tf.random.uniform(())
    assert asked


def test_as_it_is_traced():
    @tf.function
    def sign(x):
        return 1 if x > 0 else -1

    inlined = tf.function(lambda x: private.as_it_is_traced(sign)(x), autograph=False)
    assert int(inlined(tf.constant(-2))) == -1
    assert not private.traces_of(sign)


def test_memory_limit():
    assert private.memory_limit(tf.ones(1).backing_device) > 1 << 20
