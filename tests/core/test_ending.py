"""A run's last line, its texts for TensorBoard, and a run that is stopped at a given step."""

import io
import os
import shlex
import sys

import pytest
from tensorboard import plugin_util
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
from tqdm import tqdm

from tb_layerstats.core import last_line
from tb_layerstats.core.console import say
from tb_layerstats.core.limit import StepLimit
from tb_layerstats.core.resume import TrainingState
from tb_layerstats.diagnosis import Diagnosis
from tb_layerstats.diagnosis.answer import CLEAR
from tb_layerstats.storage import summaries
from tb_layerstats.storage.logdir import load_folder
from tests.core import numpy_backend
from tests.core.numpy_backend import Model, Observed, Trainer
from tests.core.test_reporting import DATA, with_dead_units
from tests.support import Table, our_warnings


def texts(folder):
    """The steps and texts that TensorBoard's own reader finds for the Text dashboard."""
    files = sorted(map(str, folder.glob("*tfevents*")))
    return [
        (event.step, value.tensor.string_val[0].decode())
        for file in files
        for event in EventFileLoader(file).Load()
        for value in event.summary.value
        if value.metadata.plugin_data.plugin_name == "text"
    ]


def train(folder, steps, model=None, start=None, interrupted=False, **options):
    observed = Observed(model or Model(), folder, **options)
    observed.run.on_train_begin(TrainingState(start))
    observed.steps(steps)
    observed.close(interrupted)
    return observed


def test_a_healthy_run_says_what_it_holds_and_how_to_see_the_rest(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Trainer().fit(Model(), folder := tmp_path / "-it's a run", [50] * 4, data=DATA)
    diagnosis = Diagnosis(load_folder(str(folder)))
    verdict = f"{len(diagnosis.not_checked)} of {len(diagnosis.answers)} rules could not be checked"
    out, err = capsys.readouterr()
    sentences, command = err.split(" See: ")
    assert not out and err.count("\n") == 1
    assert sentences == (
        f"tb_layerstats: Recorded 200 steps and {len(Table(folder).steps)} measurements of 2 "
        f"layers in ./-it's a run. No findings; {verdict}."
    )
    assert shlex.split(command) == ["tb-layerstats", "check", "./-it's a run"]
    [(step, text)] = texts(folder)
    assert step == 200 and f"No findings; {verdict}." in " ".join(text.split())
    assert len(list(folder.glob("*tfevents*"))) == 1


def test_quiet_leaves_out_only_the_line(tmp_path, capsys):
    Trainer().fit(with_dead_units(), tmp_path, [50] * 4, data=DATA, quiet=True)
    out, err = capsys.readouterr()
    assert not err and "dead_units in hidden (" in out
    assert "Found 1 error" in texts(tmp_path)[-1][1] and "dead_units" in texts(tmp_path)[-1][1]


def test_a_run_that_saw_less_does_not_look_healthy(tmp_path, capsys, monkeypatch):
    train(tmp_path / "a", 0, data=DATA)
    assert "Recorded no training step and 1 measurement" in capsys.readouterr().err
    train(tmp_path / "a", 0, data=DATA)
    assert "Nothing was recorded" in capsys.readouterr().err
    train(tmp_path / "b", 40, data=DATA, interrupted=True)
    assert "Training was interrupted." in capsys.readouterr().err
    monkeypatch.setattr(numpy_backend.Tap, "set_mode", lambda *_: 1 / 0)
    with our_warnings():
        train(tmp_path / "c", 40)
    expected = "but no gradients and no activations. Failed, as warned above: collecting gradients."
    assert expected in capsys.readouterr().err


def test_many_short_stretches_get_a_line_first_and_at_exit(tmp_path, capsys):
    model = Model()
    for start in range(0, 24, 2):
        train(tmp_path, 2, model, start)
    assert capsys.readouterr().err.count("\n") == 1
    last_line._tell_the_rest()
    assert capsys.readouterr().err.startswith("tb_layerstats: Recorded 24 steps")
    train(tmp_path, 40, model, 24)
    assert "Recorded 64 steps" in capsys.readouterr().err


def test_no_stream_can_end_the_run():
    narrow, closed = io.TextIOWrapper(io.BytesIO(), "ascii"), io.StringIO()
    closed.close()
    for stream in narrow, closed, None:
        say("ε", stream)
    assert narrow.buffer.getvalue() == rb"\u03b5" + os.linesep.encode()


def test_a_line_does_not_run_into_a_progress_bar(capsys):
    with tqdm(total=3, file=sys.stderr):
        say("Done.", sys.stderr)
    assert "\rDone.\n" in capsys.readouterr().err


def test_names_stay_text_in_the_markdown():
    text = "error in *a*_b_ <img src=x> [c](d)\n\n# `e` | f"
    html = plugin_util.markdown_to_safe_html(summaries.findings(text).tensor.string_val[0])
    assert html == f"<pre><code>{text.replace('<', '&lt;').replace('>', '&gt;')}\n</code></pre>"


def test_texts_of_replaced_steps_give_way(tmp_path):
    train(tmp_path, 64, with_dead_units(), data=DATA)
    train(tmp_path, 8, start=32)
    assert [step for step, _ in texts(tmp_path)] == [64, 33, 40]
    train(tmp_path, 8)
    assert [step for step, _ in texts(tmp_path)] == [0, 8]


@pytest.mark.parametrize(
    ("steps", "measured"),
    [(5, [0, 2, 4, 5]), (50, [0, 17, 34, 50]), (140, [0, 32, 64, 128, 140])],
)
def test_a_limit_brings_measurements_forward(steps, measured, tmp_path):
    observed = train(tmp_path, steps, limit=StepLimit(steps, print), data=DATA)
    assert observed.run.is_at_limit and Table(tmp_path).steps == measured
    assert observed.tap.open_steps == steps


def test_a_limit_counts_the_steps_of_this_process_through_several_stretches(tmp_path):
    model, limit = Model(), StepLimit(9, print)
    train(tmp_path, 10, model)
    assert not train(tmp_path, 4, model, 10, limit=limit).run.is_at_limit
    assert train(tmp_path, 5, model, 14, limit=limit).run.is_at_limit
    assert Table(tmp_path).steps == [0, 10, 13, 14, 16, 19] and limit.left == 0


def test_a_stopped_run_is_not_taken_for_a_finished_one(tmp_path):
    answers = {}
    for name, limit in ("finished", None), ("stopped", StepLimit(60, print)):
        Trainer().fit(Model(), tmp_path / name, [20] * 3, data=DATA, limit=limit)
        answers[name] = Diagnosis(load_folder(str(tmp_path / name))).answers
    assert answers["finished"]["dead_units"] == answers["stopped"]["no_gradient"] == CLEAR
    reasons = {
        "dead_units": "Training was stopped before it had 100 steps.",
        "nonfinite": "Training was stopped before it had 100 steps.",
        "validation_shift": "Training was stopped before any validation was seen.",
    }
    for rule, reason in reasons.items():
        assert answers["stopped"][rule].reason == reason
        assert "--steps" in answers["stopped"][rule].cure
