"""Training that stops and goes on: steps continue, and the model is left as it was found."""

import gc
import pickle
import weakref

import keras
import numpy as np
import pytest
from keras import layers

import tb_layerstats as ls
from tests.backends.keras.models import LONG, Sampling, X, Y, assert_same_state, fit, reset, stack
from tests.backends.tensorflow.models import TapeGan
from tests.support import Table, contents, our_warnings, quiet, summaries


def sampling():
    return stack(layers.Dense(8, name="hidden"), Sampling(), layers.Dropout(0.2))


def twice(story, tmp_path):
    """Runs `story(callbacks)` unobserved and observed, and compares the models it returns."""
    reset()
    plain = story(lambda **_: [])
    reset()
    with quiet():
        model = story(lambda **options: [ls.LayerStats(tmp_path, **options)])
    assert_same_state(model, plain)
    return Table(tmp_path)


def test_fit_again_with_and_without_the_callback(tmp_path):
    def story(observe):
        model, same = sampling(), observe()
        for callbacks in (same, same, [], observe()):
            fit(model, *callbacks, epochs=1, validation_data=(X, Y), shuffle=True)
        return model

    table = twice(story, tmp_path)
    assert table.steps == [0, 6, 12, 18, 24]
    assert table.over_time("window") == {6: 6, 12: 6, 24: 6}


@pytest.mark.long
def test_recompile_to_fine_tune(tmp_path):
    def story(observe):
        model = sampling()
        for trainable in (False, True):
            model.layers[0].trainable = trainable
            model.compile("adam", model.loss)
            fit(model, *observe(update_freq=4))
        return model

    table = twice(story, tmp_path)
    assert table.epochs == {0: 0, 6: 1, 12: 2, 18: 3, 24: 4}
    assert (table.layers("grad_snr", 12), table.layers("grad_snr", 18)) == (
        ["out"],
        ["hidden", "out"],
    )
    assert [step for step, _ in summaries(tmp_path)["train", "batch_loss"]] == [
        4,
        8,
        12,
        16,
        20,
        24,
    ]


@pytest.mark.parametrize("initial_epoch", [0, pytest.param(2, marks=LONG)])
@pytest.mark.parametrize("keep", ["everything", pytest.param("weights", marks=LONG)])
def test_reload_and_resume(keep, initial_epoch, tmp_path):
    def story(observe):
        model = stack(optimizer="adam")
        fit(model, *observe())
        model.save(tmp_path / "model.keras")
        model = keras.saving.load_model(tmp_path / "model.keras")
        if keep == "weights":
            model.compile("sgd", model.loss)
        fit(model, *observe(), initial_epoch=initial_epoch, epochs=initial_epoch + 1)
        return model

    assert twice(story, tmp_path).epochs == {0: 0, 6: 1, 12: 2, 18: 3}


@pytest.mark.long
def test_a_gan_counts_on_though_its_own_optimizer_never_moves(tmp_path):
    def story(observe):
        model = TapeGan()
        for _ in range(2):
            fit(model, *observe(), x=X, epochs=1)
        return model

    assert twice(story, tmp_path).steps == [0, 6, 12]


def test_a_new_model_in_an_old_directory_starts_over(tmp_path):
    fit(stack(), ls.LayerStats(tmp_path))
    first = Table(tmp_path).cells
    fit(stack(layers.Dense(2, name="other")), ls.LayerStats(tmp_path), epochs=1)
    table = Table(tmp_path / "train")
    assert (table.steps, table.layers("weight_norm", 0)) == ([0, 6], ["other", "out"])
    assert Table(tmp_path / "earlier-1" / "train").cells == first


def test_a_fit_or_recorder_that_never_trains_leaves_the_directory_as_it_was(tmp_path):
    fit(stack(), ls.LayerStats(tmp_path))
    before = contents(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        fit(stack(), ls.LayerStats(tmp_path, snapshots=True), CtrlC(0))
    fit(stack(), ls.LayerStats(tmp_path), epochs=0)
    ls.Recorder(tmp_path / "train", stack(), snapshots=True).close()
    assert contents(tmp_path) == before


class CtrlC(keras.callbacks.Callback):
    def __init__(self, step):
        super().__init__()
        self.left = step

    def on_train_batch_begin(self, batch, logs=None):
        if not self.left:
            raise KeyboardInterrupt
        self.left -= 1


def test_ctrl_c_loses_nothing_and_the_model_trains_and_saves(tmp_path):
    def story(observe):
        model = sampling()
        with pytest.raises(KeyboardInterrupt):
            fit(model, *observe(), CtrlC(8))
        model.save(tmp_path / "model.keras")
        model.evaluate(X, Y, verbose=0)
        fit(model, *observe(), epochs=1)
        return model

    table = twice(story, tmp_path)
    assert table.steps == [0, 6, 8, 14]
    assert table.over_time("window") == {6: 6, 14: 6}
    assert list(table.traced("loss")) == list(range(1, 15))


@pytest.mark.parametrize("ours_first", [pytest.param(True, marks=LONG), False])
def test_backup_and_restore(ours_first, tmp_path_factory, tmp_path):
    def story(observe):
        folder = str(tmp_path_factory.mktemp("backup"))

        def callbacks():
            return [*observe(), keras.callbacks.BackupAndRestore(folder)][
                :: 1 if ours_first else -1
            ]

        with pytest.raises(KeyboardInterrupt):
            fit(stack(), *callbacks(), CtrlC(15), epochs=4)
        model = stack()
        fit(model, *callbacks(), epochs=4)
        return model

    assert twice(story, tmp_path).epochs == {0: 0, 6: 1, 12: 2, 18: 3, 24: 4}


@pytest.mark.parametrize("ours_first", [True, pytest.param(False, marks=LONG)])
def test_early_stopping_measures_the_last_weights_trained(ours_first, tmp_path):
    last = []

    def story(observe):
        stop = keras.callbacks.EarlyStopping(
            "loss", min_delta=9, patience=2, restore_best_weights=True
        )
        model = stack()
        note = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda *_: last.append(model.layers[0].kernel.numpy().std())
        )
        callbacks = [*observe(schedule=ls.schedule.epochs(50)), stop, note]
        fit(model, *callbacks[:: 1 if ours_first else -1], epochs=99)
        return model

    table = twice(story, tmp_path)
    assert table.epochs == {0: 0, 18: 3}
    assert table[18, "hidden", "kernel", "weight_std"] == pytest.approx(last[-1])
    assert table.tensors("grad_snr") == []  # nobody knew to open a window


def test_a_model_fitted_before_is_observed_where_that_is_safe(tmp_path):
    def story(observe):
        model = stack(layers.Dense(8), layers.Dropout(0.2))
        fit(model, epochs=1, validation_data=(X, Y))
        fit(model, *observe(), epochs=1, validation_data=(X, Y))
        return model

    table = twice(story, tmp_path)
    assert (table.steps, table.over_time("window")) == ([6, 12], {12: 6})


@pytest.mark.parametrize(
    ("build", "change", "reason"),
    [
        (sampling, lambda model: None, "seeded tf.random"),
        (stack, lambda model: setattr(model.layers[0], "trainable", False), "changed since"),
    ],
)
def test_where_a_new_trace_would_train_otherwise_gradients_are_left_out(
    build, change, reason, tmp_path
):
    def train(*callbacks):
        reset()
        model = build()
        fit(model, epochs=1)
        change(model)
        fit(model, *callbacks, epochs=1)
        return model

    with our_warnings() as said:
        assert_same_state(train(ls.LayerStats(tmp_path)), train())
    assert [reason in message and "compile()" in message for message in said] == [True]
    table = Table(tmp_path)
    assert (table.layers("grad_norm"), table.layers("info_xt")[0]) == ([], "hidden")


def test_the_model_is_left_as_it_was_found(tmp_path):
    def state(model):
        owners = [model, model.optimizer, *model.layers]
        methods = keras.layers.Layer.__call__, keras.optimizers.Adam.apply
        return [sorted(vars(owner)) for owner in owners], len(model.variables), methods

    plain, model = stack(), stack()
    fit(plain, validation_data=(X, Y))
    fit(model, ls.LayerStats(tmp_path), validation_data=(X, Y))
    assert state(model) == state(plain)
    assert model.evaluate(X, Y, verbose=0, return_dict=True).keys() == {"loss"}
    assert_same_state(pickle.loads(pickle.dumps(model)), model)

    parts = (
        model,
        model.weights[0].value.handle,
        next(iter(model.train_function.hook.tap._window._slots.values())),
    )
    references = [weakref.ref(part) for part in parts]
    del model, parts
    keras.backend.clear_session()
    gc.collect()
    model_alive, weights_alive, buffers_alive = (each() is not None for each in references)
    assert not model_alive
    assert weights_alive or not buffers_alive  # older TensorFlow releases never free a trace


class DrawsWhileTraced(layers.Layer):
    def call(self, x):
        return x + np.random.normal(size=x.shape[-1]).astype("float32")


@pytest.mark.long
def test_under_xla_a_second_trace_is_used_only_if_it_is_the_same(tmp_path):
    def train(*callbacks):
        reset()
        model = stack(layers.Dense(8, name="hidden"), DrawsWhileTraced())
        model.compile("adam", model.loss, jit_compile=True)
        fit(model, *callbacks)
        return model.get_weights(), np.random.random()

    with quiet():
        weights, draw = train(ls.LayerStats(tmp_path, gradient_window=3))
    plain_weights, plain_draw = train()
    assert draw == plain_draw
    for ours, plain in zip(weights, plain_weights, strict=True):
        np.testing.assert_allclose(ours, plain, atol=1e-5)


def test_under_xla_the_steps_between_windows_run_without_the_tap(tmp_path):
    model = stack(layers.Dense(8, name="hidden"), layers.Dropout(0.2))
    model.compile("adam", model.loss, jit_compile=True)
    fit(model, ls.LayerStats(tmp_path, gradient_window=3))
    assert model.train_function._alike
