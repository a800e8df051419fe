import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tb_layerstats as ls
from tb_layerstats.backends.torch.probe import attention
from tests.attention import assert_attention, by_hand
from tests.backends.torch import loops
from tests.support import Table, our_warnings, quiet

N, T, HEADS = 6, 5, 2
X = torch.randn(N, T, 8, generator=torch.Generator().manual_seed(0))
CAUSAL = torch.ones(T, T, dtype=torch.bool).tril()
BIAS = torch.linspace(-3, 3, HEADS * T * T).reshape(HEADS, T, T)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(attention, "SCORES", 130)


def measured(model, data, folder, **options):
    with quiet(), ls.watch(model, folder, data=data, **options):
        pass
    return Table(folder)


def split(x, heads=HEADS):
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)


class Attends(nn.Module):
    """Its keys are its queries, in reverse. An example's first column says which are visible."""

    def __init__(self, function, gain=1):
        super().__init__()
        self.function, self.gain = function, nn.Parameter(torch.tensor(float(gain)))

    def forward(self, x):
        query = split(x * self.gain)
        return self.function(query, query.flip(2), (x[..., 0] > 0)[:, None, None])


def in_place(q, k, real):
    scores = torch.einsum("bhtd,bhsd->bhts", q, k)
    scores += BIAS * 2
    scores.masked_fill_(~CAUSAL, -math.inf)
    scores /= 2
    return scores.softmax(-1) @ k


def as_bloom(q, k, real):
    bias = BIAS.repeat(len(q), 1, 1)
    scores = bias.baddbmm(batch1=q.flatten(0, 1), batch2=k.flatten(0, 1).mT, alpha=0.5)
    return F.softmax(scores.view(-1, HEADS, T, T), dim=-1, dtype=torch.float32) @ k


def additive(real, low):
    return torch.zeros(real.shape).masked_fill(~real, low)


SDPA, REAL = F.scaled_dot_product_attention, (X[..., 0] > 0)[:, None, None]
WAYS = {
    "plain": (lambda q, k, real: SDPA(q, k, k), True, 0),
    "causal": (lambda q, k, real: SDPA(q, k, k, is_causal=True), CAUSAL, 0),
    "masked": (lambda q, k, real: SDPA(q, k, k, real & CAUSAL), REAL & CAUSAL, 0),
    "biased": (lambda q, k, real: SDPA(q, k, k, BIAS + additive(real, -1e4)), REAL, BIAS),
    "scaled": (lambda q, k, real: SDPA(query=q * 5, key=k, value=k, scale=0.1), True, 0),
    "written out": (
        lambda q, k, real: (additive(real, -1e4) + q @ k.mT / 2).softmax(3) @ k,
        REAL,
        0,
    ),
    "where": (lambda q, k, real: torch.where(CAUSAL, q @ k.mT / 2, -1e9).softmax(-1), CAUSAL, 0),
    "in place": (in_place, CAUSAL, BIAS),
    "as BLOOM": (as_bloom, True, BIAS),
}


@pytest.mark.parametrize("gain", [1, 128])
@pytest.mark.parametrize("way", WAYS)
def test_a_module_that_attends(way, gain, tmp_path):
    function, visible, bias = WAYS[way]
    table = measured(nn.Sequential(Attends(function, gain)), X, tmp_path)
    query = split(X * gain).double()
    assert_attention(table, "0", by_hand(query @ query.flip(2).mT / 2, visible, bias))


def test_heads_that_share_keys_in_bfloat16(tmp_path):
    def grouped(q, k, real):
        return SDPA(torch.cat([q, 2 * q], 1), k, k, enable_gqa=True)

    table = measured(Attends(grouped).bfloat16(), X.bfloat16(), tmp_path)
    query = split(X.bfloat16()).double()
    scores = torch.cat([query, 2 * query], 1) @ query.flip(2)[:, [0, 0, 1, 1]].mT / 2
    assert_attention(table, "Attends", by_hand(scores))


def changed_unseen(q, k, real):
    scores = q @ k.mT
    scores[..., 0] = -1e9
    return scores.softmax(-1)


@pytest.mark.parametrize(
    "function",
    [
        changed_unseen,
        lambda q, k, real: (q @ k.mT).softmax(1),
        lambda q, k, real: q.softmax(-1),
        lambda q, k, real: SDPA(q, k * math.nan, k),
        lambda q, k, real: SDPA(q, k, k, real & False),
    ],
)
def test_other_softmaxes_and_undefined_scores_give_no_number(function, tmp_path):
    table = measured(Attends(function), X, tmp_path)
    assert table.layers("activation_nonfinite") == ["Attends"]
    assert not table.layers("attention_entropy") + table.layers("attention_max_logit")


def test_a_fault_costs_only_the_attention_statistics(tmp_path, monkeypatch):
    monkeypatch.setattr(attention, "_sums", None)
    with our_warnings() as said, ls.watch(Attends(WAYS["plain"][0]), tmp_path, data=X):
        pass
    assert ["measuring attention failed" in each for each in said] == [True]
    assert Table(tmp_path).layers("activation_std") == ["Attends"]


class MultiHead(nn.Module):
    def __init__(self, call, **options):
        super().__init__()
        self.inner, self.call = nn.MultiheadAttention(8, HEADS, **options), call
        nn.init.normal_(self.inner.in_proj_bias)

    def forward(self, x, **more):
        padding = {"key_padding_mask": (x[..., 0] > 0) & (torch.arange(T) > 0)}
        call = {k: padding.get(k, v) for k, v in self.call.items()} | more
        x = x if self.inner.batch_first else x.transpose(0, 1)
        return self.inner(x, x[..., : self.inner.kdim], x, **call)


@pytest.mark.parametrize(
    ("options", "call"),
    [
        ({"batch_first": True}, {"need_weights": False}),
        ({}, {"attn_mask": ~CAUSAL, "is_causal": True, "need_weights": False}),
        ({"kdim": 3}, {"attn_mask": ~CAUSAL, "key_padding_mask": ...}),
        ({"add_bias_kv": True, "add_zero_attn": True}, {"key_padding_mask": ...}),
        ({}, {"attn_mask": BIAS[0]}),
    ],
)
def test_multihead_attention_has_the_entropy_of_its_own_weights(options, call, tmp_path):
    model = loops.seeded(lambda: MultiHead(call, **options))
    table = measured(model, X, tmp_path)
    shares = model(X, need_weights=True, average_attn_weights=False)[1].detach()
    expected, _ = by_hand(shares.log(), shares > 0)
    assert table[0, "inner", "output", "attention_entropy"] == pytest.approx(expected, rel=1e-4)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(8, HEADS, 8, batch_first=True)
        self.stack, self.out = nn.TransformerEncoder(layer, 2), nn.Linear(8, 3)

    def forward(self, x):
        padding = torch.arange(T) > (x[..., 0] > 0).sum(1, keepdim=True)
        return self.out(self.stack(x, src_key_padding_mask=padding)[:, 0])


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_an_encoder_keeps_its_fast_path_and_its_weights(tmp_path):
    data, results = loops.batches((T, 8)), []

    def program(watch):
        model = Encoder()
        optimizer, truth = torch.optim.Adam(model.parameters()), loops.Truth(model)
        watch(model, loss=(loss := nn.CrossEntropyLoss()))
        for x, y in data:
            optimizer.zero_grad()
            loss(model.train()(x), y).backward()
            truth.note()
            optimizer.step()
        with torch.no_grad():
            results.append(model.eval()(X))
        return truth

    table, model = loops.compare(program, tmp_path)
    assert torch.equal(*results)
    assert table.layers("attention_entropy") == [f"stack/layers/{i}/self_attn" for i in (0, 1)]
    x, first = torch.cat([x for x, _ in data]), model.stack.layers[0].self_attn
    q, k, _ = map(
        split, F.linear(x, first.in_proj_weight, first.in_proj_bias).detach().chunk(3, -1)
    )
    visible = torch.arange(T) <= (x[..., 0] > 0).sum(1, keepdim=True)
    expected = by_hand(q @ k.mT / 2, visible[:, None, None])
    assert_attention(table, "stack/layers/0/self_attn", expected, loops.STEPS)


def test_each_call_counts_apart_and_exclude_leaves_one_out(tmp_path):
    first, second = (
        Attends(lambda q, k, _: SDPA(q, k, k).transpose(1, 2).flatten(2)) for _ in "ab"
    )
    table = measured(nn.Sequential(first, second, first), X, tmp_path, exclude=["1"])
    assert table.layers("attention_entropy") == ["0", "0#2"]


@pytest.mark.parametrize("name", ["GPT2", "Llama", "Bert"])
def test_transformers_gives_the_same_numbers_fused_and_eager(name, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"intermediate_size": 8, "num_key_value_heads": 2, "initializer_range": 0.5}
    ids = torch.arange(N * T).reshape(N, T) % 7
    data = {"input_ids": ids, "attention_mask": (torch.arange(T) <= ids[:, :1]).long()}
    tables = []
    for kind in ("sdpa", "eager"):
        config = getattr(transformers, f"{name}Config")(
            vocab_size=7, attn_implementation=kind, **sizes
        )
        model = loops.seeded(lambda: getattr(transformers, f"{name}Model")(config))  # noqa: B023
        tables.append(measured(model, data, tmp_path / kind))
    with torch.no_grad():
        attentions = model.eval()(**data, output_attentions=True).attentions
    for layer, shares in zip(tables[0].layers("attention_entropy"), attentions, strict=True):
        entropy, _ = by_hand(shares.log(), shares > 0)
        for table in tables:
            expected = entropy, tables[0][0, layer, "output", "attention_max_logit"]
            assert_attention(table, layer, expected)
