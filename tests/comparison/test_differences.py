"""Runs of plain numbers, in which the cause is known because the test has put it there."""

import json
from dataclasses import replace

import numpy as np
import pytest

from tb_layerstats.cli import main
from tb_layerstats.comparison.differences import differences
from tb_layerstats.comparison.pair import Pair
from tb_layerstats.storage.history import History
from tb_layerstats.storage.record import Layer
from tb_layerstats.storage.trace import Block, Trace
from tests.diagnosis.synthetic import Run
from tests.plugin.logs import make_rows

LATER = slice(5, None)


def found(base, other):
    base, other = (run if isinstance(run, History) else run.history() for run in (base, other))
    return [(d.layer, d.statistic, d.step) for d in differences(Pair(base, other))]


def traced(rows, run=None):
    return History("a", (run or Run()).records(), trace=Trace([Block(1, rows)]))


def test_keras_numbers_do_not_matter_but_classes_and_missing_layers_do():
    other = Run(["dense_7", "dense_8"])
    assert found(Run(["dense", "dense_1"]), other) == []
    assert found(Run(["dense", "dense_1", "extra"]), other)[0] == ("extra", "class", 0)
    other.layers[1] = Layer("dense_8", "Dense", "tanh")
    assert found(Run(["dense", "dense_1"]), other) == [("dense_8", "activation", 0)]


def test_a_change_is_blamed_on_its_weights_and_not_on_the_outputs_after_it():
    other = Run().set("b", "kernel", LATER, weight_norm=90)
    for layer in ("b", "c"):
        other.set(layer, "output", LATER, activation_std=1e4)
    other.set("a", "kernel", LATER, grad_norm=1e4)
    assert found(Run(), other) == [
        ("b", "weight_norm", 500),
        ("b", "activation_std", 500),
        ("c", "activation_std", 500),
        ("a", "grad_norm", 500),
    ]


def test_a_lost_gradient_is_blamed_on_the_deepest_layer_that_lacks_it():
    other = Run()
    for layer in "ab":
        other.set(layer, "kernel", LATER, grad_norm=np.nan, grad_mean_norm=np.nan)
    assert found(Run(), other) == [("b", "grad_norm", 500), ("a", "grad_norm", 500)]


def test_one_odd_measurement_or_the_same_course_a_little_later_is_no_difference():
    assert found(Run(), Run().set("a", "kernel", 4, grad_norm=1e4)) == []
    early, late = (Run().set("a", "kernel", slice(i, None), weight_norm=90) for i in (4, 6))
    assert found(early, late) == []


def test_another_schedule_of_measurements_is_no_difference():
    records = list(Run().set("a", "kernel", weight_norm=np.geomspace(1, 1e12, 10)).records())
    dense, sparse, young = (History("a", own) for own in (records, records[::9], records[:1]))
    assert found(dense, sparse) == found(sparse, dense) == found(dense, young) == []
    assert found(Run(["x"]), dense)[0] == ("a", "class", 0)


def test_a_fresh_head_on_a_shared_backbone_is_no_difference_but_a_rescaled_kernel_is():
    def run(head_mean, head_norm=4.0, scale=1.0):
        run = Run().set("out", "kernel", weight_mean=head_mean, weight_std=1, weight_norm=head_norm)
        for layer, size in (("a", 1), ("b", scale), ("c", 1)):
            run.set(layer, "kernel", weight_mean=0.1 * size, weight_std=size, weight_norm=8 * size)
        return run

    assert found(run(0.1), run(-0.2, head_norm=4.5)) == []
    assert found(run(0.1), run(0.1, scale=1.1)) == [("b", "weight_norm", 0)]


def test_the_trace_gives_the_exact_step_of_a_rate_or_a_batch():
    calm, other = make_rows(900), make_rows(900, spike=452)
    assert found(traced(calm), traced(other)) == [("", "loss", 452)]
    other["learning_rate"][450:] *= 10
    assert found(traced(calm), traced(other))[0] == ("", "learning_rate", 451)
    assert found(traced(calm), traced(make_rows(900, nan=777))) == [("", "loss", 777)]


def test_a_rate_that_drops_on_a_plateau_may_do_so_at_another_step():
    base, other = make_rows(900), make_rows(900)
    base["learning_rate"][300:] /= 2
    other["learning_rate"][450:] /= 2
    assert found(traced(base), traced(other)) == []
    other["learning_rate"][450:] /= 5
    assert found(traced(base), traced(other)) == [("", "learning_rate", 301)]


def test_the_command_says_it_in_words_or_json_with_the_status_of_check(tmp_path, capsys):
    def call(*arguments):
        return main(["compare", *map(str, arguments)]), *capsys.readouterr()

    names = ["a", "\x1b[31m"]
    base = Run(names).write(tmp_path / "base/train").parent
    other = Run(names).set(names[1], "kernel", LATER, weight_norm=90).write(tmp_path / "other")
    assert call(base, base, "--json") == (0, "[]\n", "")
    assert "no more than two seeds do. Compared steps 0 to 900." in call(base, base)[1]
    status, out, _ = call(base, other, "--json")
    place = {"layer": names[1], "tensor": "kernel", "statistic": "weight_norm", "step": 500}
    expected = place | {"base": pytest.approx(2 * (1.5 + 5 / 36)), "other": 90}
    assert (status, json.loads(out)) == (1, [expected])
    lead = "at step 500, in \\x1b[31m/kernel (Dense): weight_norm is 90, not 3.28."
    assert lead in call(base, other)[1]

    late = Run(names)
    late.moments = [replace(moment, step=moment.step + 5000) for moment in late.moments]
    for wrong, reason in [
        (tmp_path, "several runs"),
        (late.write(tmp_path / "late"), "no steps in common"),
        (tmp_path / "absent", "absent"),
    ]:
        status, out, error = call(base, wrong)
        assert (status, out) == (2, "") and reason in error
