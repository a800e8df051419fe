"""The pages that teach: the rules' pages, the tutorials and the guides."""

import re
import shutil

import pytest

import tb_layerstats as ls
from docs import make_rules
from docs.lessons import DOCS, SCRIPT, blocks, follow, run
from tb_layerstats.diagnosis.catalog import HINTS, RULES
from tests.printed import assert_reads_alike

pytestmark = pytest.mark.filterwarnings("ignore:tb_layerstats")


def test_the_rules_pages_are_made_from_their_files():
    pages = {path.stem: path.read_text("utf-8") for path in make_rules.FOLDER.iterdir()}
    assert pages.pop("README") == make_rules.index(), "python -m docs.make_rules"
    assert pages.keys() == RULES.keys() | HINTS.keys()
    for name, rule in (RULES | HINTS).items():
        made = make_rules.page(rule, make_rules.shown(rule))
        assert pages[name] == made, f"python -m docs.make_rules {name}"


def followed(page):
    outputs = follow(page)
    assert outputs
    for shown, printed in outputs:
        assert_reads_alike(shown, printed)
    return "".join(printed for _, printed in outputs)


def scores(printed):
    return [float(each) for each in re.findall(r"^Validation \w+: ([\d.]+)", printed, re.M)]


@pytest.fixture(scope="module")
def tutorial(tmp_path_factory):
    """The folder in which the PyTorch tutorial was followed, and what was printed there."""
    pytest.importorskip("torch")
    folder = tmp_path_factory.mktemp("tutorial")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        return folder, followed(DOCS / "tutorials/pytorch.md")


def test_the_pytorch_tutorial_mends_its_model(tutorial):
    sick, mended = scores(tutorial[1])
    assert sick > 1.46 and mended < 0.5


def test_the_readme_shows_the_tutorials_finding(tutorial):
    assert dict(blocks(DOCS.parent / "README.md"))["text"] in tutorial[1]


@pytest.mark.long
def test_the_keras_tutorial_mends_its_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sick, mended = scores(followed(DOCS / "tutorials/keras.md"))
    assert sick < 60 and mended > 85


@pytest.mark.long
@pytest.mark.parametrize("page", sorted(DOCS.glob("guides/*.md")), ids=lambda page: page.stem)
def test_a_guide_breaks_the_tutorials_program_and_mends_it(page, tutorial, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(tutorial[0], tmp_path / "guide"))
    followed(page)
    # Where a guide shows no second change, its fix is to take back the first.
    if [language for language, _ in blocks(page)].count("diff") > 1:
        run(f"python {SCRIPT} runs/fixed")
        assert ls.diagnose("runs/fixed") == []


def test_every_page_is_in_the_table_of_contents():
    listed = re.findall(r"\]\(([^)]+)\)", (DOCS / "README.md").read_text("utf-8"))
    pages = {path.relative_to(DOCS).as_posix() for path in DOCS.rglob("*.md")} - {"README.md"}
    assert {page for page in pages if not page.startswith("rules/")} <= set(listed)


def test_every_picture_is_used():
    pages = "".join(path.read_text("utf-8") for path in DOCS.rglob("*.md"))
    for picture in (DOCS / "images").iterdir():
        assert f"images/{picture.name})" in pages
