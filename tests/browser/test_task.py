"""The Task view, the checklist, and where Show evidence leads."""

import dataclasses
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tb_layerstats.task.outcomes import MOVED, Experiments, Outcome
from tb_layerstats.task.summary import Loop, OutputSummary, Stream, Task, Values
from tests.browser.tab import Tab
from tests.plugin.logs import dense_names, make_record, write_run
from tests.plugin.server import tensorboard

pytestmark = pytest.mark.long
NAMES, STEPS = dense_names(3), [0, 100, 200, 300]
UNIT = Values(-3, 3, 0.0, 1)
FIT = OutputSummary("dense_2", "<b>mse", "values", outputs=UNIT, targets=UNIT, constant_loss=9)
SOUND = Task(Stream(1024, inputs=UNIT), fits=(FIT,))
LEAK = Experiments(Outcome(MOVED, 0, 0.33, 1e-4, "dense_1"))


def stated(**parts):
    return {"task": dataclasses.replace(SOUND, **parts).encoded()}


def kill_units(tensor, statistics):
    if tensor.layer == "dense" and "dead_fraction" in statistics:
        statistics["dead_fraction"] = 1


@pytest.fixture(scope="module")
def own_tab(browser, tmp_path_factory):
    root = tmp_path_factory.mktemp("tasks")
    write_run(root / "leaky", NAMES, STEPS, **stated(experiments=LEAK))
    broadcast = stated(fits=(dataclasses.replace(FIT, broadcasts=True),))
    write_run(root / "broadcast", NAMES, STEPS, change=kill_units, **broadcast)
    live = write_run(root / "live", NAMES, STEPS, **stated(loop=Loop(True)))
    shutil.copytree(Path(__file__).parents[1] / "fixtures/format-1/train", root / "old")
    with tensorboard(root) as server:
        for run in ("leaky", "broadcast", "live"):
            server.wait_for(run, STEPS[-1])
        server.wait_for("old", 12)
        tab = Tab(browser, server)
        yield tab, live
        tab.page.close()


@pytest.fixture
def tab(own_tab):
    yield own_tab[0]
    assert own_tab[0].errors == []


def test_a_leak_leads_to_the_layer_at_which_it_begins(tab):
    tab.open(runs=["leaky"]).role("button", "Show evidence").press("Enter")
    marked = tab.frame.locator(".part.marked")
    expect(marked).to_be_focused()
    expect(marked).to_be_in_viewport(ratio=0.9)
    expect(marked).to_contain_text("The model sees the future in dense_1")
    expect(marked.locator(".plot").last).to_contain_text("it begins here")
    expect(tab.page).to_have_url(re.compile("part=future"))
    rows = {row["label"]: row["value"] for row in tab.table("Changing the future")}
    assert (rows["The outputs moved"], rows["dense_1 (Dense)"]) == ("0.33", "2")
    marked.get_by_role("application").first.press("ArrowUp")
    expect(tab.frame.get_by_role("tooltip")).to_contain_text("The outputs moved33%")

    tab.view("Overview").view("Task")
    expect(marked).to_have_count(0)
    tab.open(runs=["leaky"], view="task", part="future")
    expect(marked).to_be_in_viewport(ratio=0.9)


def test_the_checklist_shows_what_is_explained_and_offers_only_real_evidence(tab):
    findings = tab.open(runs=["broadcast"]).card("Findings")
    expect(findings).to_contain_text("Shapes broadcast")
    expect(tab.role("button", "Show evidence")).to_have_count(0)
    tab.role("button", "Show the checklist, with hints").click()
    expect(tab.card("Checklist")).to_be_in_viewport()
    expect(tab.card("Not checked")).to_contain_text("Training divergedSpikeThe run has no trace.")
    expect(tab.card("Clear")).to_contain_text("Vanishing gradient")
    expect(tab.card("Clear")).not_to_contain_text("Dead units")
    dead = tab.frame.locator(".finding", has_text="Dead units in dense")
    expect(dead).to_contain_text("Explained by “Shapes broadcast”.")
    dead.get_by_role("button", name="Show evidence").click()
    expect(tab.card("Evidence: Dead units").locator("[aria-label=marked]")).to_have_count(1)


def test_it_follows_a_live_run_beside_a_log_that_says_nothing_of_the_task(tab, own_tab):
    outputs = tab.open(runs=["live", "old"], view="task").card("Outputs against the loss")
    expect(outputs).to_contain_text("dense_2 (Dense) → <b>mse")
    expect(outputs).to_contain_text("old: The log holds no summary of the data or the loss.")
    expect(outputs.locator(".plot")).to_have_count(1)
    expect(tab.card("Values of both sets")).to_have_count(0)

    held_out = Stream(256, inputs=Values(0.0, 255, 70, 80))
    own_tab[1].record(make_record(400, NAMES, **stated(validation=held_out)))
    tab.server.wait_for("live", 400)
    tab.reload()
    expect(tab.card("Values of both sets")).to_contain_text("0 to 255, mean 70 ± 80")
    expect(tab.card("Checklist of live")).to_contain_text("Validation differssince step")
