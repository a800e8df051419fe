"""The statistics that need the back end's help: those of attention, and of the optimizer."""

import keras
import numpy as np
import pytest
from keras import layers, ops, optimizers

import tb_layerstats as ls
from tb_layerstats.backends.keras.probe import attention
from tb_layerstats.stats.attention import ReducedAttention
from tests.attention import assert_attention, by_hand
from tests.backends.keras.models import long_except_on
from tests.support import OLD_KERAS, Table, our_warnings, quiet

T = 5
IDS = np.random.default_rng(0).integers(1, 9, (6, T)) * (np.arange(T) <= np.arange(6)[:, None] - 1)
REAL, CAUSAL = IDS > 0, np.tri(T, dtype=bool)
BOTH = REAL[:, None, :, None] & REAL[:, None, None]


def recorded(model, x, folder):
    model.compile(optimizers.SGD(0.0), "mse")
    callback = ls.LayerStats(folder, write_graph=False, task="regression")
    model.fit(x, np.zeros((len(x), 1)), 6, shuffle=False, verbose=0, callbacks=[callback])
    return Table(folder)


def scores_of(layer, x):
    """With the axes of examples, heads, queries and keys."""
    if isinstance(layer, layers.AdditiveAttention):
        return (np.tanh(x[:, :, None] + x[:, None]) @ layer.get_weights()[0])[:, None]
    if isinstance(layer, layers.Attention):
        return np.einsum("btd,bsd->bts", x, x)[:, None]
    weights = layer.get_weights()
    query, key = (np.einsum("btd,dhe->bthe", x, weights[i]) + weights[i + 1] for i in (0, 2))
    key = key.repeat(query.shape[2] // key.shape[2], axis=2)
    return np.einsum("bthe,bshe->bhts", query, key) / np.sqrt(query.shape[-1])


@pytest.mark.parametrize(
    "masked",
    [
        pytest.param(False, marks=pytest.mark.long),
        pytest.param(True, marks=long_except_on("tensorflow")),
    ],
)
def test_each_attention_layer(masked, tmp_path, monkeypatch):
    monkeypatch.setattr(attention, "SCORES", 20)
    if masked and OLD_KERAS:
        pytest.skip("its own AdditiveAttention fails on these masks")
    keras.utils.set_random_seed(0)
    cases = {
        layers.MultiHeadAttention(2, 3): False,
        layers.MultiHeadAttention(2, 3): True,
        layers.MultiHeadAttention(2, 3, dropout=0.1): True,
        layers.GroupQueryAttention(3, 4, 2): True,
        layers.GroupQueryAttention(3, 4, 2, dropout=0.1): False,
        layers.Attention(): True,
        layers.AdditiveAttention(): False,
    }
    ids, results = keras.Input((T,), dtype="int32"), []
    tables = [layers.Embedding(9, 4, "he_normal", mask_zero=masked) for _ in cases]
    for table, (layer, causal) in zip(tables, cases.items(), strict=True):
        x = table(ids)
        inputs = [[x, x]] if isinstance(layer, layers.Attention) else [x, x]
        results.append(layer(*inputs, use_causal_mask=causal))
        table.trainable = layer.trainable = False
    with quiet():
        model = keras.Model(ids, layers.Dense(1)(ops.sum(ops.stack(results, 1), (1, 2))))
        found = recorded(model, IDS, tmp_path)
    for table, (layer, causal) in zip(tables, cases.items(), strict=True):
        visible = (BOTH if masked else True) & (CAUSAL if causal else np.True_)
        scores = scores_of(layer, np.float64(table.get_weights()[0][IDS]))
        assert_attention(found, layer.name, by_hand(scores, visible))


@pytest.mark.long
def test_attention_over_two_axes_in_bfloat16(tmp_path):
    x = np.random.default_rng(0).normal(size=(4, 2, 3, 4)).astype("float32")
    layer, inputs = layers.MultiHeadAttention(2, 3, dtype="mixed_bfloat16"), keras.Input((2, 3, 4))
    model = keras.Model(inputs, layers.Dense(1)(layers.Flatten()(layer(inputs, inputs))))
    expected = by_hand(scores_of(layer, x.reshape(4, 6, 4)))
    assert_attention(recorded(model, x, tmp_path), layer.name, expected, rel=0.03)


def test_fused_attention_in_blocks_of_queries(monkeypatch):
    monkeypatch.setattr(attention, "SCORES", 20)
    query, key = np.random.default_rng(0).normal(0, 30, (2, 6, T, 2, 3)).astype("float32")
    arguments = ops.array(query), ops.array(key), 0.01, ops.array(BOTH[:, 0]), True
    reduced = ReducedAttention()
    reduced.add(ops.convert_to_numpy(attention.recomputed(*arguments)))
    expected = by_hand(np.einsum("bthd,bshd->bhts", query, key) / 100, BOTH & CAUSAL)
    assert (reduced.entropy, reduced.max_logit) == pytest.approx(expected, rel=1e-4)


@long_except_on("tensorflow")
def test_a_fault_costs_only_the_attention_statistics(tmp_path, monkeypatch):
    monkeypatch.setattr(attention, "_sums", None)
    ids = keras.Input((T,))
    attended = layers.Attention(name="it")([ids[..., None]] * 2)
    model = keras.Model(ids, layers.Dense(1, name="out")(attended[:, 0]))
    with our_warnings() as said:
        table = recorded(model, IDS, tmp_path)
    assert ["measuring attention failed" in each for each in said] == [True]
    assert table.layers("activation_std") == ["it", "out"]
    assert not table.layers("attention_entropy")


SIZES = np.float32([0] * 20 + [*np.logspace(-10, -2, 180)])


def stepped(optimizer, folder, dtype=None):
    """Each entry gets a steady gradient of its own size. Returns the last update too."""
    layer = layers.Dense(1, use_bias=False, dtype=dtype, name="it")
    model, history = keras.Sequential([keras.Input((200,), dtype=dtype), layer]), []
    if dtype is None:
        layer.set_weights([np.zeros((200, 1))])
    model.compile(optimizer, lambda _, outputs: outputs[:, 0])
    keep = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: history.append(np.float64(layer.get_weights()[0][20:, 0]))
    )
    with quiet():
        callbacks = [ls.LayerStats(folder, write_graph=False, task="regression"), keep]
        model.fit(np.tile(SIZES, (2, 1)), np.zeros(2), epochs=2, verbose=0, callbacks=callbacks)
    found = {k[3]: v for k, v in Table(folder).cells.items() if k[:3] == (2, "it", "kernel")}
    return found, history[0] - history[1]


ADAMS = {
    "scaled": lambda: optimizers.LossScaleOptimizer(optimizers.Adam()),
    "amsgrad": lambda: optimizers.AdamW(weight_decay=0, amsgrad=True),
    "nadam": optimizers.Nadam,
    "lamb": optimizers.Lamb,
}


@pytest.mark.parametrize(
    "name",
    [
        "scaled",
        pytest.param("amsgrad", marks=long_except_on("tensorflow")),
        pytest.param("nadam", marks=long_except_on("tensorflow")),
        pytest.param("lamb", marks=pytest.mark.long),
    ],
)
def test_an_entry_is_under_epsilon_where_that_halves_its_update(name, tmp_path):
    found, update = stepped(ADAMS[name](), tmp_path)
    assert found["epsilon_fraction"] == pytest.approx(np.mean(update < update.max() / 2), abs=0.006)
    assert "lost_update_fraction" not in found


@long_except_on("tensorflow")
def test_updates_that_bfloat16_loses(tmp_path):
    found, update = stepped(optimizers.SGD(1.0), tmp_path, "bfloat16")
    assert found["lost_update_fraction"] == pytest.approx(np.mean(update == 0))
    assert 0.5 < found["lost_update_fraction"] < 1 and "epsilon_fraction" not in found
