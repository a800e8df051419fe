"""One worker of a hand-written loop; without TF_CONFIG, the whole loop on one device."""

import os
import sys

import tensorflow as tf

shared = "TF_CONFIG" in os.environ
strategy = tf.distribute.MultiWorkerMirroredStrategy() if shared else tf.distribute.get_strategy()
index = strategy.cluster_resolver.task_id if shared else 0

import tb_layerstats as ls  # noqa: E402
from tests.backends.keras.models import BATCH, X, Y, assert_same_state, stack  # noqa: E402
from tests.backends.tensorflow.models import make_step, run_loop  # noqa: E402
from tests.support import quiet  # noqa: E402


def train(observed):
    with strategy.scope():
        model = stack()
        for variable in model.weights:
            variable.assign(tf.random.stateless_normal(variable.shape, [0, 0]))
    options = {"data": (X, Y), "gradient_window": 3, "batch_size": BATCH, "check_numerics": True}
    recorder = ls.Recorder(sys.argv[1], model, **options) if observed else None
    step, stride = make_step(model, recorder), strategy.num_replicas_in_sync

    @tf.function
    def distributed(x, y):
        strategy.run(step, (x[index::stride], y[index::stride]))
        return 0.0

    run_loop(distributed, recorder, epochs=3)
    if recorder:
        if index == 0:
            recorder.record()  # on the chief alone
        recorder.close()
    return model


with quiet():
    assert_same_state(train(True), train(False))
