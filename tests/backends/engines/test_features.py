"""What `LayerStats` does beyond the statistics of a plain run, on each back end."""

import inspect
import os

import keras
import numpy as np
import pytest
from keras import layers, ops
from sklearn.metrics import average_precision_score

import tb_layerstats as ls
from tests.backends.keras.models import (
    BACKEND,
    BATCH,
    LOSS,
    X,
    Y,
    assert_same_state,
    batches,
    fit,
    only_on,
    reset,
    stack,
)
from tests.support import Table, our_warnings, quiet, summaries, traced

_rng = np.random.default_rng(1)
WEIGHTS = [_rng.normal(size=shape).astype("float32") / 2 for shape in [(6, 8), 8, (8, 3), 3]]


def by_numpy(weights, x, y):
    """The hidden layer's output, the probabilities and the gradients of `stack()`."""
    kernel, bias, out_kernel, out_bias = map(np.float64, weights)
    hidden = np.tanh(x @ kernel + bias)
    shares = np.exp(hidden @ out_kernel + out_bias)
    shares /= shares.sum(axis=1, keepdims=True)
    error = (shares - np.eye(3)[y]) / len(x)
    inner = error @ out_kernel.T * (1 - hidden**2)
    return hidden, shares, [x.T @ inner, inner.sum(0), hidden.T @ error, error.sum(0)]


def known(**options):
    reset()
    model = stack(optimizer=keras.optimizers.SGD(0.1), **options)
    model.set_weights([weight.copy() for weight in WEIGHTS])  # Older JAX trains in their memory.
    return model


def mean_average_precision(y, shares):
    return np.mean([average_precision_score(y == c, shares[:, c]) for c in range(3)])


def recorded(folder):
    largest = {"largest": lambda tensor: float(np.abs(tensor.value).max())}
    stock = {"histogram_freq": 1, "write_images": True, "update_freq": 2}
    callback = ls.LayerStats(folder, **stock, statistics=largest, snapshots=True)
    with quiet():
        fit(known(), callback, validation_data=(X[:40], Y[:40]))
    return folder


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """`other_engines.py` chooses the place, to compare the back ends."""
    return recorded(os.environ.get("ENGINE_RUN") or tmp_path_factory.mktemp("run"))


def test_a_run_against_numpy(run):
    weights, steps = WEIGHTS, []
    for x, y in batches() * 2:
        steps.append(by_numpy(weights, x, y)[2])
        before, weights = weights, [w - 0.1 * g for w, g in zip(weights, steps[-1], strict=True)]
    hidden, shares, _ = by_numpy(weights, X, Y)
    kernels = np.stack([gradients[0] for gradients in steps[6:]])
    norm = np.linalg.norm
    expected = {
        ("hidden", "kernel", "weight_norm"): norm(weights[0]),
        ("hidden", "kernel", "grad_snr"): norm(kernels.mean(0)) / norm(kernels.std(0)),
        ("hidden", "kernel", "update_ratio"): norm(weights[0] - before[0]) / norm(before[0]),
        ("hidden", "output", "activation_std"): hidden.std(),
        ("hidden", "output", "info_ty"): ls.estimators.Adaptive()(hidden, Y)[1],
        ("hidden", "output", "largest"): np.abs(hidden).max(),
        ("out", "output", "average_precision"): mean_average_precision(Y, shares),
        ("out", "output", "val_average_precision"): mean_average_precision(Y[:40], shares[:40]),
        ("", "", "grad_global_norm"): norm([norm(gradient) for gradient in steps[-1]]),
        ("", "", "learning_rate"): 0.1,
    }
    table = Table(run)
    assert {key: table[(12, *key)] for key in expected} == pytest.approx(expected, rel=1e-3)
    first = by_numpy(WEIGHTS, X, Y)[0]
    assert table[0, "hidden", "output", "activation_std"] == pytest.approx(first.std(), rel=1e-5)


def test_the_stock_output(run):
    found = summaries(run)
    assert [step for step, _ in found["train", "batch_loss"]] == [2, 4, 6, 8, 10, 12]
    assert [step for step, _ in found["validation", "evaluation_loss_vs_iterations"]] == [6, 12]
    assert found["train", "epoch_learning_rate"][1][1] == pytest.approx(0.1)
    assert found["validation", "epoch_loss"][1][1] == Table(run)[12, "", "", "logs/val_loss"]
    [histograms] = [v for (_, tag), v in found.items() if tag.endswith("hidden/kernel/histogram")]
    assert [buckets[:, 2].sum() for _, buckets in histograms] == [48, 48]
    assert ("train", "keras") in found
    assert any(tag.endswith("hidden/kernel/image") for _, tag in found)


def test_replay_loads_and_measures_the_snapshots(run, tmp_path):
    replay = ls.Replay(run)
    assert replay.steps == [0, 6, 12]
    np.testing.assert_array_equal(replay.model_at(0).get_weights()[0], WEIGHTS[0])
    with quiet():
        replay.measure(tmp_path)
    again, live = Table(tmp_path), Table(run)
    for key in [("hidden", "output", "activation_std"), ("hidden", "kernel", "weight_norm")]:
        assert again[(12, *key)] == pytest.approx(live[(12, *key)])
    _, shares, _ = by_numpy(WEIGHTS, X, Y)
    loss = -np.log(shares[np.arange(len(Y)), Y]).mean()
    assert again[0, "", "", "logs/probe_loss"] == pytest.approx(loss, rel=1e-5)


@pytest.mark.long
def test_replay_draws_every_view(tmp_path):
    reset()
    model = stack(layers.Dense(4, "tanh", name="hidden"), shape=(2,), metrics=["accuracy"])
    fit(model, ls.LayerStats(tmp_path, snapshots=True), x=X[:, :2], y=Y)
    views = [
        "boundary",
        "features:hidden",
        "loss",
        "example_losses",
        "probabilities",
        "preactivations",
    ]
    views += ["activations", "gradients", "weights"]
    with quiet():
        figure = ls.Replay(tmp_path).draw(views)
    assert sum(axes.has_data() for axes in figure.axes) >= len(views)


def test_inspect():
    model = known()
    with quiet():
        metrics = ls.inspect(model, (X[:BATCH], Y[:BATCH])).metrics
    hidden, _, gradients = by_numpy(WEIGHTS, X[:BATCH], Y[:BATCH])
    assert metrics["hidden/output/activation_mean"] == pytest.approx(hidden.mean(), rel=1e-4)
    assert metrics["out/kernel/grad_norm"] == pytest.approx(np.linalg.norm(gradients[2]), rel=1e-4)
    assert_same_state(model, known())


@pytest.mark.long
def test_a_model_with_two_outputs_trains_alike_after_inspect(tmp_path):
    def train(*callbacks):
        reset()
        x = keras.Input((6,), name="x")
        hidden = layers.Dropout(0.2)(layers.BatchNormalization()(layers.Dense(4)(x)))
        outputs = {"kind": layers.Dense(3, "softmax", name="kind")(hidden)}
        outputs["size"] = layers.Dense(1, name="size")(hidden)
        model = keras.Model({"x": x}, outputs)
        model.compile("sgd", {"kind": LOSS, "size": "mse"})
        data = {"x": X}, {"kind": Y, "size": X[:, :1]}
        if callbacks:
            assert ls.inspect(model, data).metrics["size/kernel/grad_norm"] > 0
            assert ls.inspect(model, data[0]).metrics["size/kernel/grad_norm"] > 0
        fit(model, *callbacks, x=data[0], y=data[1], validation_data=data, shuffle=True)
        return model

    with quiet():
        assert_same_state(train(ls.LayerStats(tmp_path)), train())
    assert Table(tmp_path).tensors("val_average_precision") == [("kind", "output")]


def test_check_numerics_and_a_summary_layer(tmp_path):
    """The logarithm first meets a negative number in the third batch."""
    x = np.abs(X) + 1
    x[2 * BATCH, 0] = -1
    reset()
    model = stack(ls.SummaryLayer(name="seen"), layers.Lambda(ops.log, name="log"))
    with pytest.warns(UserWarning, match="step 3 has a non-finite gradient"):
        fit(model, ls.LayerStats(tmp_path, check_numerics=True), x=x, y=Y, epochs=1)
    table = Table(tmp_path)
    assert table.steps == [0, 3, 6]
    assert table.tensors("first_nonfinite_step", 3) == [("log", "output")]
    assert table[6, "seen", "output", "training_mean"] == pytest.approx(x[5 * BATCH :].mean())
    assert [(each.rule, each.layer) for each in ls.diagnose(tmp_path)] == [("nonfinite", "log")]


@pytest.mark.long
def test_check_numerics_blames_a_gradient_and_no_scalers_overflow(tmp_path):
    reset()
    root = layers.Lambda(lambda x: ops.sqrt(x * 0), name="root")
    model = stack(layers.Dense(4, name="first"), layers.Dense(4, name="second"), root)
    with pytest.warns(UserWarning, match="step 1 has a non-finite gradient"):
        fit(model, ls.LayerStats(tmp_path / "bad", check_numerics=True), epochs=1)
    assert Table(tmp_path / "bad").layers("first_nonfinite_step") == ["second"]
    scaler = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), initial_scale=2.0**20)
    model = stack(layers.Dense(4, dtype="mixed_float16"), optimizer=scaler)
    fit(model, ls.LayerStats(tmp_path / "good", check_numerics=True))
    assert 0 < int(scaler.inner_optimizer.iterations.numpy()) < 12
    assert not Table(tmp_path / "good").tensors("first_nonfinite_step")


class Forgetful(layers.Layer):
    def build(self, shape):
        self.unused = self.add_weight((2,), "ones", name="unused")

    def call(self, x):
        return x


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_a_variable_that_the_loss_does_not_reach_is_diagnosed(tmp_path):
    reset()
    model = stack(Forgetful(name="idle"))
    found = [ls.inspect(model, (X, Y)).findings]
    fit(model, ls.LayerStats(tmp_path))
    for findings in [*found, ls.diagnose(tmp_path)]:
        assert [each.layer for each in findings] == ["idle"]
    assert Table(tmp_path).layers("grad_norm") == ["out"]


@pytest.mark.long
def test_later_fits_and_a_resume_go_on_counting(tmp_path):
    plain = known()
    fit(plain, epochs=4)
    model = known()
    with quiet():
        fit(model, epochs=1)
        fit(model, ls.LayerStats(tmp_path / "run"), epochs=1)
        fit(model, ls.LayerStats(tmp_path / "run", include="out"), epochs=1)
        model.save(tmp_path / "model.keras")
        model = keras.saving.load_model(tmp_path / "model.keras")
        fit(model, ls.LayerStats(tmp_path / "run", include="out"), epochs=1)
    assert_same_state(model, plain)
    table = Table(tmp_path / "run")
    assert [table.layers("grad_snr", step) for step in table.steps[1:]] == [
        ["hidden", "out"],
        ["out"],
        ["out"],
    ]
    assert table.steps[-1] - table.steps[0] == 18


@pytest.mark.long
@only_on("tensorflow", "jax")
@pytest.mark.parametrize("was_observed", [False, True])
def test_a_change_that_the_traced_step_does_not_know_of_stays_unknown(was_observed, tmp_path):
    def train(earlier, *callbacks):
        reset()
        model = stack(layers.Dense(4, "relu"), layers.Dropout(0.1))
        fit(model, *earlier, epochs=1)
        model.layers[1].rate = 0.5
        fit(model, *callbacks, epochs=1)
        return model

    with our_warnings() as said:
        earlier = [ls.LayerStats(tmp_path, include="out")] * was_observed
        model = train(earlier, ls.LayerStats(tmp_path))
    assert_same_state(model, train([]))
    assert ["compile()" in message for message in said] == [True]


@pytest.mark.long
def test_ctrl_c_in_a_measurement_leaves_the_weights_of_that_step(tmp_path):
    def interrupt(tensor):
        if tensor.kind == "gradient":
            raise KeyboardInterrupt

    model, plain = known(), known()
    callback = ls.LayerStats(tmp_path, schedule=ls.schedule.steps(3), statistics={"a": interrupt})
    with pytest.raises(KeyboardInterrupt):
        fit(model, callback)
    fit(plain, x=X[: 3 * BATCH], y=Y[: 3 * BATCH], epochs=1)
    assert_same_state(model, plain)


@pytest.mark.long
def test_a_fault_in_the_tap_warns_once(tmp_path, monkeypatch):
    engine = "tensorflow" if BACKEND == "tensorflow" else "shared"
    monkeypatch.setattr(f"tb_layerstats.backends.keras.engines.{engine}.tap.changes_weights", None)
    with our_warnings() as said:
        fit(model := known(), ls.LayerStats(tmp_path))
    fit(plain := known())
    assert_same_state(model, plain)
    assert ["collecting gradients failed" in message for message in said] == [True]
    assert Table(tmp_path).tensors("activation_mean") and not Table(tmp_path).tensors("grad_norm")


@pytest.mark.long
def test_validation_in_executions_of_several_steps(tmp_path):
    fit(
        model := known(steps_per_execution=2),
        ls.LayerStats(tmp_path),
        validation_data=(X[:40], Y[:40]),
    )
    expected = mean_average_precision(Y[:40], by_numpy(model.get_weights(), X[:40], Y[:40])[1])
    found = Table(tmp_path)[12, "out", "output", "val_average_precision"]
    assert found == pytest.approx(expected, rel=1e-3)


@pytest.mark.long
def test_a_generator_of_unknown_length_with_several_steps_a_call(tmp_path):
    def train(*callbacks):
        stream = (batch for batch in (batches() * 2)[:7])
        fit(model := known(steps_per_execution=3), *callbacks, x=stream, epochs=1)
        return model

    with quiet():
        assert_same_state(model := train(ls.LayerStats(tmp_path)), train())
    steps = int(model.optimizer.iterations.numpy())
    assert Table(tmp_path).over_time("window") == {steps: steps}


@only_on("jax", "torch")
@pytest.mark.parametrize("may_skip", [pytest.param(False, marks=pytest.mark.long), True])
def test_only_measurements_bring_anything_to_the_host(may_skip, tmp_path, monkeypatch):
    """Counts the conversions to Python and NumPy in our code, step by step."""
    steps, fetched = [], set()

    def counting(original):
        def convert(*args, **kwargs):
            frame = inspect.currentframe().f_back
            frame = frame.f_back if frame.f_code.co_name == "asarray" else frame
            while frame and f"keras{os.sep}src{os.sep}backend" in frame.f_code.co_filename:
                is_step = frame.f_code.co_filename.endswith("trainer.py")
                frame = None if is_step else frame.f_back
            if frame and f"tb_layerstats{os.sep}" in frame.f_code.co_filename:
                fetched.add(len(steps))
            return original(*args, **kwargs)

        return convert

    kind = type(ops.ones(()))
    for name in ("__array__", "__bool__", "__float__", "__int__", "item", "tolist"):
        monkeypatch.setattr(kind, name, counting(getattr(kind, name)))
    plain, counted = np.asarray, counting(np.asarray)  # It reads JAX's buffers with no method.

    def asarray(array, *args, **kwargs):
        return (counted if isinstance(array, kind) else plain)(array, *args, **kwargs)

    monkeypatch.setattr(np, "asarray", asarray)
    monkeypatch.setattr(ops, "convert_to_numpy", counting(ops.convert_to_numpy))
    counter = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda *_, **__: steps.append(None)
    )
    options = {"schedule": ls.schedule.steps(8), "gradient_window": 4, "probe_size": 4}
    data = {"x": np.tile(X, (32, 1)), "y": np.tile(Y, 32), "batch_size": 128}
    optimizer = keras.optimizers.SGD(0.1, gradient_accumulation_steps=2 if may_skip else None)
    model = stack(
        optimizer=keras.optimizers.LossScaleOptimizer(optimizer) if may_skip else optimizer
    )
    fit(model, counter, ls.LayerStats(tmp_path, **options), **data, epochs=1)
    # The first eight batches are looked at, to learn what the data is like.
    assert fetched - set(range(9)) == {16, 24}


@only_on("jax")
@pytest.mark.long
def test_an_update_inside_a_branch_gets_a_note(tmp_path):
    import jax

    class Careful(keras.Sequential):
        def train_step(self, state, data):
            step = super().train_step
            return jax.lax.cond(data[0].sum() > 0, step, step, state, data)

    def train(*callbacks):
        reset()
        model = Careful([keras.Input((6,)), layers.Dense(3, "softmax", name="out")])
        model.compile("sgd", LOSS)
        fit(model, *callbacks)
        return model

    with our_warnings() as said:
        assert_same_state(train(ls.LayerStats(tmp_path)), train())
    assert ["inside a loop or a branch" in message for message in said] == [True]
    assert Table(tmp_path).tensors("activation_mean") and not Table(tmp_path).tensors("grad_norm")


@only_on("torch")
@pytest.mark.long
def test_torch_compile_draws_the_same_numbers_and_gives_precision_recall(tmp_path):
    import torch

    def train(*callbacks):
        reset()
        noise = layers.TorchModuleWrapper(torch.nn.Dropout(0.3))
        model = stack(layers.Dense(8, name="hidden"), noise, jit_compile=True)
        fit(model, *callbacks, validation_data=(X, Y))
        return model, torch.rand(1).item()

    with quiet():
        model, drawn = train(ls.LayerStats(tmp_path, gradient_window=2))
    plain, expected = train()
    assert_same_state(model, plain, 1e-6)
    assert drawn == expected
    table = Table(tmp_path)
    assert table.over_time("window") == {6: 2, 12: 2}
    losses = traced(tmp_path, "loss")
    assert np.mean([losses[step] for step in range(7, 13)]) == pytest.approx(
        table[12, "", "", "logs/loss"]
    )
    on_probe = table[12, "out", "output", "average_precision"]
    assert table[12, "out", "output", "val_average_precision"] == pytest.approx(on_probe)


@pytest.mark.long
def test_a_model_that_has_trained_unobserved_gets_its_gradients(tmp_path):
    reset()
    hidden = layers.Embedding(4, 4), layers.LSTM(4), layers.Dense(4, "relu"), layers.Dropout(0.1)
    model, data = stack(*hidden, shape=(6,), optimizer="adam"), {"x": np.int32(X > 0), "y": Y}
    fit(model, **data, epochs=1, validation_split=0.25)
    with quiet():
        fit(model, ls.LayerStats(tmp_path), **data, epochs=1, validation_split=0.25)
    assert Table(tmp_path).tensors("grad_snr") and Table(tmp_path).tensors("val_average_precision")
