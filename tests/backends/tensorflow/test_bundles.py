"""Small variables of one shape are summed as a stack, to the same effect as one by one."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tb_layerstats as ls
from tb_layerstats.backends.keras.engines.tensorflow import bundles, traces
from tb_layerstats.backends.keras.primitives.tensorflow import SCOPE
from tests.backends.keras.models import LONG, batches, fit, reset, stack
from tests.support import Table


def deep(depth=4, **options):
    reset()
    hidden = (layers.Dense(6, "tanh", name=f"hidden_{i}") for i in range(depth))
    return stack(*hidden, **{"optimizer": keras.optimizers.SGD(0.1)} | options)


def test_the_ops_that_a_step_gains_do_not_grow_with_depth(tmp_path):
    def added(depth):
        fit(model := deep(depth), ls.LayerStats(tmp_path / str(depth), probe_size=16), epochs=1)
        graph = traces.traces(model.train_function.function)[-1].graph.as_graph_def()
        bodies = [graph.node, *(function.node_def for function in graph.library.function)]
        return sum(SCOPE in node.name for body in bodies for node in body)

    assert 0 < added(8) == added(4)


@pytest.mark.parametrize("xla", [False, pytest.param(True, marks=LONG)])
def test_an_update_of_part_of_a_stack_leaves_the_rest_alone(xla, tmp_path, monkeypatch):
    def train(folder):
        model = deep()
        recorder = ls.Recorder(tmp_path / folder, model)
        model.optimizer.build(model.trainable_weights)

        @tf.function(jit_compile=xla, autograph=False)
        def step(x, y, count):
            variables = model.trainable_weights[:count]
            with tf.GradientTape() as tape:
                loss = model.compute_loss(x, y, model(x))
            gradients = tape.gradient(loss, variables)
            recorder.observe(gradients, variables, model.optimizer)
            model.optimizer.apply(gradients, variables)

        with recorder:
            for (x, y), count in zip(batches(), [10, 10, 4, 10, 4, 4], strict=True):
                step(x, y, count)
                recorder.step()
        return Table(tmp_path / folder).cells

    together = train("together")
    monkeypatch.setattr(bundles, "FEWEST", np.inf)
    assert (6, "hidden_3", "kernel", "update_ratio") in together
    assert together == pytest.approx(train("apart"), rel=1e-4)
