"""The examples run, the links lead somewhere, and the tables agree with the catalogs."""

import dataclasses
import re
import shlex

import numpy as np
import pytest

import tb_layerstats as ls
from tb_layerstats import cli
from tb_layerstats.core.options import OPTIONS
from tb_layerstats.diagnosis import Finding
from tb_layerstats.stats.catalog import STATISTICS
from tests.support import ROOT, quiet

PAGES = [ROOT / "README.md", ROOT / "BUILD.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES += [*sorted((ROOT / "benchmarks").rglob("*.md")), ROOT / "tests" / "README.md"]
LESSONS = sorted((ROOT / "docs").glob("*/*.md"))  # Their programs have tests of their own.


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def examples(page):
    return re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.fixture(scope="module")
def assumed():
    """What a page that does not make its own takes for granted."""
    import keras

    x = np.random.default_rng(0).standard_normal((128, 4), np.float32)
    y = (x[:, 0] > 0).astype(int)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, "sigmoid")])
    model.compile("adam", "binary_crossentropy")
    nn = pytest.importorskip("torch").nn
    names = {"module": nn.Linear(4, 2), "criterion": nn.CrossEntropyLoss()}
    return names | {"ls": ls, "model": model, "x": x, "y": y, "activations": x, "labels": y}


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.long] * (page.name == "replay.md"))
        for page in filter(examples, PAGES)
    ],
)
def test_the_examples_run(page, assumed, tmp_path, monkeypatch):
    import keras

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    keras.utils.set_random_seed(0)
    names = dict(assumed)
    names["model"].fit(names["x"], names["y"], verbose=0, callbacks=[ls.LayerStats("runs/digits")])
    for language, code in examples(page):
        if language == "python":
            with quiet():
                exec(code, names)
        for line in re.findall(r"^tb-layerstats (.*)", code, re.M):
            assert cli.main(shlex.split(line, comments=True)) == cli.CLEAN
    if "recorder" in names:
        names["recorder"].close()


@pytest.mark.parametrize("page", [*PAGES, *LESSONS, ROOT / "CHANGELOG.md"], ids=name_of)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-").lower() for h in headings]


def table_rows(page):
    rows = re.findall(r"^\| (.*) \|$", (ROOT / "docs" / page).read_text(), re.M)
    return [row.split(" | ") for row in rows]


def names_in_tables(page):
    return re.findall(r"`([a-z_]+)`", " ".join(row[0] for row in table_rows(page)))


def test_every_statistic_is_defined():
    assert sorted(names_in_tables("statistics.md")) == sorted(STATISTICS)


def test_every_keyword_is_described():
    assert set(OPTIONS) <= set(names_in_tables("training.md"))


def test_every_field_of_a_finding_is_described():
    fields = [field.name for field in dataclasses.fields(Finding)]
    assert sorted(names_in_tables("diagnosis.md")) == sorted(fields)
