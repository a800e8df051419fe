import re

from playwright.sync_api import expect

from tests.browser.runs import STEPS
from tests.browser.tab import Tab
from tests.plugin.logs import Log, dense_names, make_record, write_run
from tests.plugin.server import eventually, tensorboard

CURVE = "Gradient norm"


def test_one_slider_by_keys_pointer_and_play(tab):
    tab.open(runs=["a"], view="curves").expect_time(2000)
    for key, step in [("ArrowLeft", 1900), ("PageDown", 900), ("Home", 0), ("ArrowRight", 32)]:
        tab.slider.press(key)
        tab.expect_time(step)
    expect(tab.frame.locator(".losses")).to_have_text(f"loss{2.3 * (1.02 - 32 / 332):.3g}")
    tab.role("checkbox", "dense").press("ArrowRight")  # from anywhere
    tab.view("Gradient SNR").expect_time(64)
    expect(tab.frame.locator(".cursor")).to_have_count(3)

    tab.slider.click()
    tab.expect_time(1000)
    tab.role("radio", "Epoch").check()
    tab.expect_time(10)
    expect(tab.card("Noise scale").locator(".plot")).to_contain_text("Epoch")
    tab.role("radio", "Log").check()
    tab.slider.click()
    tab.expect_time(2)

    tab.slider.press("End")
    tab.slider.press("ArrowLeft")
    tab.slider.press("ArrowLeft")
    tab.expect_time(18)
    tab.role("button", "Play").click()
    tab.expect_time(20)
    expect(tab.role("button", "Play")).to_be_visible()


def test_the_keyboard_zooms(tab):
    tab.open(runs=["a"], view="curves").slider.press("+")
    expect(tab.ticks(CURVE, "x").first).to_have_text("1k")
    tab.slider.press("-")
    expect(tab.ticks(CURVE, "x").first).to_have_text("0")


def test_the_keyboard_reads_a_chart_and_opens_a_row(tab):
    tab.open(runs=["a"]).role("button", "Download Layers over time as CSV").press("Tab")
    tab.page.keyboard.press("ArrowDown")
    expect(tab.frame.get_by_role("tooltip")).to_contain_text("Step 1,000 · epoch 10dense_2/kernel")
    tab.page.keyboard.press("Enter")
    expect(tab.role("heading", "dense_2")).to_be_visible()


def test_the_url_holds_the_state(tab):
    tab.open(runs=["a"]).view("Curves").role("checkbox", "dense").uncheck()
    tab.drag(CURVE, (0.3, 0.5), (0.6, 0.5))
    tab.slider.press("PageDown")
    expect(tab.page).to_have_url(re.compile("layerstats.time=1000"))
    zoomed = tab.ticks(CURVE, "x").all_text_contents()
    assert "0" not in zoomed

    tab.page.reload()
    expect(tab.ticks(CURVE, "x")).to_have_text(zoomed)
    expect(tab.lines(CURVE)).to_have_count(2)
    tab.expect_time(1000)
    tab.page.goto(f"{tab.server.url}#layerstats&p.layerstats.view=snr")  # a pasted link
    expect(tab.role("tab", "Gradient SNR")).to_have_attribute("aria-selected", "true")


def test_a_garbled_url_falls_back_to_the_defaults(tab):
    tab.open(view="?", runs='["a", "gone"]', zoom="[1,", time="x", layers='["gone"]', sort="?")
    tab.expect_time(2000)
    expect(tab.view("Curves").lines(CURVE)).to_have_count(3)


def test_a_live_run_keeps_the_selection_and_the_zoom(tab, served):
    root, server = served
    log = write_run(root / "live", dense_names(3), STEPS)
    server.wait_for("live", 2000)
    tab.open(runs=["live"], view="curves", layers=["dense@1"], zoom=[500, 1500])
    ticks = tab.ticks(CURVE, "x").all_text_contents()

    asked = []
    tab.page.on("request", listener := lambda request: asked.append(request.url))
    tab.page.locator("iframe").evaluate("frame => frame.reload()")
    tab.page.remove_listener("request", listener)
    routes = {
        re.split(r"[/?]", url.split("layerstats/")[1])[0] for url in asked if "rstats/" in url
    }
    assert routes == {"runs", "run"}

    log.record(make_record(2100, dense_names(3)))
    server.wait_for("live", 2100)
    tab.reload()
    tab.expect_time(2100)
    expect(tab.lines(CURVE)).to_have_count(1)
    expect(tab.ticks(CURVE, "x")).to_have_text(ticks)
    assert tab.table(CURVE)[-1]["step"] == "2100"


def test_dark_mode_follows_tensorboard(tab):
    line = tab.open(runs=["a"], view="curves").lines(CURVE).last

    def choose(theme):
        tab.page.locator("app-header-dark-mode-toggle button").click()
        tab.page.get_by_role("menuitem", name=theme).click()

    choose("Dark")
    expect(tab.frame.locator("body")).to_have_css("background-color", "rgb(48, 48, 48)")
    expect(line).to_have_attribute("stroke", "#fde725")
    choose("Light")
    expect(line).to_have_attribute("stroke", "#9bd93c")


def test_every_control_has_a_name_and_the_tabs_take_keys(tab):
    tab.open(runs=["a", "b"]).role("tab", "Overview").focus()
    for view in [
        "Task",
        "Steps",
        "Information plane",
        "Gradient SNR",
        "Curves",
        "Layer",
        "Runs",
        "Overview",
    ]:
        tab.page.keyboard.press("ArrowRight")
        expect(tab.role("tab", view)).to_be_focused()
        outline = tab.settle().frame.locator("body").aria_snapshot()
        controls = re.findall(
            r"- '?(?:button|checkbox|switch|radio|combobox|slider|searchbox)\b.*", outline
        )
        assert len(controls) > 15
        assert [control for control in controls if '"' not in control] == []
    tab.expect_time(2000)


def test_runs_with_little_or_nothing_to_show(tab):
    panel = tab.open(runs=["ruined"]).frame.get_by_role("tabpanel")
    expect(panel).to_contain_text("Skipped 1 damaged record.")
    expect(panel).to_contain_text("no readable measurement")
    tab.role("checkbox", "young").check()
    expect(tab.card("Layers over time").locator("image")).to_be_visible()
    expect(panel).to_contain_text("Skipped 1 damaged record.")
    expect(tab.role("radio", "Epoch")).to_be_disabled()
    expect(tab.view("Gradient SNR").frame.get_by_role("tabpanel")).to_contain_text("No gradient")
    expect(tab.view("Layer").frame.get_by_role("tabpanel")).to_contain_text("No histograms")
    tab.role("button", "Select no run").click()
    expect(panel).to_contain_text("No run is selected.")


def test_from_an_empty_directory_to_data_to_a_stopped_server(browser, tmp_path):
    with tensorboard(tmp_path) as server:
        tabs = [Tab(browser, server) for _ in range(2)]
        expect(tabs[0].frame.locator("ins")).to_contain_text('tb_layerstats.LayerStats("runs/a")')
        expect(tabs[0].frame.locator(".page")).to_contain_text(f"{tmp_path} holds no event files")
        Log(tmp_path / "stock").histogram(0, "weight", "dense", "kernel", [1.0, 2.0])
        eventually(lambda: tabs[0].page.request.get(f"{server.url}data/runs").json())
        tabs[0].role("button", "Try again").click()
        expect(tabs[0].frame.locator(".page")).to_contain_text("1 run of TensorBoard logs, but no")
        write_run(tmp_path / "new", dense_names(2), STEPS)
        server.wait_for("new", 2000)
        for tab in tabs:
            tab.role("button", "Try again").click()
        for tab in tabs:
            expect(tab.card("Layer table").locator("tbody tr")).to_have_count(2)
            assert tab.errors == []
    tab.role("tab", "Gradient SNR").click()
    expect(tab.card("Noise scale").get_by_role("alert")).to_contain_text("did not answer")
    tab.card("Noise scale").get_by_role("button", name="Try again").click()
    expect(tab.frame.get_by_role("alert").first).to_contain_text("the last numbers it sent")
    for tab in tabs:
        tab.page.close()
