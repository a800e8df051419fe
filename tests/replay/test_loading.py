import json
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tb_layerstats as ls
from tests.replay.runs import Late, Scale, X, Y, classifier, fit
from tests.support import Table, our_warnings, quiet, run_python

FORMAT_1 = Path(__file__).parent / "format_1"


def same(model, expected):
    return np.asarray(model(X)).tobytes() == np.asarray(expected).tobytes()


def record(path, models, change):
    """Two snapshots, with `change` between them."""
    with quiet(), ls.Recorder(path, models, snapshots=True) as recorder:
        change()
        recorder.step()


def shake(*models):
    def change():
        for variable in (v for model in models for v in model.trainable_variables):
            variable.assign(variable + tf.constant(0.25, variable.dtype))

    return change


def test_each_step_gives_a_model_of_its_own_with_bit_identical_predictions(run, replay):
    with quiet():
        models = {step: replay.model_at(step) for step in replay.steps}
    assert all(same(model, run.predictions[step]) for step, model in models.items())
    assert models[6].test_on_batch(X, Y)[0] == pytest.approx(run.losses(6).mean(), rel=1e-5)


def test_format_1_stays_readable(tmp_path):
    """Written by release 0.1.0 with Keras 3.8. A new format gets a folder of its own."""
    expected = json.loads((FORMAT_1 / "predictions.json").read_text())
    with quiet():
        replay = ls.Replay(FORMAT_1)
        assert replay.steps == [0, 6]
        for step in replay.steps:
            outputs = replay.model_at(step)(np.array(expected["x"], "float32"))
            assert np.ravel(outputs) == pytest.approx(expected[str(step)], rel=1e-5)
        replay.measure(tmp_path)
    table = Table(tmp_path)
    assert table[6, "", "", "probe_size"] == 96
    assert table[0, "", "", "logs/probe_loss"] == pytest.approx(expected["loss_at_0"], rel=1e-5)


@pytest.mark.long
def test_a_new_process_replays_a_model_that_holds_a_summary_layer(tmp_path):
    model = keras.Sequential([keras.Input((2,)), layers.Dense(1), ls.SummaryLayer()])
    record(tmp_path, model, shake(model))
    script = """
import sys, numpy, tb_layerstats as ls
print(ls.Replay(sys.argv[1]).model_at(1)(numpy.ones((1, 2))).numpy().item())
"""
    assert float(run_python("-c", script, tmp_path)) == model(np.ones((1, 2))).numpy().item()


@pytest.mark.long
@pytest.mark.parametrize(
    "preamble",
    ["from tb_layerstats import SummaryLayer", "import tb_layerstats as ls; ls.SummaryLayer"],
)
def test_a_released_keras_file_with_a_summary_layer_loads_in_a_new_process(preamble):
    """Written by release 0.1.0 with Keras 3.8. The model computes 2a + 3b + 0.5."""
    script = f"""
{preamble}
import sys, keras, numpy
model = keras.saving.load_model(sys.argv[1])
print(type(model.get_layer("seen")).__name__, model(numpy.array([[1, 10]])).numpy().item())
"""
    file = Path(__file__).parent / "summary_layer_0.1.0.keras"
    assert run_python("-c", script, file).split() == ["SummaryLayer", "32.5"]


def test_a_released_keras_file_with_a_summary_layer_loads():
    kind = ls.SummaryLayer
    model = keras.saving.load_model(Path(__file__).parent / "summary_layer_0.1.0.keras")
    assert type(model.get_layer("seen")) is kind
    assert model(np.array([[1, 10]])).numpy().item() == 32.5


def test_a_newer_format_is_refused_and_left_alone(copy):
    manifest = copy / "snapshots/manifest.json"
    manifest.write_text(json.dumps({"format": 2}))
    with pytest.raises(ValueError, match=r"format 2.*Upgrade"):
        ls.Replay(copy)
    fit(classifier(), copy)
    assert json.loads((copy / "earlier-1/snapshots/manifest.json").read_text()) == {"format": 2}


def test_custom_layers_load_through_custom_objects_or_a_model(tmp_path, monkeypatch):
    monkeypatch.setattr(Scale, "__module__", "script")  # older Keras releases import what they can

    def build():
        return keras.Sequential([keras.Input((2,)), layers.Dense(3), Scale()])

    model = build()
    first = model(X)
    record(tmp_path, model, shake(model))
    with pytest.raises(ValueError, match=r"Scale.*custom_objects=.*model="):
        ls.Replay(tmp_path).model_at(0)
    assert same(ls.Replay(tmp_path, custom_objects={"Scale": Scale}).model_at(0), first)
    own = build()
    assert ls.Replay(tmp_path, model=own).model_at(1) is own and same(own, model(X))
    with pytest.raises(ValueError, match="model= is not the model in"):
        ls.Replay(tmp_path, model=classifier()).model_at(0)


def test_a_lambda_is_not_run_because_loading_is_in_safe_mode(tmp_path):
    def build():
        return keras.Sequential([keras.Input((2,)), layers.Dense(3), layers.Lambda(lambda t: -t)])

    model = build()
    record(tmp_path, model, shake(model))
    with pytest.raises(ValueError, match=r"(?i)lambda.*model="):
        ls.Replay(tmp_path).model_at(1)
    assert same(ls.Replay(tmp_path, model=build()).model_at(1), model(X))


def test_a_model_built_by_its_first_batch_keeps_step_0_and_the_names_of_the_run(tmp_path):
    keras.utils.set_random_seed(3)
    initial = Late(4)(X)
    keras.utils.set_random_seed(3)
    model = Late(4)
    with quiet():
        fit(model, tmp_path / "run", epochs=1)
        replay = ls.Replay(tmp_path / "run", model=Late(4))
        assert same(replay.model_at(6), model(X))
        own = replay.model_at(0)
        replay.measure(tmp_path / "again")
    assert same(own, initial), "measuring must give the user's model its weights back"
    live, again = Table(tmp_path / "run"), Table(tmp_path / "again")
    assert again.tensors("weight_norm") == live.tensors("weight_norm")
    with quiet():
        fit(Late(5), tmp_path / "run", epochs=1)
    assert same(ls.Replay(tmp_path / "run/earlier-1", model=Late(4)).model_at(6), model(X))


def test_several_models_come_back_under_their_keys(tmp_path):
    models = {"a": classifier(), "b": classifier(width=3)}
    record(tmp_path, models, shake(*models.values()))
    loaded = ls.Replay(tmp_path).model_at(1)
    assert list(loaded) == ["a", "b"] and all(same(loaded[k], models[k](X)) for k in models)


def lora():
    model = classifier()
    model.layers[0].enable_lora(1)
    return model


def half():
    return keras.Sequential([keras.Input((2,)), layers.Dense(3, dtype="bfloat16")])


class Plain(tf.Module):
    def __init__(self):
        super().__init__()
        self.w = tf.Variable(tf.random.normal((2, 3)))

    def __call__(self, x):
        return x @ self.w


@pytest.mark.parametrize("build", [lora, half, Plain])
def test_unusual_weights_are_kept_bit_for_bit(tmp_path, build):
    model = build()
    record(tmp_path, model, shake(model))
    replay = ls.Replay(tmp_path, model=Plain() if build is Plain else None)
    assert same(replay.model_at(1), model(X))


def flip_a_byte(data):
    return data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]


@pytest.mark.parametrize(
    ("suffix", "damage"),
    [(".weights.h5", lambda d: d[:100]), (".weights.h5", flip_a_byte), (".json", lambda d: b"[]")],
)
def test_a_damaged_snapshot_is_skipped_by_name(copy, tmp_path, suffix, damage):
    file = copy / f"snapshots/step-000000006{suffix}"
    file.write_bytes(damage(file.read_bytes()))
    with our_warnings() as said:
        replay = ls.Replay(copy)
        if damage is flip_a_byte:  # it shows only on reading the whole file
            with pytest.raises(ValueError, match=f"{file.name} is damaged"):
                replay.model_at(6)
            replay.animate("weights", tmp_path / "out.gif", dpi=20)
    assert len(said) == 1 and f"{file} is damaged" in said[0]
    assert replay.steps == [0, 12, 18]


def test_a_damaged_probe_is_named_and_data_replaces_it(copy):
    (copy / "snapshots/probe.h5").write_bytes(b"x")
    with (
        pytest.warns(UserWarning, match=r"probe\.h5 is damaged"),
        pytest.raises(ValueError, match="needs examples"),
    ):
        ls.Replay(copy).draw("activations")
    with quiet():
        assert len(ls.Replay(copy, data=X).draw("activations").axes) == 1


def test_wrong_arguments_give_the_cause_and_the_cure(replay, copy, tmp_path):
    (tmp_path / "empty").mkdir()
    assert ls.Replay(copy / "train").steps == replay.steps
    for attempt, kind, message in [
        (lambda: ls.Replay(tmp_path / "no"), FileNotFoundError, "does not exist"),
        (lambda: ls.Replay(tmp_path / "empty"), ValueError, "snapshots=True"),
        (lambda: ls.Replay(tmp_path), ValueError, f"folder of runs.*{copy.name}"),
        (lambda: ls.Replay(classifier()), TypeError, r"Replay\(model=model"),
        (lambda: ls.Replay(copy, custom_objects=[Scale]), TypeError, "must be a dict"),
        (lambda: ls.Replay(model=Late(2)).draw("weights"), ValueError, "no weights yet"),
        (lambda: replay.model_at(7), ValueError, "nearest: 6 and 12"),
        (lambda: replay.model_at("6"), TypeError, "one of Replay.steps"),
    ]:
        with pytest.raises(kind, match=message):
            attempt()
