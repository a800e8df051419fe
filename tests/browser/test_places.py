"""Keeping and leaving a place: the cursor, the zoom, the highlight, a part and a page."""

import re

import pytest
from playwright.sync_api import expect

from tests.browser.runs import BIG, STEPS
from tests.browser.tab import Tab
from tests.plugin.logs import write_run, write_spike
from tests.plugin.server import eventually, tensorboard

HEAT, NORMS, GRID = "Layers over time", "Layers by step", "Repeated blocks"
PARTS = ["self_attn/q_proj", "post_attention_layernorm", "mlp/up_proj", "mlp/down_proj"]
BLOCKS = [f"base_model/model/layers/{i}/{part}" for i in range(12) for part in PARTS]


def test_what_was_set_for_one_run_or_one_page_ends_with_it(tab):
    tab.open(runs=["b"], view="curves").view("Overview").frame.locator(".finding").hover()
    row, clear = tab.card("Layers").locator(".entry").nth(1), "rgba(0, 0, 0, 0)"
    expect(row).not_to_have_css("background-color", clear)
    tab.page.go_back()
    expect(row).to_have_css("background-color", clear)

    tab.view("Overview").drag(HEAT, (0.3, 0.2), (0.6, 0.2))
    expect(tab.role("button", "Reset zoom")).to_be_visible()
    tab.card(HEAT).locator(".overlay").dblclick(delay=30)
    expect(tab.ticks(HEAT, "x").first).to_have_text("0")
    expect(tab.card(HEAT)).to_contain_text("Step 0 is before training")

    tab.role("button", "Show evidence").click()
    expect(tab.slider).not_to_have_attribute("aria-valuenow", str(STEPS[-1]))
    tab.view("Runs").role("button", "Open a").click()
    tab.expect_time(STEPS[-1])
    expect(tab.page).not_to_have_url(re.compile(r"\.layer="))


@pytest.mark.long
def test_back_returns_to_the_tables_page_and_a_filter_to_its_first(tab):
    tab.open(runs=["big"], fold=False).role("button", "Next page").click()
    row = tab.card("Layer table").get_by_title(f"Open {BIG[39]}")
    row.click()
    expect(tab.role("heading", BIG[39])).to_be_visible()
    tab.page.go_back()
    expect(row).to_be_in_viewport()
    tab.role("searchbox", "Filter layers").fill("conv1")
    expect(tab.frame.locator(".pager")).to_have_text("1–20 of 30")


@pytest.mark.long
def test_a_transformers_blocks_stay_apart_in_a_narrow_window(browser, tmp_path):
    log = write_run(tmp_path / "net", BLOCKS, [0, 100, 1000], framework="torch")
    write_spike(log, BLOCKS, 1200, 701)
    with tensorboard(tmp_path) as server:
        server.wait_for("net", 1000)
        eventually(lambda: server.get("run", run="net")["marks"])
        tab = Tab(browser, server)
        tab.page.set_viewport_size({"width": 1024, "height": 900})

        tab.role("button", "Spike at step 701").click()
        tab.page.keyboard.press("ArrowRight")
        tab.expect_time(702)
        expect(tab.frame.locator(".losses")).to_have_text("loss50")
        expect(tab.card(NORMS).locator(".plot text").filter(has_text="▸")).to_have_count(12)
        tab.drag("Every step", (0.63, 0.5), (0.66, 0.5))
        expect(tab.card(NORMS)).to_contain_text("median over steps 669 to 700")
        tab.role("button", "Whole run").click()
        tab.role("radio", "Log").check()
        for title in ("Every step", NORMS):
            expect(tab.ticks(title, "x")).to_contain_text(["10", "100", "1,000"])
        expect(tab.role("radio", "Epoch")).to_be_disabled()

        tab.view("Overview").role("combobox", "Follow a part").select_option(index=2)
        table = tab.card("Layer table")
        for block, name in enumerate(table.locator("tbody .name").all()):
            box, number = name.bounding_box(), name.get_by_text(f"{block}/").bounding_box()
            assert number["width"] > 8 and 0 <= number["x"] - box["x"] <= box["width"] - 8
        assert block == 11
        assert tab.card(GRID).locator(".cells").count() > 8
        assert {row["part"] for row in tab.table(GRID)} == {PARTS[1]}
        tab.slider.press("Home")
        for card in (tab.card(GRID), table):
            expect(card).to_contain_text("Step 0 is before training")
        assert tab.errors == []
        tab.page.close()
