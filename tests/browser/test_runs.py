"""Sweeps, baselines and links."""

import re

import pytest
from playwright.sync_api import expect

from tests.browser.runs import STEPS


def test_a_sweep_opens_on_its_table_which_sorts_filters_and_ticks(tab):
    table = tab.open().card("Table of runs")
    names = table.locator("tbody .name")
    expect(table.get_by_role("row").filter(has_text="ruined")).to_contain_text("log is damaged")
    tab.role("button", "Verdict").click()
    expect(table.locator("tbody tr").first).to_contain_text("Dead units")
    table.get_by_role("searchbox").fill("<u>width=")
    tab.role("button", "<u>width").click()
    expect(names).to_have_text(["b", "a"])
    rows = {row["run"]: row for row in tab.table("the table of runs")}
    assert float(rows["b"]["loss"]) == pytest.approx(2.3 * (1.02 - 2000 / 2300) + 0.1)
    assert (rows["a"]["verdict"], rows["a"]["<u>width"]) == ("No findings, partly checked", "64")

    # The run that was ticked by default is in the address, and the filter hides it.
    expect(tab.page).to_have_url(re.compile("layerstats.runs="))
    tab.role("checkbox", "Tick the runs shown").check()
    expect(tab.card("Runs").locator(":checked")).to_have_count(3)
    tab.role("button", "Open b").click()
    expect(tab.card("Findings")).to_contain_text("Dead units in dense_8")


def test_a_baseline_gives_ratios_and_the_first_difference(tab):
    tab.open(runs=["b"]).role("combobox", "Baseline").select_option("a")
    first = tab.server.get("compare", base="a", run="faint")["differences"][0]
    assert (first["layer"], first["statistic"]) == ("dense_1", "grad_norm")
    expect(tab.card("Against the baseline")).to_contain_text("b parts from a")
    tab.role("checkbox", "faint").check()
    expect(tab.card("Against the baseline")).to_contain_text("Gradient norm in dense_1/kernel")
    expect(tab.card("Layer table")).to_contain_text("×1e-6")
    tab.role("button", "Show difference").last.click()
    rows = [row for row in tab.settle().table("Gradient norm ÷ baseline") if row["run"] == "faint"]
    assert [float(row["value"]) for row in rows] == pytest.approx([1e-6] * len(STEPS[1:]))
    assert [row["epoch"] for row in rows[:2]] == ["0.32", "0.64"]


def test_evidence_is_the_runs_own_and_back_returns(tab):
    tab.open(runs=["faint", "fainter"]).role("button", "Show evidence").last.click()
    evidence = tab.settle().frame.locator(".evidence").first
    expect(evidence).to_contain_text("fainter")
    expect(evidence).to_contain_text("Threshold 1e-4")
    with tab.page.expect_download() as download:
        evidence.get_by_title("Download as CSV").click()
    assert re.fullmatch("dense-evidence-share-.*-fainter.csv", download.value.suggested_filename)
    tab.role("button", "Next layer").click()
    for heading in ("dense", "Layers over time"):
        tab.page.go_back()
        expect(tab.role("heading", heading)).to_be_visible()


def test_a_link_to_a_run_that_is_gone_says_so(tab):
    panel = tab.open(runs=["gone"]).frame.get_by_role("tabpanel")
    expect(panel).to_contain_text("This link names gone, which TensorBoard does not have")
    expect(panel).to_contain_text("No run is selected.")
