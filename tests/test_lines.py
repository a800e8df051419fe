"""Which line is the user's, what it is called, and when its text is shown."""

import json
import runpy
import sys

import pytest

from tb_layerstats import libraries
from tb_layerstats.cli.commands import main
from tb_layerstats.lines import Line, name_of, text_of, user_line
from tb_layerstats.storage import codec
from tb_layerstats.task.sources import Site, SourceNotes, decoded
from tests.browser.runs import sicken
from tests.plugin.logs import dense_names, make_record, write_run

LIBRARY = "def make(ask): return ask()\ndef fit(ask): return ask()\n"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"


def run(path, text, **names):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return runpy.run_path(str(path), {"ask": user_line, **names})


@pytest.mark.parametrize("place", [".venv/lib/site-packages/a.py", "../.cache/hub/a.py"])
def test_a_library_passes_the_blame_to_its_caller_unless_it_trains(project, place):
    library = run(project / place, LIBRARY)
    made, fitted = run(project / "train.py", "\nlines = make(ask), fit(ask)", **library)["lines"]
    assert (made[:2], fitted) == ((str(project / "train.py"), 2), None)


@pytest.mark.parametrize(("root", "blamed"), [("library", "train.py"), ("project", "a.py")])
def test_an_editable_install_is_a_library_unless_it_is_the_project(
    tmp_path, project, monkeypatch, request, root, blamed
):
    record = tmp_path / "site/a-1.dist-info/direct_url.json"
    record.parent.mkdir(parents=True)
    origin = {"url": (tmp_path / root).as_uri(), "dir_info": {"editable": True}}
    record.write_text(json.dumps(origin))
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site"), *sys.path])
    libraries._editable_projects.cache_clear()
    request.addfinalizer(libraries._editable_projects.cache_clear)
    library = run(tmp_path / root / "a.py", LIBRARY)
    assert run(project / "train.py", "line = make(ask)", **library)["line"].path.endswith(blamed)


def test_code_without_a_file_has_no_line():
    assert eval("ask()", {"ask": user_line}) is None


def test_a_name_gives_away_no_absolute_path(tmp_path, project, monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada")
    (tmp_path / "link").symlink_to(project)
    assert name_of(str(tmp_path / "link/src/a.py"), str(project)) == "src/a.py"
    assert name_of("/home/ada/net/a.py", "/home/ada/out") == "../net/a.py"
    for folder in "/scratch/job", "/home/bob", "/":
        assert name_of("/home/ada/net/a.py", folder) == ".../a.py"
    assert name_of("/app/a.py", "/") == "app/a.py"


@pytest.mark.parametrize(
    ("start", "end"), [(b"\xef\xbb\xbf#\r\n", b""), (b"# coding: latin-1\n", b"\xe9")]
)
def test_text_is_shown_only_while_the_line_is_in_its_place(project, start, end):
    line = run(project / "train.py", start + b"line = ask()\r\n#" + end)["line"]
    assert text_of("train.py:2", line.checksum) == "line = ask()"
    (project / "train.py").write_text("#\nimport os\nline = ask()\n")
    assert text_of("train.py:2", line.checksum) == ""


def test_a_site_that_is_seen_at_two_lines_has_none():
    notes = SourceNotes()
    for number in 1, 2, 1:
        notes.note(Site.LOSS, Line("/a.py", number, 0))
    notes.note(Site.UPDATE, Line("/a.py", 3, 0))
    sources = decoded(notes.encoded())
    assert (sources.get(Site.LOSS), sources.get(Site.UPDATE).number) == (None, 3)


def test_the_lines_of_5000_layers_add_little_to_a_record():
    notes, names = SourceNotes(), [f"blocks/{i // 10}/part_{i % 10}" for i in range(5000)]
    for index, name in enumerate(names):
        for site in Site.MADE, Site.CALLED:
            notes.note(site, Line("/a.py", index % 10 + 1, 7), name)
    sizes = [len(codec.encode(make_record(0, ["a"], sources=s))) for s in ("", notes.encoded())]
    assert sizes[1] - sizes[0] < 32_000


def test_the_commands_show_the_line(tmp_path, project, monkeypatch, capsys):
    line = run(project / "<i>net.py", "line = ask()  # secret")["line"]
    sources = json.dumps({"lines": [["<i>net.py", *line[1:]]], "sites": {"optimizer": {"": 0}}})
    steps = range(0, 2001, 400)
    write_run(
        project / "runs", dense_names(3, first=7), [*steps, 2100, 2200], 1, sicken, sources=sources
    )
    monkeypatch.chdir(tmp_path)
    main(["check", "project/runs"])
    assert capsys.readouterr().out.splitlines()[1] == "  <i>net.py:1    line = ask()  # secret"
    main(["check", "project/runs", "--json"])
    assert json.loads(capsys.readouterr().out)[0]["source"] == "<i>net.py:1"
    main(["report", "project/runs", "-o", "report.html"])
    page = (tmp_path / "report.html").read_text()
    assert "&lt;i&gt;net.py:1" in page and "secret" not in page
