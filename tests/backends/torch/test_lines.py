"""Findings give the line that a program marks, in PyTorch. The programs are real files."""

import inspect
import pickle
import runpy
import textwrap
from pathlib import Path

import pytest
import torch
from torch import nn

import tb_layerstats as ls
from tb_layerstats.backends.torch import making
from tb_layerstats.storage.logdir import load_runs
from tb_layerstats.task.sources import Site, decoded
from tb_layerstats.words import labelled

pytestmark = pytest.mark.filterwarnings("ignore:tb_layerstats", "ignore:Using a target size")

START = """\
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import tb_layerstats as ls

torch.manual_seed(0)
x = torch.randn(384, 8)
y = x[:, :3].argmax(1)
loader = optimizer = None
criterion = nn.CrossEntropyLoss()
model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.out = nn.Linear(8, 16), nn.Linear(16, 3)


def step(inputs, targets):
    optimizer.zero_grad()
    outputs = model(inputs)  # inputs
    loss = criterion(outputs, targets)  # loss
    loss.backward()
    optimizer.step()  # update

"""
END = """
optimizer = optimizer or torch.optim.Adam(model.parameters(), 0.01)
with ls.watch(model, "runs", probe_size=64):
    for batch in loader or zip(x.split(32), y.split(32)):  # batches
        step(*batch)
"""
SEQUENTIAL = """
    model = nn.Sequential(
        nn.Linear(8, 3),
        nn.Softmax(1),  # here
    )"""
SORTED = """
    order = y.argsort()
    loader = DataLoader(TensorDataset(x[order].repeat_interleave(4, 0),  # here
                                      y[order].repeat_interleave(4)), 32)"""
LARGE_RATE = "optimizer = torch.optim.SGD(model.parameters(), 1e6)  # here"
SPLIT, JOIN = "x.view(-1, 8, 2, 3).transpose(1, 2)", "x.transpose(1, 2).reshape(-1, 8, 6)"
NO_GRAD = "with torch.no_grad():  # here\n    "


def between(*statements):
    """A model that runs these between its two layers."""
    body = "\n        ".join(["x = self.hidden(x)", *statements, "return self.out(x)"])
    return f"class Net(Base):\n    def forward(self, x):\n        {body}\nmodel = Net()"


def residual(outer="x = self.block(x)", inner="x = x + self.branch(x)"):
    """A model whose block has two residual branches. These statements call it, and the second."""
    outer, inner = (textwrap.indent(each, 16 * " ").lstrip() for each in (outer, inner))
    return f"""
        class Block(nn.Module):
            def __init__(self):
                super().__init__()
                self.first, self.branch = nn.Linear(16, 16), nn.Linear(16, 16)
            def forward(self, x):
                x = x + self.first(x)
                {inner}
                return x
        class Net(Base):
            def __init__(self):
                super().__init__()
                self.block = Block()
            def forward(self, x):
                x = self.hidden(x)
                {outer}
                return self.out(x)
        model = Net()"""


def attention(split=SPLIT, join=JOIN, mask="triu(1)"):
    """Causal attention that is written by hand, with two heads over 8 positions."""
    return f"""
        tokens = (torch.randint(1, 3, (384, 9)).cumsum(1) + torch.randint(12, (384, 1))) % 12
        x, y = tokens[:, :-1], tokens[:, 1:]
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.table, self.head = nn.Embedding(12, 6), nn.Linear(6, 12)
                self.drop = nn.Dropout(0.1)
            def forward(self, ids):
                x = self.table(ids)
                x = {split}
                scores = (x @ x.mT).masked_fill(torch.ones(8, 8).{mask} > 0, -torch.inf)
                weights = scores.softmax(3)  # softmax
                x = self.drop(weights) @ x
                x = {join}
                return self.head(x).mT
        model = Net()"""


# Each case has a rule and a change to the program. It is watched with the makings in sight.
CASES = {
    "a function after the layer's call": (
        "output_mismatch",
        """
        class Net(Base):
            def forward(self, x):
                x = self.out(self.hidden(x).sigmoid()).view(-1, 1, 3)
                x = F.softmax(x, 2)  # here
                return x.squeeze(1)
        model = Net()""",
    ),
    "a layer in a long statement": ("output_mismatch", SEQUENTIAL),
    "a detach": (
        "no_gradient",
        """
        class Net(Base):
            def forward(self, x):
                x = self.hidden(x).relu()
                x = x.detach()  # here
                return self.out(x)
        model = Net()""",
    ),
    "the first NaN": (
        "nonfinite",
        """
        class Net(Base):
            def forward(self, x):
                x = self.hidden(x)
                x = x.log()  # here
                x = x + 1
                return self.out(x)
        model = Net()""",
    ),
    "a mean over the batch": (
        "examples_mix",
        """
        class Net(Base):
            def forward(self, x):
                x = self.hidden(x)
                mean = x.mean(0)  # here
                x = x - mean
                return self.out(x)
        model = Net()""",
    ),
    "attention without a mask": (
        "future_leak",
        """
        tokens = (torch.randint(1, 3, (384, 9)).cumsum(1) + torch.randint(12, (384, 1))) % 12
        x, y = tokens[:, :-1], tokens[:, 1:]
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.table, self.head = nn.Embedding(12, 4), nn.Linear(4, 12)
            def forward(self, ids):
                x = self.table(ids)
                x = F.scaled_dot_product_attention(x, x, x)  # here
                return self.head(x).mT
        model = Net()""",
    ),
    "an initializer": (
        "symmetric_init",
        """
        x, y = x.repeat(6, 1), y.repeat(6)
        for weight in model.parameters():
            nn.init.constant_(weight.data, 0.05)  # here""",
    ),
    "a logarithm of zero": (
        "nonfinite",
        between("x = x.relu()", "x = x.log()  # here", "x = 2 * x"),
    ),
    "a root of zero": ("nonfinite", between("x = x * (x > 0)", "x = x**0.5  # here")),
    "data": ("no_gradient", between("x = x.data  # here")),
    "a list": ("no_gradient", between("x = x.tolist()  # here", "x = torch.tensor(x)")),
    "a comparison": ("no_gradient", between("x = x > 0  # here", "x = x.float()")),
    "a detach between masks": (
        "no_gradient",
        between("x = (x > 0) * x", "x = x.detach()  # here", "x = (x > 0) * x"),
    ),
    "a detached block": (
        "no_gradient",
        residual("x = self.block(x)\nx = x.data  # here"),
    ),
    "an unused block": ("no_gradient", residual("self.block(x)  # here")),
    "an unused branch": ("no_gradient", residual(inner="self.branch(x)  # here")),
    "a block without gradients": ("no_gradient", residual(NO_GRAD + "x = self.block(x)")),
    "a branch without gradients": ("no_gradient", residual(inner=NO_GRAD + "x = self.branch(x)")),
    "a block after one without gradients": (
        "no_gradient",
        residual("with torch.no_grad(): x.sum()\nself.block(x)  # here"),
    ),
    "a root after a block": (
        "nonfinite",
        residual("x = self.block(x)\nx = torch.where(x > 0, x.sqrt(), x)  # here"),
    ),
    "a loss that is made anew": (
        "no_gradient",
        """
        def step(inputs, targets):
            loss = torch.tensor(criterion(model(inputs), targets).item(), requires_grad=True)
            loss.backward()  # here
            optimizer.step()""",
    ),
    "a reshape": ("examples_mix", between("x = x.reshape(16, -1)  # here", "x = x.T")),
    "a schedule's own rate": (
        "update_too_large",
        """
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e7, 100)  # here""",
    ),
    "a schedule that holds the rate down": (
        "update_too_small",
        """
        x, y = x.repeat(10, 1), y.repeat(10)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: 1e-6)  # here""",
    ),
    "a loader": ("data_order", SORTED),
    "a rate": ("update_too_large", LARGE_RATE),
    "eval": ("eval_mode", "model.insert(2, nn.Dropout(0.1))\nmodel.eval()  # here"),
    "an optimizer of other weights": (
        "not_optimized",
        "optimizer = torch.optim.SGD(Base().parameters())  # here",
    ),
    "a layer in a list": (
        "not_optimized",
        """
        class Block(nn.Linear):
            def __init__(self):
                super().__init__(8, 8)
        class Net(Base):
            def __init__(self):
                super().__init__()
                self.blocks = [Block()]  # here
            def forward(self, x):
                return self.out(self.hidden(self.blocks[0](x)))
        model = Net()""",
    ),
}


def run(change, rule):
    """Returns the finding's source, and a function that gives the source of a marked line."""
    text = START + textwrap.dedent(change) + END
    Path("train.py").write_text(text)
    runpy.run_path("train.py")
    [source] = [each.source for each in ls.diagnose("runs") if each.rule == rule]
    marks = {line.partition("  # ")[2]: n for n, line in enumerate(text.splitlines(), 1)}
    return source, lambda mark: f"train.py:{marks[mark]}"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("case", CASES)
def test_the_line_is_the_marked_one(case):
    rule, change = CASES[case]
    with making.noting_lines():
        source, marked = run(change, rule)
    assert source == marked("here")


@pytest.mark.parametrize(
    ("rule", "change", "mark"),
    [
        (*CASES["a function after the layer's call"], "here"),
        ("output_mismatch", SEQUENTIAL, "loss"),
        ("update_too_large", LARGE_RATE, "update"),
        ("data_order", SORTED, "batches"),
        ("input_scale", "x = 1000 * x", "inputs"),
    ],
    ids=lambda value: value if value.isidentifier() else "",
)
def test_under_the_one_line_it_is_where_the_fault_is_used(rule, change, mark):
    source, marked = run(change, rule)
    assert source == marked(mark)


@pytest.mark.parametrize(("batch", "source"), [("x", "train.py:4"), ("draw()", "None")])
def test_without_a_loader_the_data_comes_from_the_loop_that_the_call_reads(batch, source):
    Path("train.py").write_text(
        "import torch, tb_layerstats as ls\n"
        "model, draw = torch.nn.Linear(2, 2), lambda: torch.ones(4, 2)\n"
        "with ls.watch(model, 'runs'):\n"
        "    for x in torch.ones(2, 4, 2):\n"
        f"        model({batch}).sum().backward()\n"
        "        torch.optim.SGD(model.parameters()).step()\n"
    )
    runpy.run_path("train.py")
    [history] = load_runs("runs")
    assert str(decoded(history.records[-1].layout.sources).get(Site.DATA)) == source


@pytest.mark.parametrize(
    ("rule", "change", "mark", "advice"),
    [
        ("future_leak", attention(split="x.view(-1, 2, 8, 3)  # here"), "here", "transpose"),
        ("future_leak", attention(join="x.reshape(-1, 8, 6)  # here"), "here", "transpose"),
        ("future_leak", attention(mask="tril(-1)"), "softmax", "is_causal"),
        ("nonfinite", attention(mask="triu(0)"), "softmax", "hides every key"),
    ],
    ids=["split", "join", "mask", "empty row"],
)
def test_the_line_and_the_advice_tell_faults_of_attention_apart(rule, change, mark, advice):
    source, marked = run(change, rule)
    assert source == marked(mark)
    assert [advice in each.advice for each in ls.diagnose("runs") if each.rule == rule] == [True]


def test_the_line_that_sets_off_a_measurement_is_not_blamed():
    change = "model.insert(1, nn.BatchNorm1d(16, track_running_stats=False))"
    assert run(change, "examples_mix")[0] == ""


def test_a_wrapper_that_outlives_the_run_notes_nothing():
    Path("make.py").write_text("from torch import nn\nlayer = nn.ReLU()\n")

    def line():
        return making.line_at(Site.MADE, runpy.run_path("make.py")["layer"])

    with making.noting_lines():
        ours = nn.Module.__init__
        assert line() is not None
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nn.Module, "__init__", ours)
        assert line() is None


def test_a_sound_call_is_not_blamed_for_a_term_beside_it():
    change = """
        def criterion(outputs, targets):
            loss = F.cross_entropy(outputs, targets)
            return loss + (outputs - outputs.detach()).square().sum().sqrt()"""
    assert run(change, "nonfinite")[0] == ""


def test_a_function_at_the_end_is_named_by_its_layer():
    run(between().replace("self.out(x)", "F.softmax(self.out(x), 1)"), "output_mismatch")
    assert [each.label for each in ls.diagnose("runs")] == ["out (Linear)"]
    assert labelled("hidden/relu", "relu") == "hidden/relu"


def test_an_initializer_that_was_overwritten_is_not_blamed():
    with making.noting_lines():
        weight = nn.init.xavier_uniform_(nn.Linear(2, 2).weight)
        assert making.initializer_of(weight)
        weight.data.fill_(0.1)
        assert making.initializer_of(weight) is None


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_what_is_wrapped_can_be_scripted_pickled_and_inspected():
    def filled(x):
        return nn.init.constant_(x, 2.0)

    held, loader = nn.init.normal_, torch.utils.data.DataLoader
    arguments = inspect.getfullargspec(loader.__init__).args
    with ls.watch(model := nn.Linear(2, 2), "runs"):
        assert torch.jit.script(filled)(torch.ones(1)) == 2
        assert pickle.loads(pickle.dumps(held)) is held
        assert inspect.getfullargspec(loader.__init__).args == arguments
        with pytest.warns(UserWarning, match="before `optimizer.step") as caught:
            torch.optim.lr_scheduler.StepLR(torch.optim.SGD(model.parameters()), 1).step()
        assert caught[0].filename == __file__


def test_noting_leaves_no_trace_on_models_or_on_pytorch():
    before = [dict(vars(owner)) for owner in (nn.Module, nn.init, torch.optim.Optimizer)]
    with making.noting_lines():
        layer = nn.Linear(2, 2)
        nn.init.zeros_(layer.weight)
        assert making.line_at(Site.MADE, layer) and making.initializer_of(layer.weight)
        assert vars(layer).keys() == vars(nn.Linear(2, 2)).keys()
        layer.load_state_dict(nn.Linear(2, 2).state_dict())
        assert making.initializer_of(layer.weight) is None
        torch.utils.swap_tensors(layer.weight, nn.Parameter(torch.ones(2, 2)))
    assert before == [vars(owner) for owner in (nn.Module, nn.init, torch.optim.Optimizer)]


@pytest.mark.long
def test_a_graph_that_makes_a_module_stays_whole():
    def loss(outputs, targets):
        return nn.MSELoss().to(outputs.device)(nn.ReLU()(outputs), targets)

    def count():
        torch.compiler.reset()
        return torch._dynamo.explain(loss)(torch.ones(2), torch.zeros(2)).graph_count

    plain = count()
    with making.noting_lines():
        assert count() == plain


@pytest.mark.long
def test_a_trainer_is_blamed_where_it_was_given_the_rate():
    pytest.importorskip("transformers")
    program = """\
        import torch, transformers

        class Net(torch.nn.Linear):
            def forward(self, x, labels):
                return {"loss": torch.nn.functional.mse_loss(super().forward(x), labels)}

        rows = [{"x": x, "labels": x.sum(0, keepdim=True)} for x in torch.randn(256, 8)]
        arguments = transformers.TrainingArguments(
            "out", learning_rate=1e6, optim="sgd", max_grad_norm=0, max_steps=12, use_cpu=True,
            report_to="none", save_strategy="no",
        )
        trainer = transformers.Trainer(Net(8, 1), arguments, train_dataset=rows)
        trainer.train()
    """
    Path("train.py").write_text(textwrap.dedent(program))
    session = ls.auto("runs")
    try:
        runpy.run_path("train.py")
    finally:
        session.close()
    assert [finding.source for finding in ls.diagnose("runs")] == ["train.py:8"]
