"""Each rule at its edges, on runs made of plain numbers."""

import numpy as np
import pytest

from tb_layerstats.diagnosis import Finding, diagnose_history, format_findings
from tb_layerstats.storage.history import History
from tb_layerstats.storage.record import Layer, Record, Tensor
from tests.diagnosis.synthetic import Run, in_torch

pytestmark = pytest.mark.filterwarnings("error")
NAMES = ("a", "b", "c", "out")
LATE = slice(4, None)
TRAINED = slice(1, None)


def found(run):
    """Also checks that each cited curve has values, and that the framework makes no difference."""
    places = []
    for history in (run.history(), in_torch(run.history())):
        findings = diagnose_history(history)
        for finding in findings:
            assert "nan" not in finding.evidence + finding.advice
            assert np.isfinite(history.get(finding.statistic, finding.layer, finding.tensor)).any()
        places.append([(finding.rule, finding.layer, finding.step) for finding in findings])
    assert places[0] == places[1]
    return places[0]


def kernels(run, during=slice(None), names=NAMES, **statistics):
    for name in names:
        run.set(name, "kernel", during, **statistics)
    return run


def stuck(run):
    return run.set("", "", TRAINED, **{"logs/loss": 2.0})


def with_activation(run, activation):
    run.layers = [Layer(layer.name, layer.kind, activation) for layer in run.layers]
    return run


def changed(run, layer, tensor, **fields):
    run.add(run.tensors[layer, tensor]._replace(**fields))
    return run


def untrained():
    return kernels(Run(records=1), grad_norm=0.5)


@pytest.mark.parametrize("records", [1, 2, 3, 40])
def test_a_healthy_run_has_no_finding(records):
    assert found(Run(records=records)) == []
    assert diagnose_history(History("empty", [])) == []


def test_trouble_counts_only_if_it_lasts_to_the_end():
    def dead(during):
        return found(Run().set("b", "output", during, dead_fraction=0.95))

    assert dead(slice(7, None)) == [("dead_units", "b", 700)]
    assert dead(slice(8, None)) == dead(slice(2, 8)) == []


def test_absent_values_do_not_interrupt_trouble():
    run = Run().set("b", "output", LATE, dead_fraction=[1, np.nan, 1, np.nan, 1, np.nan])
    assert found(run) == [("dead_units", "b", 400)]


def test_one_dead_layer_is_one_finding_with_all_its_effects():
    run = stuck(kernels(Run(), TRAINED, update_ratio=0))
    kernels(run, TRAINED, "ab", grad_norm=0, grad_mean_norm=0)
    run.set("b", "output", dead_fraction=1).set("c", "output", dead_fraction=1)
    assert found(run) == [("dead_units", "b", 0)]
    assert "The same holds for c (Dense)." in diagnose_history(run.history())[0].evidence


def test_two_causes_are_two_findings():
    run = changed(Run(), "a", "kernel", disconnected=True).set("c", "output", LATE, dead_fraction=1)
    assert found(run) == [("no_gradient", "a", 0), ("dead_units", "c", 400)]


def test_models_in_one_run_are_judged_apart():
    run = Run(["g/a", "g/b", "g/out", "d/a", "d/b", "d/out"])
    kernels(run, TRAINED, ["g/a", "g/b", "g/out"], grad_norm=1e-7, update_ratio=1e-3)
    run.set("g/out", "bias", TRAINED, grad_norm=1e-7)
    assert found(stuck(run)) == []
    run.set("g/a", "output", dead_fraction=1).set("d/b", "output", dead_fraction=1)
    assert found(run) == [("dead_units", "g/a", 0), ("dead_units", "d/b", 0)]


def test_zeros_by_design_are_not_dead_units():
    assert found(with_activation(Run(), "").set("b", "output", dead_fraction=0.99)) == []
    assert found(with_activation(untrained(), "").set("b", "output", dead_fraction=1)) == []
    assert found(untrained().set("b", "output", dead_fraction=1)) == [("dead_units", "b", 0)]


def test_a_small_probe_does_not_make_a_sparse_layer_dead():
    def silent(share, examples, shape=(8,)):
        run = Run().set("", "", probe_size=examples).set("b", "output", dead_fraction=share)
        run.add(Tensor("b", "output", "activation", shape))
        return found(run)

    assert silent(0.95, 16) == silent(1, 2) == []
    assert silent(0.95, 1024) == silent(0.95, 2, (64, 8)) == silent(1, 16) != []


def test_saturation_is_a_fault_from_the_start_or_without_progress():
    def saturated(during, activation="tanh", layer="b"):
        run = with_activation(Run(), activation).set(layer, "output", saturated_fraction=0.1)
        return run.set(layer, "output", during, saturated_fraction=0.99)

    assert found(saturated(slice(None))) == [("saturated_units", "b", 0)]
    assert found(stuck(saturated(LATE))) == [("saturated_units", "b", 400)]
    assert found(saturated(LATE)) == []
    assert found(saturated(slice(None), "softmax")) == []
    assert found(saturated(slice(None), layer="out")) == []
    pretrained = saturated(slice(None))
    for name in NAMES:
        pretrained.set(name, "bias", weight_std=0.1)
    assert found(stuck(pretrained)) == []


def test_a_recurrent_cell_is_saturated_if_its_gradients_show_a_huge_input():
    def driven(kind, during=TRAINED, size=300):
        run = kernels(Run(), weight_std=0.2)
        run.layers[0] = Layer("a", kind, "tanh")
        return found(run.set("a", "bias", during, grad_norm=1 / size))

    assert driven("LSTMCell") == driven("GRUCell") == [("saturated_units", "a", 100)]
    assert driven("LSTMCell", size=10) == driven("LSTMCell", size=np.inf) == []
    assert driven("LSTMCell", LATE) == driven("Dense") == []


def test_a_dead_output_is_told_to_drop_its_relu():
    [finding] = diagnose_history(Run().set("out", "output", LATE, dead_fraction=1).history())
    assert finding.layer == "out" and "no activation" in finding.advice


def test_symmetry_is_a_fault_unless_training_parts_the_units():
    assert found(kernels(Run(), unit_spread=0)) == [("symmetric_init", "a", 0)]
    assert found(kernels(Run(), 0, unit_spread=0)) == []
    assert found(kernels(untrained(), unit_spread=0)) == [("symmetric_init", "a", 0)]


def test_a_head_of_zeros_is_no_fault_before_training():
    run = kernels(untrained(), names="abc", grad_norm=0)
    assert found(run) == [("no_gradient", "c", 0)]
    assert found(run.set("out", "kernel", weight_norm=0, unit_spread=0)) == []


def test_a_vanishing_gradient_is_relative_and_must_do_harm():
    def faint(scale=1.0):
        run = Run()
        for name, size in zip(NAMES, [1e-6, 1e-4, 1e-2, 1], strict=True):
            for tensor in ("kernel", "bias"):
                run.set(name, tensor, TRAINED, grad_norm=size * scale)
        return run

    assert found(stuck(faint())) == found(stuck(faint(1e-9))) == [("vanishing_gradient", "a", 100)]
    assert found(faint()) == []  # the layer moves and the loss falls, as under Adam
    assert found(kernels(stuck(Run()), TRAINED, "a", grad_norm=1e-9)) == []
    assert found(kernels(stuck(Run()), TRAINED, "bc", grad_norm=1e-9)) == []


def test_the_three_kinds_of_explosion():
    loud = kernels(Run(), TRAINED, grad_norm=100)
    assert found(loud) == []
    for name in NAMES[1:]:
        loud.set(name, "output", activation_std=500)
    assert found(loud) == [("exploding_gradient", "b", 0)]
    loud.layers[2] = Layer("c", "BatchNormalization")
    assert found(loud) == []
    assert found(kernels(Run(), TRAINED, "a", grad_norm=1e5)) == [("exploding_gradient", "a", 100)]
    growing = kernels(Run(), LATE, grad_norm=1e5).set("c", "kernel", LATE, grad_norm=1e6)
    assert found(growing) == []
    assert found(stuck(growing)) == [("exploding_gradient", "c", 400)]


def test_a_leap_of_the_weights_is_the_cause_of_the_units_it_kills():
    run = kernels(Run(), LATE, weight_norm=100).set("b", "kernel", LATE, weight_norm=200)
    assert found(run) == []
    assert found(run.set("a", "output", LATE, dead_fraction=1)) == [("update_too_large", "b", 400)]


def test_large_updates_must_concern_most_kernels():
    assert found(kernels(Run(), TRAINED, update_ratio=0.5)) == [("update_too_large", "a", 100)]
    assert found(kernels(Run(), TRAINED, "a", update_ratio=0.5)) == []


def test_small_updates_are_a_fault_only_if_nothing_ever_moved():
    def slow(**options):
        return stuck(kernels(Run(**options), TRAINED, update_ratio=1e-7)).set(
            "c", "kernel", TRAINED, update_ratio=2e-7
        )

    def still(**options):
        return kernels(slow(**options), weight_norm=2)

    assert found(still()) == [("update_too_small", "c", 100)]
    assert found(slow()) == []  # the norms drift, so other steps did more
    assert found(still(every=2)) == []
    assert found(kernels(still(), 1, update_ratio=1e-3)) == []
    assert found(still().set("", "", learning_rate=np.linspace(0, 1e-7, 10))) == []


def test_a_cut_is_named_at_the_deepest_layer_before_it():
    run = changed(changed(Run(), "a", "kernel", disconnected=True), "b", "bias", disconnected=True)
    assert found(run) == [("no_gradient", "b", 0)]


def test_frozen_layers_are_no_fault():
    run = changed(stuck(Run()), "a", "kernel", trainable=False)
    assert found(kernels(run, names="a", grad_norm=0, grad_mean_norm=0, unit_spread=0)) == []


def test_nonfinite_names_the_earliest_sign():
    run = kernels(Run(), LATE, weight_nonfinite=64)
    assert found(run) == [("nonfinite", "", 400)]
    assert "check_numerics=True" in diagnose_history(run.history())[0].advice
    assert found(kernels(run, 3, "ab", grad_nonfinite=1)) == [("nonfinite", "b", 300)]
    assert found(run.set("a", "kernel", 3, first_nonfinite_step=271)) == [("nonfinite", "a", 271)]
    for name in ("c", "out"):
        run.set(name, "output", 2, activation_nonfinite=1)
    assert found(run) == [("nonfinite", "c", 200)]


@pytest.mark.parametrize(
    ("bad_outputs", "since", "expected"),
    [
        ("c", 3, ("c", 300)),
        ("bc", 3, ("b", 300)),
        ("ac", 3, ("c", 300)),  # The first is a mask.
        ("b", 3, ("d", 400)),  # A mask that the spoilt kernel never reads.
        ("c", 0, ("d", 400)),  # A mask that did no harm for 300 steps.
        ("c", 4, ("d", 400)),  # Its own weights were spoilt by then.
    ],
)
def test_nan_that_a_relu_hides_is_traced_to_the_output_that_held_it(bad_outputs, since, expected):
    run = kernels(Run(("a", "b", "c", "d", "out")), LATE, "abcd", weight_nonfinite=64)
    for name in bad_outputs:
        run.set(name, "output", slice(since, None), activation_nonfinite=5)
    assert found(run) == [("nonfinite", *expected)]


def test_a_nonfinite_loss_alone_is_found():
    run = Run().set("", "", 9, **{"logs/loss": np.nan})
    assert found(run) == []
    run.keep_nan.add(("logs/loss", 9))
    assert found(run) == [("nonfinite", "", 900)]


@pytest.mark.parametrize("loss", [np.nan, np.inf])
def test_a_loss_that_was_never_finite_is_not_cited_as_a_curve(loss):
    run = kernels(Run(), TRAINED, weight_nonfinite=64).set("", "", **{"logs/loss": loss})
    [finding] = diagnose_history(run.history())
    assert (finding.rule, finding.layer, finding.statistic) == ("nonfinite", "", "")


def test_a_bad_gradient_that_spared_the_weights_does_not_cite_them():
    run = Run().set("b", "kernel", 3, first_nonfinite_step=271)
    assert diagnose_history(run.history())[0].statistic == "first_nonfinite_step"
    run.set("b", "kernel", LATE, weight_nonfinite=3)
    assert diagnose_history(run.history())[0].statistic == "weight_nonfinite"


def test_a_variable_that_states_its_origin_is_cut_off_from_step_0():
    run = changed(Run(), "b", "bias", disconnected=True)
    assert run.history().records[0].layout.tensors[5].origin == "fresh"
    assert found(run) == [("no_gradient", "b", 0)]


def test_harmless_infinities_are_no_fault():
    run = Run().set("b", "output", activation_nonfinite=5).set("a", "kernel", 3, grad_nonfinite=1)
    run.add(Tensor("out", "lowest", "weight", (1,)))
    assert found(run.set("out", "lowest", weight_nonfinite=1)) == []


def test_no_mix_of_extreme_and_absent_values_breaks_a_rule():
    rng, rules = np.random.default_rng(0), set()
    extremes = [np.nan, np.nan, 0, 0, 1, 1e-300, 1e-7, 0.5, 1e5, 1e300, np.inf]
    for _ in range(400):
        run = Run(NAMES[rng.integers(4) :], int(rng.choice([1, 2, 6])))
        run.set(run.layers[0].name, "output", saturated_fraction=0)
        for cells in run.cells.values():
            for statistic, values in cells.items():
                if rng.random() < (0.01 if "nonfinite" in statistic else 0.4):
                    start = rng.integers(len(values)) * rng.integers(2)
                    value = rng.choice(extremes)
                    values[start:] = min(value, 1) if "fraction" in statistic else value
        records = list(run.records())
        if rng.random() < 0.2:  # an earlier model in the same run
            records[0] = Record.build(records[0].moment, [], {})
        findings = diagnose_history(History("run", records))
        rules |= {finding.rule for finding in findings}
    assert len(rules) >= 7


def test_the_text_gives_all_of_a_finding_and_no_control_character():
    finding = Finding("dead_units", "a/train", "x\x1b\n", 1200, "error", "It is dead.", "Fix it.")
    assert format_findings([finding]).splitlines() == [
        "error: dead_units in x\\x1b\\n, since step 1,200 (run a/train)",
        "  It is dead.",
        "  Try: Fix it.",
    ]
    assert format_findings([]) == "No findings."
