"""`fit()` under `run` and `auto`, on every engine."""

import contextlib
import gc
import random
import re
import sys
import warnings
import weakref

import keras
import numpy as np
import pytest
from keras import layers

import tb_layerstats as ls
from tb_layerstats.attach.keras import attached
from tb_layerstats.attach.session import Session
from tests.backends.keras.models import (
    BACKEND,
    BATCH,
    LONG,
    LOSS,
    Classifier,
    Sampling,
    X,
    Y,
    assert_same_state,
    fit,
    long_except_on,
    reset,
    stack,
)
from tests.support import Table, our_warnings, quiet, summaries


def steps_of(session):
    return [Table(run.directory).steps for run in session.runs]


def wrapped_methods():
    fitting = (
        keras.Model.fit,
        keras.Model.train_on_batch,
        keras.callbacks.CallbackList.on_train_begin,
    )
    return *fitting, keras.optimizers.SGD.apply, keras.Layer.__new__, keras.Model.compile


@long_except_on("tensorflow")
def test_a_fit_is_recorded_as_by_the_callback_and_nothing_else_changes(tmp_path):
    def program(*callbacks):
        reset()
        model, given = stack(layers.Dense(8), layers.Dropout(0.3), Sampling()), [*callbacks]
        model.fit(X, Y, BATCH, 2, 0, given, validation_data=(X, Y))
        assert given == [*callbacks]
        return model, (random.random(), np.random.rand(), layers.Dense(1).name, set(vars(model)))

    before, session = wrapped_methods(), Session(str(tmp_path))
    by_hand, state = program(ls.LayerStats(tmp_path / "by hand"))
    with quiet(), attached(session):
        model, own_state = program()
    assert wrapped_methods() == before
    assert_same_state(model, by_hand)
    assert own_state == state
    assert [run.state for run in session.runs] == ["ended"]
    assert Table(tmp_path / "run").cells == Table(tmp_path / "by hand").cells
    scalars = summaries(tmp_path / "run")["validation", "epoch_loss"]
    assert [float(value) for _, value in scalars] == model.history.history["val_loss"]


@LONG
def test_later_fits_go_on_in_the_run_and_are_reported_once(tmp_path, monkeypatch, capsys):
    def reported_steps():
        return re.findall(r"Recorded (\d+) steps", capsys.readouterr().err)

    monkeypatch.setattr("tb_layerstats.attach.keras.runs.SECONDS_BETWEEN_REPORTS", np.inf)
    with quiet(), attached(session := Session(str(tmp_path))):
        model = stack()
        for _ in range(3):
            fit(model, epochs=1)
        model.layers[0].trainable = False
        model.compile("sgd", LOSS)
        fit(model, epochs=1)
        assert reported_steps() == ["6"]
        session.become_idle()
        assert reported_steps() == ["24"]
        fit(model, epochs=1)
    assert reported_steps() == ["30"]
    assert steps_of(session) == [[0, 6, 12, 18, 24, 30]]


@LONG
def test_a_sweep_gives_a_run_each_and_keeps_no_model_alive(tmp_path):
    class Tuned(keras.Sequential):
        def fit(self, x, y):
            progress = keras.callbacks.CallbackList(add_history=True, model=self)
            given = list(progress.callbacks)
            super().fit(x, y, BATCH, callbacks=progress)
            assert progress.callbacks == given

    def train():
        model = Tuned([keras.Input((6,)), layers.Dense(3, "softmax")])
        model.compile("sgd", LOSS)
        model.fit(X, Y)
        model.fit(X, Y)
        return weakref.ref(model)

    with quiet(), attached(session := Session(str(tmp_path))):
        models = [train(), train()]
        reset()
        for _ in range(3):  # Traced functions let go of each other one collection at a time.
            gc.collect()
        assert [model() for model in models] == [None, None]
    assert steps_of(session) == [[0, 6, 12]] * 2


@LONG
@pytest.mark.parametrize("is_own", [False, True])
def test_the_last_step_comes_inside_a_later_fit_and_a_call_of_several_steps(is_own, tmp_path):
    class Stop(BaseException):
        pass

    class Stopping(Session):
        def _on_change(self, run):
            if run.state == "at its last step":
                raise Stop

    with quiet(), attached(session := Stopping(str(tmp_path), steps=9)), pytest.raises(Stop):
        model = stack(steps_per_execution=2)
        for _ in range(3):
            fit(model, *[ls.LayerStats(tmp_path / "own")] * is_own, epochs=1)
    [run] = session.runs
    assert (run.is_adopted, Table(run.directory).steps[-1]) == (is_own, 9)
    assert int(model.optimizer.iterations) == 9
    assert (tmp_path / "run").exists() != is_own


@LONG
@pytest.mark.parametrize("fault", ["directory", "data", "data for a step"])
def test_what_the_callback_refuses_is_one_warning(fault, tmp_path):
    def program():
        reset()
        model = Classifier() if fault == "data for a step" else stack()
        fit(model), fit(model)
        return model

    (tmp_path / "file").touch()
    folder = tmp_path / "file" if fault == "directory" else tmp_path
    keywords = {} if fault == "directory" else {"data": (X[:, :2], Y)}
    with our_warnings() as said, attached(Session(str(folder), keywords)):
        model = program()
    assert len(said) == 1 and ("write" if fault == "directory" else "data=") in said[0]
    assert_same_state(model, program())


@LONG
def test_an_exception_between_steps_leaves_a_finished_log(tmp_path):
    def fail(epoch, logs):
        if epoch:
            raise KeyboardInterrupt

    with quiet(), attached(session := Session(str(tmp_path))):
        with pytest.raises(KeyboardInterrupt):
            fit(model := stack(), keras.callbacks.LambdaCallback(on_epoch_begin=fail))
        assert session.runs[0].state == "ended"
        assert list(Table(tmp_path).traced("loss")) == [1, 2, 3, 4, 5, 6]
        fit(model, epochs=1)
    assert steps_of(session) == [[0, 6, 12]]


@LONG
def test_a_loop_that_cannot_be_watched_is_told_the_cure(tmp_path):
    model = stack()
    with our_warnings() as said, attached(Session(str(tmp_path))):
        for _ in range(2):
            model.train_on_batch(X, Y)
    assert len(said) == 1 and "Call fit()" in said[0]
    with our_warnings() as said, attached(Session(str(tmp_path))):
        for _ in range(2):
            weights = model.trainable_weights
            model.optimizer.apply([keras.ops.ones(each.shape) for each in weights], weights)
    assert len(said) == 1 and ("Recorder" if BACKEND == "tensorflow" else "train_step") in said[0]


@pytest.mark.skipif(BACKEND == "torch", reason="it traces an update")
def test_a_compiled_loop_is_known_to_take_many_steps(tmp_path):
    heard, session = [], Session(str(tmp_path))
    session.cannot_watch = lambda _, is_one_step: heard.append(is_one_step)
    optimizer, weight = keras.optimizers.SGD(), keras.Variable(1.0)
    optimizer.build([weight])

    def update(gradient):
        with keras.StatelessScope():
            optimizer.apply([gradient], [weight])

    compiled = getattr(sys.modules[BACKEND], "jit" if BACKEND == "jax" else "function")(update)
    with attached(session):
        update(keras.ops.ones(()))
        compiled(keras.ops.ones(()))
    assert heard == [True, False]


@LONG
@pytest.mark.skipif(BACKEND != "torch", reason="it trains with torch.optim")
def test_a_loop_with_torch_optim_is_told_the_cure(tmp_path):
    import torch

    def train(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            model(torch.as_tensor(X, dtype=torch.float32)).sum().backward()
            optimizer.step()

    with our_warnings() as said, attached(Session(str(tmp_path))):
        train(torch.nn.Linear(6, 3))
        assert not said
        train(stack())
    assert len(said) == 1 and "torch.optim" in said[0]


@LONG
def test_the_programs_warnings_are_neither_repeated_nor_added_to(tmp_path):
    def shown(watching):
        reset()
        with warnings.catch_warnings(record=True) as caught, watching:
            warnings.simplefilter("default")
            model = keras.Sequential([layers.Dense(4), layers.Dense(1, "softmax")])
            model.compile("sgd", "binary_crossentropy")
            model.fit(X, Y > 0, BATCH, 3, 0)
        return [str(each.message) for each in caught if each.category is UserWarning]

    shown(attached(Session(str(tmp_path / "imports"))))
    alone = shown(contextlib.nullcontext())
    assert alone and shown(attached(Session(str(tmp_path)))) == alone
