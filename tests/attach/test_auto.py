"""`auto` itself, and the hook that tells it of a framework's import."""

import importlib.util
import os
import sys
from importlib.machinery import SourceFileLoader

import pytest

import tb_layerstats as ls
from tb_layerstats.attach import imports, pickling
from tb_layerstats.attach.command import Command
from tb_layerstats.attach.process import ProcessSession
from tb_layerstats.faults import Faults
from tests.support import run_python


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "keywords, words",
    [
        ({"probe_sise": 8}, "Did you mean probe_size="),
        ({"logdir": "a"}, "Did you mean log_dir="),
        ({"gradient_window": 0}, "gradient_window must be"),
        ({"batch_size": "8"}, "batch_size must be"),
        ({"log_dir": None}, "log_dir must be"),
    ],
)
def test_wrong_arguments_fail_at_once(keywords, words):
    with pytest.raises((TypeError, ValueError), match=words):
        ls.auto(**keywords)
    assert ProcessSession.current is None


def test_calling_it_again_changes_the_settings_and_closing_leaves_nothing(tmp_path):
    before = dict(os.environ), list(sys.meta_path)
    with ls.auto() as first:
        session = ProcessSession.current
        assert ls.auto(probe_size=8) is first and session.keywords == {"probe_size": 8}
        with ls.auto("other"):
            first.close()  # It has ended already, and leaves the new one alone.
            command = Command.inherited()
            assert command.log_dir == str(tmp_path / "other") and os.path.isdir(command.ledger)
    assert (dict(os.environ), sys.meta_path) == before
    assert not os.path.exists(command.ledger) and not os.listdir()


def test_under_run_it_joins_the_command(tmp_path, monkeypatch):
    command = Command(str(tmp_path / "ledger"), "/logs", "name", steps=5)
    for name, value in command.variables().items():
        monkeypatch.setenv(name, value)
    session = ProcessSession.of_command()
    try:
        with ls.auto(trace=False):
            assert ProcessSession.current is session and session.keywords == {"trace": False}
            assert session.new_run().directory == "/logs/name"
        with ls.auto("own"):
            assert session.new_run().directory == str(tmp_path / "own/name-run2")
        assert ProcessSession.current is session and Command.inherited() == command
        assert not session.keywords and session.new_run().directory == "/logs/name-run3"
    finally:
        session.close()


def test_the_ranks_and_restarts_of_torchrun_agree_on_a_name(tmp_path, monkeypatch):
    directories = set()
    for attempt, rank in (0, 0), (0, 1), (1, 1), (1, 0):
        error_file = tmp_path / f"attempt_{attempt}/{rank}/error.json"
        monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", str(error_file))
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", str(attempt))
        monkeypatch.setenv("RANK", str(rank))
        with ls.auto():
            directories.add(ProcessSession.current.new_run(is_chief=not rank).directory)
    assert len(directories) == 1


def test_a_child_is_told_of_the_keywords_that_cannot_reach_it():
    packed = pickling.pack({"schedule": ls.schedule.steps(5), "on_finding": lambda _: None})
    with pytest.warns(UserWarning, match="on_finding= of auto"):
        assert list(pickling.unpack(packed, Faults())) == ["schedule"]


def test_it_imports_no_framework_and_no_numpy():
    program = "import sys, tb_layerstats as ls; ls.auto(); print(*sys.modules)"
    assert not {"numpy", "torch", "keras", "tensorflow"} & set(run_python("-c", program).split())


def test_the_hook_waits_for_the_outermost_import_and_leaves_no_trace(tmp_path, monkeypatch):
    monkeypatch.setattr(imports, "FRAMEWORKS", ("outer", "inner", "broken"))
    monkeypatch.syspath_prepend(tmp_path)
    sources = {"outer": "import inner; is_whole = True", "inner": "", "broken": "1 / 0"}
    for name, source in sources.items():
        (tmp_path / f"{name}.py").write_text(source)
    heard = []
    hooks = [
        imports.ImportHook(lambda name: heard.append((name, sys.modules["outer"].is_whole)))
        for _ in range(2)
    ]
    try:
        for hook in hooks:
            hook.install()
        assert importlib.util.find_spec("outer").loader.get_source("outer") and not heard
        with pytest.raises(ZeroDivisionError):
            importlib.import_module("broken")
        outer = importlib.reload(importlib.import_module("outer"))
    finally:
        for hook in hooks:
            hook.remove()
        for name in sources:
            sys.modules.pop(name, None)
    assert sorted(heard) == [("inner", True)] * 2 + [("outer", True)] * 2
    assert type(outer.__loader__) is type(outer.__spec__.loader) is SourceFileLoader
