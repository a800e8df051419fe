"""The three promises, for each kind of model."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

import tb_layerstats as ls
from tests.backends.torch import loops
from tests.backends.torch.loops import BATCH, STEPS, Truth, batches, compare, mlp, seeded
from tests.support import Table, quiet


class Net(nn.Module):
    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.run(self, *args, **kwargs)


def two(run, **more):
    return lambda: Net(run, a=nn.Linear(6, 6), b=nn.Linear(6, 3), **more)


def tied():
    net = Net(
        lambda s, x: s.head(s.table(ids(x)).mean(1)),
        never_called=nn.Embedding(3, 4),
        table=nn.Embedding(3, 4),
    )
    net.head = nn.Linear(4, 3, bias=False)
    net.head.weight = net.table.weight = net.never_called.weight
    return net


def ids(x):
    return (x * 100).long() % 3


def packed(x):
    return pack_padded_sequence(x, torch.arange(len(x)) % 4 + 1, True, enforce_sorted=False)


def recurrent(run):
    return lambda: Net(run, lstm=nn.LSTM(6, 5), out=nn.Linear(5, 3))


def transformer():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return Net(
            lambda s, x: s.out(s.core(x, x).mean(0)),
            core=nn.Transformer(6, 2, 1, 1, 8),
            out=nn.Linear(6, 3),
        )


def parametrized(wrap):
    return lambda: nn.Sequential(wrap(nn.Linear(6, 8)), nn.Tanh(), nn.Linear(8, 3))


def frozen():
    model = mlp()
    model[0].requires_grad_(False)
    return model


def checkpointed(reentrant):
    def run(s, x):
        return s.b(checkpoint(s.block, s.a(x), use_reentrant=reentrant))

    return lambda: two(run, block=nn.Sequential(nn.Linear(6, 6), nn.Dropout()))()


def bert():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=3, intermediate_size=8, num_labels=3, **sizes)
    return transformers.BertForSequenceClassification(config)


def lora():
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(mlp(), peft.LoraConfig(r=2, target_modules=["0"], lora_dropout=0.1))


@dataclass
class Case:
    make: Callable
    layers: list[str]
    """Their outputs are checked."""
    call: Callable = lambda model, x: model(x)
    shape: tuple = (6,)
    optimizer: Callable = lambda parameters: torch.optim.Adam(parameters, 0.01)
    shapes: dict = field(default_factory=dict)
    """What the record must say of some outputs."""

    def __call__(self, watch, on=loops.Machine):
        model, loss = self.make().to(on.device), nn.CrossEntropyLoss()
        optimizer, truth = self.optimizer(model.parameters()), on.truth(model)
        watch(model, loss=loss)
        for x, y in on.batches(self.shape):
            optimizer.zero_grad()
            loss(self.call(model, x), y).backward()
            truth.note()
            optimizer.step()
        return truth


CASES = {
    "nested": Case(
        lambda: Net(
            lambda s, x: s.blocks[1](s.blocks[0](x)),
            blocks=nn.ModuleList([nn.Sequential(nn.Linear(6, 6), nn.GELU()), mlp()]),
        ),
        ["blocks/0/1", "blocks/1/2"],
    ),
    "tied": Case(tied, ["table", "head"]),
    "called twice": Case(
        two(lambda s, x: s.b(s.a(s.a(x)))), ["a"], shapes={("a#2", "output"): (6,)}
    ),
    "in place": Case(two(lambda s, x: s.b(s.a(x.mul_(2)).relu_().add(1))), ["a", "b"]),
    "tuple": Case(
        two(lambda s, x: (s.b(h := s.a(x)), 2 * h)),
        ["b"],
        lambda model, x: model(x)[0],
        shapes={("Net", "output_1"): (6,)},
    ),
    "dict": Case(
        two(lambda s, x: {"n": 1, "logits": s.b(s.a(x))}), ["b"], lambda m, x: m(x)["logits"]
    ),
    "keywords": Case(
        two(lambda s, x, mask, gain: s.b(s.a(x) * mask * gain)),
        ["b"],
        lambda model, x: model(x=x, mask=x > 0, gain=3),
    ),
    "packed inside": Case(
        recurrent(lambda s, x: s.out(s.lstm(packed(x))[1][0][-1])),
        ["lstm", "out"],
        shape=(4, 6),
        shapes={("lstm", "output_1"): (1, 5)},
    ),
    "packed input": Case(
        recurrent(lambda s, x: s.out(s.lstm(x)[1][0][-1])),
        ["lstm", "out"],
        lambda model, x: model(packed(x)),
        shape=(4, 6),
    ),
    "time first, as long as the batch": Case(
        recurrent(lambda s, x: s.out(s.lstm(x)[0][-1])),
        ["lstm", "out"],
        lambda model, x: model(x.transpose(0, 1)),
        shape=(BATCH, 6),
    ),
    "transformer": Case(
        transformer,
        ["core/encoder/layers/0/self_attn", "core/decoder/layers/0/linear1", "out"],
        lambda model, x: model(x.transpose(0, 1)),
        shape=(5, 6),
        shapes={("core/encoder", "output"): (5, 6)},
    ),
    "fixed batch size": Case(two(lambda s, x: s.b(s.a(x.view(BATCH, 6)))), ["a", "b"]),
    "sparse": Case(
        lambda: Net(lambda s, x: s.table(ids(x)).sum(1), table=nn.Embedding(9, 3, sparse=True)),
        ["table"],
        optimizer=lambda parameters: torch.optim.SparseAdam(list(parameters)),
    ),
    "lazy": Case(
        lambda: nn.Sequential(nn.LazyLinear(8, False), nn.LazyBatchNorm1d(), nn.LazyLinear(3)),
        ["0", "1", "2"],
    ),
    "weight norm": Case(parametrized(nn.utils.parametrizations.weight_norm), ["0"]),
    "spectral norm": Case(parametrized(nn.utils.parametrizations.spectral_norm), ["0"]),
    "frozen": Case(frozen, ["0", "2"]),
    "checkpointing": Case(checkpointed(False), ["block/0", "b"]),
    "reentrant checkpointing": Case(checkpointed(True), ["block/0", "b"]),
    "ModelOutput": Case(
        bert,
        ["bert/encoder/layer/0/attention/self/query", "bert/embeddings", "classifier"],
        lambda model, x: model(input_ids=ids(x), attention_mask=torch.ones_like(x)).logits,
    ),
    "LoRA": Case(lora, ["base_model/model/0", "base_model/model/0/lora_B/default"]),
}


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_the_promises_hold(case, tmp_path):
    table, model = compare(case, tmp_path)
    for layer in case.layers:
        calls = [lambda m, x=x: case.call(m, x) for x, _ in batches(case.shape)]
        loops.assert_moments(table, STEPS, layer, loops.outputs_by_hand(model, calls, layer))
    assert table[STEPS, "", "", "probe_size"] == STEPS * BATCH
    assert len(table.tensors("average_precision")) == 1
    assert set(table.tensors("average_precision")) <= set(table.tensors("info_ty"))
    assert table.tensors("weight_norm", 0)
    shapes = {(t.layer, t.name): t.shape for t in loops.records(tmp_path)[-1].layout.tensors}
    assert shapes.items() >= case.shapes.items()


def test_examples_are_found_on_any_axis(tmp_path):
    """The same layer has the same information, whichever axis holds time."""
    x = torch.randn(40, 40, 6, generator=torch.Generator().manual_seed(0))
    found = []
    for first in (True, False):
        model = seeded(lambda first=first: nn.GRU(6, 4, batch_first=first))
        data = x if first else x.transpose(0, 1)
        rows = {"one": lambda o: o.value[1].sum() if o.kind == "activation" else None}
        ls.watch(model, tmp_path / str(first), data=data, statistics=rows).close()
        found.append(Table(tmp_path / str(first)).cells)
    assert found[0] == pytest.approx(found[1], rel=1e-4, abs=1e-6)
    assert (0, "GRU", "output_1", "info_xt") in found[0]


def test_an_activation_that_is_a_function_is_a_layer(tmp_path):
    def run(s, x):
        hidden = F.relu(s.a(x), inplace=True)
        return s.b(torch.relu(hidden + x) * torch.tanh(2 * x)).sigmoid()

    model, x = seeded(two(run)), torch.randn(30, 6)
    with torch.no_grad():
        model.a.bias[:] = -100
    result = ls.inspect(model, x)
    outputs = [name.split("/output/")[0] for name in result.metrics if "dead_fraction" in name]
    assert outputs == ["a", "a/relu", "relu", "b", "b/sigmoid"]
    assert result.metrics["a/output/activation_mean"] == pytest.approx(model.a(x).mean().item())
    assert [(found.rule, found.layer) for found in result.findings] == [("dead_units", "a/relu")]


def test_a_module_that_only_some_batches_reach_has_their_values(tmp_path):
    model = seeded(two(lambda s, x: s.b(s.a(x) if x[0, 0] > 0 else x)))
    data = [torch.full((4, 6), value) for value in (1.0, -1.0, 2.0)]
    metrics = ls.inspect(model, data).metrics
    expected = loops.flat(model.a(torch.cat(data[::2]))).std()
    assert metrics["a/output/activation_std"] == pytest.approx(expected, rel=1e-5)
    assert "a/output/info_xt" not in metrics


class Coder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = mlp(), nn.Linear(3, 3)

    def forward(self, x):
        return self.scores(x).argmax(1)

    def scores(self, x):
        return self.head(self.encoder(x))


def test_a_part_that_is_entered_by_another_method_has_activations(tmp_path):
    def program(watch):
        model = Net(None, coder=Coder())
        optimizer, truth = torch.optim.SGD(model.parameters(), 0.1), Truth(model)
        watch(model)
        for x, y in batches():
            optimizer.zero_grad()
            F.cross_entropy(model.coder.scores(x), y).backward()
            truth.note()
            optimizer.step()
        return truth

    table, model = compare(program, tmp_path)
    x = torch.cat([x for x, _ in batches()])
    loops.assert_moments(table, STEPS, "coder/encoder/2", loops.flat(model.coder.encoder(x)))
    assert "coder/head" in table.layers("activation_std")


def test_children_of_a_root_that_is_never_called_get_a_probe_each(tmp_path):
    def program(watch):
        model = Net(None, encoder=mlp(), parts=nn.ModuleList([nn.Linear(3, 3)]))
        optimizer, truth = torch.optim.SGD(model.parameters(), 0.1), Truth(model)
        watch(model)
        for x, y in batches():
            optimizer.zero_grad()
            F.cross_entropy(model.parts[0](model.encoder(x)), y).backward()
            truth.note()
            optimizer.step()
        return truth

    table, model = compare(program, tmp_path)
    x = torch.cat([x for x, _ in batches()])
    loops.assert_moments(table, STEPS, "encoder/2", loops.flat(model.encoder(x)))
    assert "parts/0" in table.layers("activation_std")


@pytest.mark.parametrize(
    "view",
    [
        lambda scores, y: (scores.flatten(0, 1), y.flatten()),
        lambda scores, y: (scores.transpose(1, 2), y),
    ],
    ids=["flattened", "transposed"],
)
def test_targets_follow_a_view_of_the_scores(view, tmp_path, monkeypatch):
    from sklearn.metrics import average_precision_score

    monkeypatch.setattr("tb_layerstats.backends.torch.probe.forward._MOST_SCORES", 1)
    model, loss = seeded(mlp), nn.CrossEntropyLoss(ignore_index=-100)
    x = torch.randn(20, 3, 6)
    y = ids(x[..., 0]).masked_fill(x[..., 1] > 1, -100)
    with ls.watch(model, tmp_path, loss=loss):
        loss(*view(model(x), y)).backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    scores = model(x)[y >= 0].double().softmax(1).detach().numpy()
    expected = average_precision_score(np.eye(3)[y[y >= 0]], scores)
    assert Table(tmp_path)[1, "2", "output", "average_precision"] == pytest.approx(expected)


def test_channels_stay_the_units_after_a_concatenation():
    def run(s, x):
        return F.relu(torch.cat([s.conv(x).abs(), -x.abs()], 1))

    metrics = ls.inspect(Net(run, conv=nn.Conv2d(1, 3, 1)), torch.randn(8, 1, 5, 5)).metrics
    assert metrics["relu/output/dead_fraction"] == 0.25


def test_complex_values_count_as_two_real_ones(tmp_path):
    model = Net(lambda s, x: (x * s.gain).abs(), gain=nn.Parameter(torch.randn(6) * (1 + 2j)))
    with quiet(), ls.watch(model, tmp_path):
        model(batches()[0][0]).sum().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    found = [Table(tmp_path)[1, "Net", "gain", name] for name in ("weight_norm", "grad_norm")]
    assert found == pytest.approx([model.gain.norm().item(), model.gain.grad.norm().item()])
    assert Table(tmp_path).layers("activation_std", 0) == ["Net"]


def test_an_encoder_keeps_its_fast_path_for_inference(tmp_path):
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    model, x = nn.Sequential(layer).eval(), torch.randn(4, 5, 8)
    with torch.no_grad():
        expected = model(x)
        with ls.watch(model, tmp_path, check_numerics=True):
            assert torch.equal(model(x), expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_model_has_weights_and_gradients(tmp_path):
    model = torch.jit.script(mlp())
    with quiet(), ls.watch(model, tmp_path):
        loops.train(model, torch.optim.SGD(model.parameters(), 0.1), F.cross_entropy, batches())
    assert "TorchScript" in loops.records(tmp_path)[-1].moment.notes[0]
    assert Table(tmp_path).layers("grad_norm") == ["0", "2"]
