import logging

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tb_layerstats as ls
from tests.backends.keras.models import (
    Sampling,
    Subclassed,
    X,
    Y,
    assert_same_state,
    fit,
    reset,
    stack,
)
from tests.support import quiet


def test_the_table_without_data():
    model = stack()
    kernel = model.layers[0].kernel.numpy()
    kernel[[1, 4]] = 0
    model.layers[0].kernel.assign(kernel)
    result = ls.inspect(model, exclude="out")
    norm = np.linalg.norm(kernel, axis=1).mean()
    assert result.metrics["hidden/kernel/average_norm"] == pytest.approx(norm)
    assert [line.split() for line in str(result).splitlines()[:6]] == [
        ["layer", "tensor", "shape", "average_norm", "zero_rows"],
        ["hidden", "kernel", "6", "×", "8", f"{norm:.4g}", "2"],
        ["hidden", "bias", "8", "0", "8"],
        [],
        ["No", "findings."],
        ["not", "checked:"],
    ]


def test_data_adds_activations_and_the_losss_gradients():
    model = stack()
    with quiet():
        metrics = ls.inspect(model, (X, Y)).metrics
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(keras.losses.sparse_categorical_crossentropy(Y, model(X)))
    norm = np.linalg.norm(tape.gradient(loss, model.layers[0].kernel))
    assert metrics["hidden/kernel/grad_mean_norm"] == pytest.approx(norm, rel=1e-4)
    assert metrics["hidden/output/activation_std"] == pytest.approx(np.std(model.layers[0](X)))


def test_it_changes_nothing():
    def train(inspected):
        reset()
        model = stack(layers.Dense(4), layers.BatchNormalization(), layers.Dropout(0.5), Sampling())
        if inspected:
            assert "grad_norm" in str(ls.inspect(model, (X, Y)))
        fit(model, epochs=1)
        return model

    with quiet():
        assert_same_state(train(True), train(False))


def test_findings_before_training_and_without_targets(caplog):
    dead = layers.Dense(8, "relu", bias_initializer=keras.initializers.Constant(-50), name="dead")
    model = keras.Sequential([keras.Input((6,)), dead, layers.Dense(3)])
    result = ls.inspect(model, X, logger=logging.getLogger("mine"))
    assert [(found.rule, found.layer) for found in result.findings] == [("dead_units", "dead")]
    assert "random projection" in str(result)
    assert [record.levelname for record in caplog.records if "dead_units" in record.message] == [
        "WARNING"
    ]


def test_names_stay_text_in_a_notebook():
    page = ls.inspect({"<img onerror=x>": stack()})._repr_html_()
    assert "&lt;img onerror=x&gt;/hidden" in page
    assert "<img" not in page


def test_a_model_without_weights_is_not_built():
    model = Subclassed()
    with pytest.raises(ValueError, match=r"model\.build"):
        ls.inspect(model, X)
    assert not model.built


@pytest.fixture
def mlflow(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", tmp_path.as_uri())
    import mlflow

    mlflow.set_experiment("test")
    return mlflow


def sent(mlflow, model):
    """What `inspect` returned, and what MLflow holds, which must be the same values."""
    with mlflow.start_run() as run:
        metrics = ls.inspect(model, mlflow=True).metrics
    logged = mlflow.get_run(run.info.run_id).data.metrics
    assert sorted(logged.values()) == sorted(metrics.values())
    return metrics, logged


def test_metrics_reach_the_active_mlflow_run(mlflow):
    model = {"..": stack(), "a=b": stack()}
    with pytest.raises(RuntimeError, match="start_run"):
        ls.inspect(model, mlflow=True)
    metrics, logged = sent(mlflow, model)
    assert logged["a_3d_b/out/kernel/average_norm"] == metrics["a=b/out/kernel/average_norm"]


@pytest.mark.parametrize(
    "keys",
    [
        ["a" * 200 + middle + "b" * 200 for middle in "12"],
        ["層" * 100 + end for end in "12"],  # within 250 characters, but too long for a file
        ["=" * 100, "=" * 101],
        ["a=b", "a_3d_b"],
        ["/a", "a//b", "a/./b", "a /b", "a/"],
        ["a", "a/out/kernel/average_norm"],
    ],
)
def test_names_that_mlflow_would_refuse_or_merge_stay_distinct(mlflow, keys):
    _, logged = sent(mlflow, {key: stack() for key in keys})
    assert max(map(len, logged)) <= 250
    assert sum("out/kernel/weight_norm" in name for name in logged) == len(keys)


def test_more_metrics_than_mlflow_takes_in_one_batch(mlflow):
    variables = {f"v{index}": [tf.Variable([[1.0, index]])] for index in range(260)}
    assert len(sent(mlflow, variables)[1]) > 1000


def test_a_lone_variable_under_a_name():
    assert (
        ls.inspect({"v": keras.Variable([3.0, 4.0], name="w").value}).metrics["v/w/weight_norm"]
        == 5
    )
