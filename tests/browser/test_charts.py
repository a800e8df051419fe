import re
from xml.etree import ElementTree

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.browser.runs import STEPS

PLANE, RATIO, NORMS = "Information plane", "Signal-to-noise ratio", "Mean and deviation"


def values(rows, column="value", **wanted):
    return [float(row[column]) for row in rows if wanted.items() <= row.items()]


def test_the_plane_follows_time_as_paths_or_as_a_chain(tab):
    card = tab.open(runs=["a"], view="information").card(PLANE)
    for text in ("Adaptive(noise=0.1)", "H(Y) = 3.32", "log₂ N = 10", "I(X;T) (bits)"):
        expect(card).to_contain_text(text)
    expect(card.locator(".panel-warning")).to_have_count(0)
    for title in (PLANE, "I(X;T) over time", "I(T;Y) over time"):
        expect(tab.lines(title)).to_have_count(3)

    tab.slider.press("Home")
    tab.expect_time(0)
    box = card.locator(".point path:first-child").last.bounding_box()
    tab.page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    tip = tab.frame.get_by_role("tooltip")
    expect(tip).to_have_text("dense_2I(X;T)7 bitsI(T;Y)1 bitsStep 0 · epoch 0")

    tab.role("radio", "Chain").check()
    expect(card.locator(".chain")).to_have_attribute("points", re.compile(r"^\S+ \S+ \S+$"))
    tab.drag(PLANE, (0.2, 0.1), (0.5, 0.4))
    expect(tab.ticks(PLANE, "x").last).not_to_have_text("10")
    tab.role("button", "Reset zoom").click()
    expect(tab.ticks(PLANE, "x").last).to_have_text("10")


def test_ceilings_and_the_writers_notes_are_shown(tab):
    card = tab.open(runs=["<b>odd"], view="information").card(PLANE)
    expect(card.locator(".panel-warning")).to_contain_text("I(X;T) reaches its ceiling in =1+1.")
    expect(card).to_contain_text("Pass a larger probe_size=.")
    expect(tab.view("Gradient SNR").frame.get_by_role("tabpanel")).to_contain_text("fixed weights")
    expect(tab.view("Overview").card("Findings")).to_contain_text("Pass a larger probe_size=.")


def test_the_snr_view(tab):
    tab.open(runs=["a"], view="snr")
    expect(tab.card(RATIO)).to_contain_text("Noise floor")
    expect(tab.card(RATIO).locator("[aria-label=marked]")).to_have_count(3)
    expect(tab.card("Noise scale").locator(".plot")).to_contain_text("Batch size")
    expect(tab.lines(NORMS)).to_have_count(6)
    expect(tab.card(NORMS).locator(".plot .mark[stroke-dasharray]")).to_have_count(3)

    plain = values(tab.table(NORMS), layer="dense_2", statistic="grad_std_norm")
    tab.role("checkbox", "÷ weight norm").check()
    expect(tab.card(NORMS)).to_contain_text("L2 norm / weight norm")
    divided = values(tab.table(NORMS), layer="dense_2", statistic="grad_std_norm / weight_norm")
    weights = [6 * (1 + step / (step + 300)) for step in STEPS[1:]]
    assert divided == pytest.approx(np.divide(plain, weights))


def test_the_snr_view_says_why_there_is_no_floor(tab):
    card = tab.open(runs=["stalled"], view="snr").card(RATIO)
    expect(card).to_contain_text("The floor is 0 where a window is a whole epoch")
    expect(card).not_to_contain_text("Noise floor")


def test_curves_take_presets_any_statistic_and_smoothing(tab):
    tab.open(runs=["a"], view="curves").role("button", "Gradient norms").click()
    expect(tab.lines("Gradient mean norm and Gradient std norm")).to_have_count(6)
    tab.role("checkbox", "A chart for each statistic").check()
    tab.role("combobox", "Add a statistic").select_option("logs/loss")
    tab.role("button", "Remove Gradient mean norm").click()
    expect(tab.frame.locator(".card h2")).to_have_text(["Gradient std norm", "loss"])

    tab.role("slider", "Smoothing").fill("0.6")
    weights = 0.6 ** np.arange(len(STEPS) - 1)[::-1]
    for scale, lift in [("Linear", np.asarray), ("Log", np.log)]:
        tab.role("radiogroup", "Y axis").get_by_label(scale).check()
        rows = tab.table("loss")
        expected = np.average(lift(values(rows)), weights=weights)
        assert lift(values(rows, "smoothed"))[-1] == pytest.approx(expected)


def test_a_log_axis_copes_with_zeros_and_gaps(tab):
    tab.open(runs=["<b>odd"], view="curves", statistics=["<i>mine"], valueScale="log")
    expect(tab.card("<i>mine")).to_contain_text("3 values at or below zero")
    path = tab.lines("<i>mine").locator("path").get_attribute("d")
    assert path.count("M") == 2
    assert "NaN" not in path


def test_runs_share_axes_and_layers_match_by_position(tab):
    title = "Dead units"
    card = tab.open(runs=["a"], view="curves", statistics=["dead_fraction"]).card(title)
    tab.role("checkbox", "b").check()
    expect(card.locator(".plot")).to_have_count(2)
    ticks = tab.ticks(title, "y").all_text_contents()
    assert ticks[: len(ticks) // 2] == ticks[len(ticks) // 2 :]
    assert ticks[-1] == "100%"

    tab.role("radio", "Overlaid").check()
    expect(card.locator(".plot")).to_have_count(1)
    tab.role("button", "Select no layer").click()
    expect(card).to_contain_text("Tick more layers")
    tab.role("checkbox", "dense_1 · dense_8").check()
    expect(tab.lines(title)).to_have_count(2)
    first, second = tab.lines(title).all()
    assert first.get_attribute("stroke") == second.get_attribute("stroke")
    assert first.get_attribute("stroke-dasharray") != second.get_attribute("stroke-dasharray")
    assert {(r["run"], r["layer"]) for r in tab.table(title)} == {
        ("a", "dense_1"),
        ("b", "dense_8"),
    }


def test_hovering_a_layer_highlights_it_everywhere(tab):
    tab.open(runs=["a"], view="information").role("checkbox", "dense_1").hover()
    for title in (PLANE, "I(X;T) over time", "I(T;Y) over time"):
        expect(tab.lines(title).nth(0)).to_have_css("opacity", "0.13")
        expect(tab.lines(title).nth(1)).to_have_css("opacity", "1")
    tab.view("Overview").point("Layers over time", 0.5, 0.1)
    clear = "rgba(0, 0, 0, 0)"
    for rows in (tab.card("Layers").locator(".entry"), tab.frame.locator("tbody tr")):
        expect(rows.nth(0)).not_to_have_css("background-color", clear)
        expect(rows.nth(1)).to_have_css("background-color", clear)


def test_charts_download_as_svg_and_csv_and_names_stay_text(tab):
    tab.open(runs=["<b>odd"])
    for view, title in [("Overview", "Layers over time"), (PLANE, PLANE), ("Gradient SNR", RATIO)]:
        tab.view(view)
        svg = ElementTree.fromstring(tab.download(title, "SVG"))
        texts = {"".join(element.itertext()) for element in svg.findall(".//{*}text")}
        assert {title, "<img src=x onerror=alert(1)>", '$x_1, "層"', "__proto__"} <= texts
        assert svg.findall(".//{*}image") or svg.findall(".//{*}g[@aria-label='line']")
        rows = tab.table(title)
        assert {"'=1+1", '$x_1, "層"'} < {row["layer"] for row in rows}
        expect(tab.frame.locator("img, b b")).to_have_count(0)
    sent = tab.server.get("series", run="<b>odd", statistic="grad_snr")["series"][2]
    assert values(rows, layer="'=1+1") == sent["values"][1:]

    tab.card("Signal-to-noise ratio").get_by_role("button", name="<img").click()
    expect(tab.card("Weights: kernel").locator(".plot")).to_be_visible()
    expect(tab.frame.locator("img")).to_have_count(0)
