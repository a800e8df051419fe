"""Each rule's broken program gets its finding, and the mended one does not."""

import pytest

import tb_layerstats as ls
from docs.make_rules import shown
from docs.rule_programs import needs_ranks, printed, train
from tb_layerstats.diagnosis import Diagnosis
from tb_layerstats.diagnosis.answer import CLEAR
from tb_layerstats.diagnosis.catalog import HINTS, RULES
from tb_layerstats.diagnosis.checklist import checklist
from tb_layerstats.storage.logdir import load_runs
from tests.diagnosis.prefixes import assert_what_is_certain_stays
from tests.diagnosis.shown import assert_its_picture_has_data
from tests.printed import assert_reads_alike

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:tb_layerstats", "ignore:Using a target size")


def trained(rule, is_broken, folder, monkeypatch):
    folder.mkdir()
    monkeypatch.chdir(folder)
    train(rule, is_broken)
    [history] = load_runs("runs")
    return history


def rules(is_quick):
    return [
        pytest.param(rule, id=name, marks=[] if is_quick(rule) else pytest.mark.long)
        for name, rule in (RULES | HINTS).items()
    ]


@pytest.mark.parametrize("rule", rules(lambda rule: not needs_ranks(rule)))
def test_the_example_breaks_the_program(rule, tmp_path, monkeypatch):
    broken = trained(rule, True, tmp_path / "broken", monkeypatch)
    if rule.name in HINTS:
        assert (rule.name, "hint") in [
            (f.rule, f.severity) for f in ls.diagnose("runs", hints=True)
        ]
    else:
        assert [finding.rule for finding in ls.diagnose("runs")] == [rule.name]
    assert_what_is_certain_stays(broken)
    [finding] = next(c.findings for c in checklist(Diagnosis(broken)) if c.rule == rule.name)
    assert bool(finding.picture) == bool(rule.picture)
    if finding.picture:
        assert_its_picture_has_data(broken, finding)
    assert_reads_alike(shown(rule), printed(rule), f"python -m docs.make_rules {rule.name}")


@pytest.mark.parametrize("rule", rules(lambda rule: rule.name in ("no_gradient", "spike")))
def test_the_fix_mends_the_program(rule, tmp_path, monkeypatch):
    mended = Diagnosis(trained(rule, False, tmp_path / "mended", monkeypatch))
    assert mended.findings == []
    assert rule.name not in [hint.rule for hint in mended.hints]
    assert rule.name in HINTS or mended.answers[rule.name] == CLEAR
