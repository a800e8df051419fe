import gc

import numpy as np
import tensorflow as tf

from tb_layerstats.backends.keras.engines.tensorflow.branch import SharedBranch
from tb_layerstats.backends.keras.engines.tensorflow.buffer import Buffer


def test_traces_share_a_branch_that_finds_its_buffers_without_arguments():
    total, traced = Buffer(np.zeros(3, np.float32), "CPU:0"), []

    def add(dense, sparse):
        traced.append(True)
        total.add(dense)
        total.add(sparse)

    branch = SharedBranch(add)

    @tf.function(autograph=False)
    def step(x, wanted):
        rows = tf.IndexedSlices(tf.constant([10.0]), tf.constant([2]))
        branch.when(wanted, tf.reduce_sum(x, axis=0), rows)

    for size, wanted in ((1, True), (2, False), (4, True)):
        step(tf.ones((size, 3)), tf.constant(wanted))
    assert total.read().numpy().tolist() == [5, 5, 25]
    assert len(traced) == 1
    trace = step.get_concrete_function(tf.ones((1, 3)), tf.constant(True))
    assert not trace.captured_inputs


def test_a_buffer_leaves_what_was_read_alone_and_is_freed_with_its_owner():
    buffer = Buffer(np.zeros(2), "CPU:0")
    buffer.assign(tf.ones(3, tf.float64))
    before = buffer.read()
    buffer.add(tf.ones(3, tf.float64))
    assert (before.numpy().tolist(), buffer.read().numpy().tolist()) == ([1] * 3, [2] * 3)
    buffer.reset()
    assert buffer.read().numpy().tolist() == [0, 0]
    handle = buffer._handle
    del buffer
    gc.collect()
    assert not tf.raw_ops.VarIsInitializedOp(resource=handle)
