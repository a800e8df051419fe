import base64
import io

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.browser.runs import BIG, STEPS

HEAT = "Layers over time"


def names(tab):
    return tab.card("Layer table").locator("tbody .name")


def heat_pixels(tab):
    """RGB, with a row for each layer."""
    address = tab.card(HEAT).locator("image").get_attribute("href")
    return np.array(Image.open(io.BytesIO(base64.b64decode(address.split(",")[1]))))[..., :3]


def test_a_finding_leads_to_its_evidence(tab):
    (finding,) = tab.server.get("findings", run="b")
    findings = tab.open(runs=["a", "b"]).card("Findings")
    expect(findings).to_contain_text("Dead units in dense_8")
    expect(findings).to_contain_text(finding["advice"])
    expect(findings.locator(".source")).to_have_text("<b>net.py:13")
    expect(findings).to_contain_text("These rules were not checked in b:")
    expect(findings).to_contain_text("No findings in a. These rules were not checked:")
    expect(findings).to_contain_text("Training diverged, Spike: The run has no trace.")
    tab.role("button", "Show evidence").click()
    expect(tab.role("heading", "dense_1 · dense_8")).to_be_visible()
    tab.expect_time(finding["step"])
    expect(tab.card("Evidence: Dead units").locator("[aria-label=marked]")).to_have_count(1)


def test_a_loss_that_is_not_finite_shows_as_such(tab):
    expect(tab.open(runs=["blown"]).frame.locator(".losses")).to_have_text("lossNaN/Inf")
    tab.role("button", "Show evidence").click()
    expect(tab.lines("Non-finite weights")).to_have_count(2)
    expect(tab.card("loss")).to_contain_text("NaN or infinite at 1 measurement, first at step 100.")
    tab.view("Layer").role("radio", "At the cursor").check()
    expect(tab.card("Weights: kernel")).to_contain_text("All values are NaN")
    expect(tab.card("Weights: kernel").locator(".bar")).to_have_count(0)


def test_the_heat_map_shows_any_statistic_and_opens_a_layer(tab):
    tab.open(runs=["b"]).role("combobox", "Heat map statistic").select_option("dead_fraction")
    expect(tab.card(HEAT)).to_contain_text("100%")
    brightness = heat_pixels(tab)[:, -2, 1]
    assert brightness[1] < brightness[2] < brightness[0]  # all, 9% and 3% of the units are dead
    tab.point(HEAT, 0.999, 0.4)
    expect(tab.frame.get_by_role("tooltip")).to_contain_text("epoch 20dense_8/output100%")
    tab.page.mouse.down()
    tab.page.mouse.up()
    expect(tab.role("heading", "dense_8")).to_be_visible()


def test_the_heat_map_tells_zero_from_small_and_from_absent(tab):
    card = tab.open(runs=["stalled"], heat="grad_norm").card(HEAT)

    def swatch(label):
        fill = card.get_by_role("listitem").filter(has_text=label).locator("rect")
        return list(bytes.fromhex(fill.get_attribute("fill")[1:]))

    expect(card.locator(".plot")).to_contain_text("no gradient")
    stalled, healthy, _ = heat_pixels(tab).tolist()
    assert (stalled[0], stalled[-1]) == (swatch("No value"), swatch("Zero"))
    assert swatch("Zero") not in healthy


def test_the_heat_map_shows_nothing_before_it_was_seen(tab):
    row = heat_pixels(tab.open(runs=["spiky"], heat="weight_norm"))[0]
    changes = np.flatnonzero(np.diff(row.astype(int), axis=0).any(axis=1)) + 1
    assert changes / (len(row) - 14) * 1200 == pytest.approx([100, 1000], abs=2)


def test_a_spike_on_the_slider_or_in_a_finding_opens_the_steps_around_it(tab):
    tab.open(runs=["a", "spiky"]).role("button", "Spike at step 701 of spiky").click()
    losses = [row for row in tab.settle().table("Every step") if row["statistic"] == "loss"]
    assert [row["step"] for row in losses if float(row["value"]) > 1] == ["701", "702", "703"]
    assert len(losses) < 100
    tab.point("Layers by step", 0.07 + 0.92 * (702.5 - int(losses[0]["step"])) / len(losses), 0.4)
    expect(tab.frame.get_by_role("tooltip")).to_contain_text("dense_1100÷ usual50")
    tab.role("button", "Whole run").click()
    expect(tab.ticks("Every step", "x").last).to_have_text("2,000")
    tab.view("Overview").role("button", "Show evidence").click()
    expect(tab.role("button", "Spike at step 701")).to_have_attribute("aria-pressed", "true")


def test_the_table_sorts_and_follows_the_slider_and_the_tensor(tab):
    tab.open(runs=["a"])
    expect(names(tab)).to_have_text(["dense", "dense_1", "dense_2"])
    expect(tab.frame.locator(".sparkline .now")).to_have_count(3 * 6)
    tab.role("button", "Weight norm").click()
    expect(names(tab)).to_have_text(["dense_2", "dense_1", "dense"])
    cell = tab.card("Layer table").locator("tbody td").nth(1)
    expect(cell).to_have_text(f"{6 * (1 + 2000 / 2300):.3g}")
    tab.slider.press("Home")
    expect(cell).to_have_text("6")
    tab.role("combobox", "Tensor").select_option("bias")
    expect(cell).to_have_text("0.5")


def test_a_layer_shows_its_distributions_and_curves(tab):
    tab.open(runs=["a"]).card("Layer table").get_by_title("Open dense_1").click()
    for title in ("Weights: kernel", "Gradients: kernel", "Activations"):
        expect(tab.card(title).locator("[aria-label=area]")).to_have_count(4)
    expect(tab.lines("Update ratio")).to_have_count(2)
    last = tab.table("Weights: kernel")[-1]
    values = np.random.default_rng(STEPS[-1]).normal(0, 3, 500)
    assert (float(last["min"]), float(last["max"])) == (values.min(), values.max())

    tab.role("radio", "At the cursor").check()
    tab.slider.press("Home")
    expect(tab.card("Weights: kernel").locator(".bar")).to_have_count(30)
    expect(tab.card("Gradients: kernel").locator(".bar")).to_have_count(0)
    tab.role("button", "Next layer").click()
    expect(tab.role("heading", "dense_2")).to_be_visible()


def test_a_big_model_folds_filters_and_draws_a_readable_few(tab):
    tab.open(runs=["big"])
    expect(names(tab)).to_have_text([f"net/block{i}" for i in range(20)])
    labels = tab.card(HEAT).locator(".plot text").filter(has_text="net/")
    expect(labels).to_have_text([f"net/block{i} ▸" for i in range(30)])
    norms = {row["layer"]: float(row["grad_norm"]) for row in tab.table("the layer table")}
    assert list(norms) == BIG
    expect(tab.card(HEAT).locator(".extremes .name").first).to_have_text(min(norms, key=norms.get))
    tab.role("button", "Gradient norm").click()
    expect(names(tab)).to_have_text(sorted(norms, key=norms.get, reverse=True)[:20])
    tab.role("button", "Layer").click()

    tab.role("combobox", "Follow a part").select_option("net/block*_conv3")
    expect(labels).to_have_text(BIG[3::10])
    tab.role("searchbox", "Filter layers").fill("")
    tab.role("button", "Layers of net/block0").click()
    expect(names(tab).nth(1)).to_have_text(BIG[0])
    tab.role("switch", "Fold by block").click()
    tab.role("button", "Next page").click()
    expect(names(tab)).to_have_text(BIG[20:40])

    tab.view("Curves")
    legend = tab.card("Gradient norm").get_by_role("list", name="Legend").get_by_role("button")
    expect(legend).to_have_count(8)
    expect(legend).to_contain_text([BIG[0], BIG[-1]])
    tab.role("searchbox", "Filter layers").fill("block2._conv0")
    expect(legend).to_have_text(BIG[200::10])
    tab.role("searchbox", "Filter layers").fill("(")
    expect(tab.card("Layers")).to_contain_text("No layer matches")
