"""What is announced during training stays true, or is taken back."""

import contextlib
import dataclasses
from unittest import mock

import numpy as np
import pytest

from tb_layerstats.core.last_line import Ending
from tb_layerstats.core.reporter import Reporter, Told, Voice
from tb_layerstats.faults import Faults
from tb_layerstats.storage import codec
from tb_layerstats.storage.event_writer import EventWriter
from tb_layerstats.task.summary import Loop, OutputSummary, Stream, Task, Values
from tests.diagnosis.prefixes import assert_what_is_certain_stays
from tests.diagnosis.synthetic import Run, in_torch

USUAL = Values(-3.0, 3.0, 0.0, 1.0)


def reported(run, has_handler):
    """What the handler was given, and after how many records."""
    history, handled, count = run.history(), [], 0
    handler = (lambda finding: handled.append((finding.rule, count))) if has_handler else None
    writer = mock.Mock(EventWriter, directory="train")
    reporter = Reporter(handler, Faults(), contextlib.nullcontext, writer, Told(), Voice())
    for record in history.records:
        count += 1
        reporter.add_record(codec.encode(record))
    print("The last step.")
    reporter.conclude(history, Ending("train", 450, 450, False, True, False, ()))
    return handled


def validated(deviation, held_out_loss):
    run = Run().set("", "", **{"logs/val_loss": held_out_loss})
    wider = Values(-3 * deviation, 3 * deviation, 0.0, deviation)
    task = Task(Stream(1024, inputs=USUAL), Stream(256, inputs=wider))
    run.moments = [dataclasses.replace(moment, task=task.encoded()) for moment in run.moments]
    return run


@pytest.mark.parametrize("has_handler", [False, True])
def test_validation_that_is_only_behind_at_first_is_never_announced(has_handler, capsys):
    assert reported(validated(3.0, np.linspace(9, 0.6, 10)), has_handler) == []
    assert capsys.readouterr().out == "The last step.\n"


@pytest.mark.parametrize(("deviation", "is_early"), [(3.0, False), (255.0, True)])
@pytest.mark.parametrize("has_handler", [False, True])
def test_only_what_is_certain_is_printed_early(deviation, is_early, has_handler, capsys):
    reported(validated(deviation, 9), has_handler)
    early, late = capsys.readouterr().out.split("The last step.")
    assert (early.count("validation_shift"), late.count("validation_shift")) == (
        is_early,
        not is_early,
    )


def test_the_end_takes_back_what_did_not_last(capsys):
    run = Run().set("b", "output", slice(2, 6), dead_fraction=1)
    assert reported(run, has_handler=True) == [("dead_units", 5)]
    assert capsys.readouterr().out == (
        "The last step.\n\ntb_layerstats: Reported during training, but did not last: "
        "dead_units in b (Dense), since step 200.\n"
    )
    assert reported(run.set("b", "output", slice(2, None), dead_fraction=1), True) != []
    assert "did not last" not in capsys.readouterr().out


@pytest.mark.parametrize(("shares", "calls"), [((0.95, 1), [5, 8]), ((1, 0.95), [5])])
def test_a_warning_that_becomes_an_error_is_handed_over_again(shares, calls, capsys):
    run = Run().set("b", "output", slice(2, 7), dead_fraction=shares[0])
    run.set("b", "output", slice(7, None), dead_fraction=shares[1])
    assert reported(run, has_handler=True) == [("dead_units", count) for count in calls]
    assert capsys.readouterr().out.count("dead_units") == 1


def wandering(rng):
    """One program's run, in which whatever training or a growing sample can change does."""

    def any_of(*choices):
        return choices[rng.integers(len(choices))]

    def values():
        size = any_of(1e-3, 0.4, 1.0, 1.0, 4.0, 300.0)
        return Values(any_of(0.0, -size), size, size / 2, size / 2)

    def stream(examples):
        classes = any_of({}, {"0": 1.0}, {"0": 0.5, "1": 0.5}, {"1": 0.5, "2": 0.5})
        repeats = any_of(0.0, 0.9) if classes else np.nan
        return Stream(
            examples, examples == 512, values(), False, np.nan, values(), classes, repeats
        )

    expects = any_of("values", "probability", "softmax_logits", "sigmoid_logits")
    run, training = Run(records=6), stream(32)
    for i, moment in enumerate(run.moments):
        if training.examples < 512:
            training = stream(4 * training.examples)
        output = OutputSummary("out", "loss", expects, any_of("", "", "relu", "sigmoid"))
        output = dataclasses.replace(
            output,
            output_shape=(3,),
            outputs=values(),
            targets=values(),
            broadcasts=rng.random() < 0.02,
            goes_negative=rng.random() < 0.02,
            loss=any_of(0.01, 1.0, 500.0),
            constant_loss=any_of(np.nan, 0.01, 1.0, 500.0),
            reachable_loss=any_of(0.0, 0.05) if output.gives else np.nan,
        )
        loop = Loop(
            is_seen=True,
            idle_backwards=any_of(0, 40),
            stale_updates=any_of(0, 0, 0, 5),
            eval_steps=any_of(0, 0, 0, 20),
            eval_layer="b",
            ranks_apart=any_of(0.0, 1.0),
        )
        task = Task(training, stream(any_of(0, 512)), (output,), loop)
        run.moments[i] = dataclasses.replace(moment, task=task.encoded())
    run.set("", "", **{f"logs/{name}": rng.lognormal(0, 2, 6) for name in ("loss", "val_loss")})
    run.set("a", "output", activation_std=any_of(1, 300))
    return run.set("b", "output", dead_fraction=rng.choice([0, 1, 1], 6))


def test_what_is_certain_survives_any_later_record():
    rng, rules = np.random.default_rng(0), set()
    for _ in range(150):
        announced = assert_what_is_certain_stays(in_torch(wandering(rng).history()))
        rules |= {rule for rule, _ in announced}
    assert rules >= {
        *("bad_targets", "output_mismatch", "shape_mismatch", "input_scale", "data_order"),
        *("validation_shift", "stale_gradients", "eval_mode"),
    }
