"""Every view on what real Keras and PyTorch training wrote, in Chromium and in Firefox."""

import re
from xml.etree import ElementTree

import pytest
from playwright.sync_api import expect

import tb_layerstats as ls
from tests.browser.tab import Tab, firefox  # noqa: F401
from tests.browser.trained import BATCHES, EPOCHS, LAST_STEP, SCALES, TRAINERS
from tests.plugin.server import tensorboard

pytestmark = pytest.mark.long

NORM = "Gradient norm"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("trained")


@pytest.fixture(scope="module")
def server(root):
    pytest.importorskip("torch")
    for framework, train in TRAINERS.items():
        for name, scale in SCALES.items():
            train(root / framework / name, scale)
    with tensorboard(root) as started:
        for framework in TRAINERS:
            for run in runs_of(framework):
                started.wait_for(run, LAST_STEP)
        yield started


def runs_of(framework):
    return [f"{framework}/{name}" + "/train" * (framework == "keras") for name in SCALES]


@pytest.fixture(params=TRAINERS)
def runs(request):
    """The healthy one and the sick one."""
    return runs_of(request.param)


@pytest.fixture(scope="module")
def shared_tab(browser, server):
    tab = Tab(browser, server)
    yield tab
    tab.page.close()


def recorded(folder, statistic, layer):
    table = ls.read(folder)
    rows = (table["statistic"] == statistic) & (table["layer"] == layer)
    return table["value"][rows & (table["tensor"] != "bias")].tolist()


def visit_every_view(tab, runs):
    views = tab.open(runs=runs).frame.get_by_role("tab").all_text_contents()
    assert {"Runs", "Overview", "Task", "Steps", "Curves", "Layer"} < set(views)
    for view in views:
        panel = tab.view(view).frame.get_by_role("tabpanel")
        expect(panel.locator(".plot, .loss-outline").first).to_be_visible()
        expect(panel.get_by_role("alert")).to_have_count(0)
        assert not re.search(r"undefined|\[object|NaN[, ]*\d|=\"NaN", panel.inner_html()), view
        assert panel.evaluate("panel => panel.scrollWidth <= panel.clientWidth"), view
        nameless = r"- '?(?:button|checkbox|switch|radio|combobox|slider|searchbox)\b[^\"\n]*$"
        assert re.findall(nameless, panel.aria_snapshot(), re.MULTILINE) == [], view


def test_every_view_draws(tab, runs):
    visit_every_view(tab, runs)


def test_every_view_draws_both_frameworks_together_in_firefox(firefox, server):  # noqa: F811
    tab = Tab(firefox, server)
    visit_every_view(tab, [runs_of("keras")[0], runs_of("torch")[1]])
    assert tab.errors == []
    tab.page.close()


def test_the_table_has_verdicts_bests_and_settings(tab, root):
    table = tab.open(view="runs").card("Table of runs")
    rows = {row["run"]: row for row in tab.table("the table of runs")}
    for healthy, sick in map(runs_of, TRAINERS):
        assert rows[healthy]["verdict"].startswith("No findings")
        assert not rows[sick]["verdict"].startswith("No")
        best = max(recorded(root / healthy, "logs/val_acc", ""))
        assert float(rows[healthy]["best val_acc"]) == pytest.approx(best)
    for typed, count in [("Peak rate=3e-4", 0), ("Peak rate=3e-3", 4), ("Optimizer=Ada", 0)]:
        table.get_by_role("searchbox").fill(typed)
        expect(table.locator("tbody tr")).to_have_count(count)


def test_a_finding_names_its_line_and_leads_to_its_evidence(tab, runs):
    findings = tab.open(runs=runs, baseline=runs[0]).card("Findings")
    expect(tab.card("Against the baseline")).to_contain_text(f"{runs[1]} parts from {runs[0]}")
    expect(findings).to_contain_text(f"No findings in {runs[0]}")
    expect(findings).to_contain_text(tab.server.get("findings", run=runs[1])[0]["evidence"])
    expect(findings.locator(".source").first).to_contain_text("trained.py:")
    tab.role("button", "Show evidence").first.click()
    expect(tab.role("tab", "Overview")).to_have_attribute("aria-selected", "false")
    expect(tab.settle().frame.locator(".plot").first).to_be_visible()
    tab.page.go_back()
    expect(tab.role("heading", "Layers over time")).to_be_visible()


def test_charts_show_what_was_recorded_and_follow_the_user(tab, root, runs):
    tab.open(runs=runs[:1]).expect_time(LAST_STEP)
    tab.card("Layer table").get_by_title("Open second", exact=True).click()
    expect(tab.card(re.compile("^Gradients: ")).first.locator(".plot")).to_be_visible()
    steps = [row["step"] for row in tab.view("Steps").table("Every step")]
    assert set(map(int, steps)) == set(range(1, LAST_STEP + 1))

    drawn = [
        float(row["value"]) for row in tab.view("Curves").table(NORM) if row["layer"] == "first"
    ]
    assert drawn == pytest.approx(recorded(root / runs[0], "grad_norm", "first"))
    svg = ElementTree.fromstring(tab.download(NORM, "SVG"))
    assert {NORM, "first"} <= {"".join(text.itertext()) for text in svg.findall(".//{*}text")}
    tab.point(NORM, 0.98, 0.5)
    expect(tab.frame.get_by_role("tooltip")).to_contain_text(f"Step {LAST_STEP}")
    tab.drag(NORM, (0.5, 0.5), (0.99, 0.5))
    expect(tab.ticks(NORM, "x").first).not_to_have_text("0")
    tab.role("button", "Reset zoom").click()
    tab.role("radio", "Epoch").check()
    tab.expect_time(EPOCHS)
    tab.slider.press("ArrowLeft")
    tab.role("radio", "Step").check()
    tab.expect_time(LAST_STEP - BATCHES)
