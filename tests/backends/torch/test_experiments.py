"""The experiments on PyTorch's shadow. The programs are in sequences.py."""

import contextlib
import re
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import tb_layerstats as ls
from tb_layerstats.backends.torch.probe.forward import ShadowProbe
from tb_layerstats.backends.torch.probe.subject import ShadowSubject
from tb_layerstats.backends.torch.tensors.ops import TorchOps
from tb_layerstats.stats.reducer import Reducer
from tb_layerstats.storage.logdir import load_folder
from tb_layerstats.task.experiments import movement
from tb_layerstats.task.outcomes import STILL
from tests.backends.torch import loops, sequences
from tests.backends.torch.allocations import Allocations
from tests.backends.torch.sequences import PROGRAMS
from tests.outcomes import assert_outcomes
from tests.support import Table, our_warnings

RULES = {"future_leak", "examples_mix", "padding_leak"}


def watched(name, log_dir, steps=3, prepare=lambda model: None, **options):
    """Returns the model, and the outcomes in the last record."""
    with contextlib.ExitStack() as stack:

        def watch(model):
            prepare(model)
            stack.enter_context(ls.watch(model, log_dir, **options))

        model = loops.seeded(lambda: sequences.train(name, watch, steps=range(steps)))
    return model, load_folder(str(log_dir)).tasks()[-1][1].experiments


def not_checked(log_dir):
    entries = (each for each in ls.diagnose(log_dir, hints=True) if each.rule in RULES)
    return {each.rule: each.evidence for each in entries if each.severity == "not checked"}


@pytest.fixture
def passes(monkeypatch):
    """Each pass of an experiment: the batch, the edits, and a copy of the output."""
    seen, run = [], ShadowSubject.run

    def noted(self, edits=(), *more):
        result = run(self, edits, *more)
        seen.append((self.inputs, edits, result.output.numpy().copy()))
        return result

    monkeypatch.setattr(ShadowSubject, "run", noted)
    return seen


@pytest.mark.filterwarnings("ignore:enable_nested_tensor", "ignore:tb_layerstats.*scale")
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if p[2] else pytest.mark.long) for n, p in PROGRAMS.items()]
)
def test_each_program_is_found_to_do_what_it_is_built_to(name, tmp_path):
    assert_outcomes(watched(name, tmp_path)[1], PROGRAMS[name][1])


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:enable_nested_tensor", "ignore:tb_layerstats.*scale")
def test_a_layer_that_drops_tokens_is_named_with_its_class(tmp_path):
    watched("mixture that drops", tmp_path)
    entries = {each.rule: each.evidence for each in ls.diagnose(tmp_path, hints=True)}
    assert re.search(r"drops or reroutes .* shows in \S+ \(\w+\)\.$", entries["examples_mix"])


@pytest.mark.parametrize("name", ["no causal mask", "dropout function"])
def test_they_change_nothing(name, tmp_path):
    alone = loops.seeded(lambda: sequences.train(name, lambda model: None))
    states = loops.random_states()
    loops.assert_identical(watched(name, tmp_path)[0], alone)
    assert loops.random_states() == states


def test_the_movement_is_that_of_the_earlier_outputs(passes, tmp_path):
    outcome = watched("no causal mask, one row", tmp_path)[1].future
    ([ids], _, before), (_, [edit], after) = passes[:2]
    cut = np.flatnonzero(edit.values != ids[0])[0]
    sizes = np.linalg.norm(before[0], axis=1)
    moved = np.linalg.norm(after[0] - before[0], axis=1) / np.maximum(
        sizes, np.sqrt(np.mean(sizes**2))
    )
    assert outcome.movement == pytest.approx(moved[:cut].max(), rel=1e-4)
    [finding] = ls.diagnose(tmp_path)
    assert (finding.rule, finding.layer, finding.step) == ("future_leak", "block/self_attn", 0)


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("name", ["translator, no mask", "lengths that are not used"])
def test_an_input_gets_only_its_own_values_and_a_mask_none(name, passes, tmp_path):
    watched(name, tmp_path)
    edited = [(inputs[edit.input], edit) for inputs, edits, _ in passes for edit in edits]
    assert len(edited) > 8
    for array, edit in edited:
        assert edit.values.shape == array.take(0, edit.axis).shape
        assert np.isin(edit.values, array).all() and edit.input < (2 if "mask" in name else 1)


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
def test_a_sound_model_costs_six_passes_however_often_it_is_measured(passes, tmp_path, monkeypatch):
    monkeypatch.setattr("tb_layerstats.task.experiments.experimenter._STEPS_TO_ROUND", (0, 1, 5))
    found = watched("translator", tmp_path, 8, schedule=ls.schedule.steps(2))[1]
    assert len(passes) == 6
    asked = found.future, found.examples, found.padding, found.dropout
    assert {(o.result, o.step) for o in asked} == {(STILL, 6)}


@pytest.mark.parametrize("name", ["no causal mask", "sampling", "dropout function"])
def test_a_probe_of_one_batch_shares_its_pass_and_keeps_its_numbers(name, tmp_path, monkeypatch):
    def counted(folder):
        with mock.patch.object(*called, autospec=True, side_effect=ShadowProbe.call) as calls:
            found = watched(name, tmp_path / folder, 2, probe_size=sequences.B)[1]
        return calls.call_count, repr(found), Table(tmp_path / folder).cells

    called = ShadowProbe, "call"
    shared = counted("shared")
    monkeypatch.setattr(ShadowProbe, "expect_round", lambda *_: None)
    calls, *rest = counted("apart")
    assert shared == (calls - 2, *rest)


def test_no_output_outlives_its_pass(tmp_path, monkeypatch):
    outputs, run = [], ShadowSubject.run

    def noted(*arguments):
        assert not any(each() is not None for each in outputs)
        result = run(*arguments)
        outputs.append(weakref.ref(result.output))
        return result

    monkeypatch.setattr(ShadowSubject, "run", noted)
    assert watched("no causal mask", tmp_path)[1].future.layer == "block/self_attn"


@pytest.mark.parametrize("shape", [(1, 8192, 128_000), (8192, 128_000)])
def test_huge_logits_are_sampled_in_place(shape):
    logits = torch.arange(8192).bfloat16()[:, None].expand(shape)
    grid = next(movement.sequence_grids(shape, 1, 8192))
    with Allocations() as allocations:
        values = movement.sample(Reducer(TorchOps()), logits, grid, movement.WHOLE, 32)()
    assert values.shape == (1, 8192, 32) and values[0, 200, 31] == 200
    assert allocations.peak < 2e6


@pytest.mark.parametrize(
    ("name", "expected"), [("causal", RULES), ("batch normalization", {"examples_mix"})]
)
def test_a_run_that_listens_says_why_they_were_not_made(name, expected, tmp_path):
    def hook(model):
        model.head.register_forward_hook(lambda module, args, result: 2 * result)

    watched(name, tmp_path, prepare=hook)
    reason = "The model cannot be probed: its result may depend on a forward hook of yours."
    assert not_checked(tmp_path) == dict.fromkeys(expected, reason)


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (ValueError("token 17"), "raised ValueError on a changed batch."),
        (torch.OutOfMemoryError("out of memory"), "no room in memory for the experiment."),
    ],
)
def test_a_pass_that_fails_costs_only_the_experiments(error, words, tmp_path, monkeypatch):
    run = ShadowSubject.run

    def failing(self, edits=(), *more):
        if edits:
            raise error
        return run(self, edits, *more)

    monkeypatch.setattr(ShadowSubject, "run", failing)
    with our_warnings() as said:
        watched("causal", tmp_path)
    assert not said and load_folder(str(tmp_path)).tasks()[-1][1].fits
    assert [words in each for each in not_checked(tmp_path).values()] == [True, True]


def test_a_fault_of_ours_warns_once(tmp_path, monkeypatch):
    monkeypatch.setattr(movement, "sample", None)
    with our_warnings() as said:
        watched("causal", tmp_path)
    assert len(said) == 1 and "experimenting on the model failed" in said[0]
    assert set(not_checked(tmp_path).values()) == {"The experiment failed, as a warning has said."}


def test_inspect_experiments_before_training():
    ids = loops.seeded(sequences.tokens)
    data = ids[:, :-1], ids[:, 1:]
    leaky, gated = (PROGRAMS[name][0]()[0] for name in ("no causal mask", "gate of zero"))
    assert [finding.rule for finding in ls.inspect(leaky, data).findings] == ["future_leak"]
    assert "weights of zero could hide it" in " ".join(repr(ls.inspect(gated, data)).split())


def test_labels_that_the_model_may_shift_leave_its_future_unchecked():
    model = sequences.Model(lambda m, ids, labels: m.head(m.table(ids)))
    ids = loops.seeded(sequences.tokens)
    said = repr(ls.inspect(model, {"ids": ids, "labels": ids.clone()}))
    assert "not seen whether the model shifts them" in " ".join(said.split())


def test_a_discriminator_may_compare_its_examples(tmp_path):
    model = sequences.Model(lambda m, x: m.head(x + x.std(0)), table=None, head=nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters())
    with ls.watch(model, tmp_path):
        loops.train(
            model, optimizer, nn.BCEWithLogitsLoss(), [(torch.randn(8, 4), torch.ones(8, 1))]
        )
    assert "no targets of their own" in not_checked(tmp_path)["examples_mix"]
