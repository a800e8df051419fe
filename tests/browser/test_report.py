"""The report inside another page, and a damaged log in the tab."""

import io

import pytest
from PIL import Image
from playwright.sync_api import expect

import tb_layerstats as ls
from tests.browser.tab import Tab
from tests.diagnosis.synthetic import Run
from tests.plugin.server import LOADERS, tensorboard
from tests.plugin.test_damage import HARMS, THREE, write
from tests.reporting.test_command import only

OWN = "<h1>a</h1><p class='card error'>b<table><tr><td>c</table><a href='#'>d</a><img><figure>"
RUINOUS = """<style>
.host.output :is(p, h3, td, li, div, summary) { font-size: 40px; color: lime; text-align: right }
.host.output :is(img, article) { float: left; max-width: 9px; margin: 3em; background: red }
</style>"""
STYLES = """(selector) => [...document.querySelectorAll(selector)].map((element) => {
  const style = getComputedStyle(element);
  return [...style].map((name) => style.getPropertyValue(name)).join();
})"""
THEMES = [
    ("", "light", False),
    ("", "dark", True),
    ("<body data-jp-theme-light='false'>", "light", True),
    ("<body data-jp-theme-light='true'>", "dark", False),
    ("<body class='vscode-dark'>", "light", True),
    ("<body class='vscode-light'>", "dark", False),
    ("<body class='vscode-high-contrast vscode-high-contrast-light'>", "dark", False),
    ("<html theme='dark'>", "light", True),
]


@pytest.mark.long
def test_the_report_keeps_to_itself_and_follows_the_theme(browser, tmp_path):
    run = only(Run(), "dead_fraction").set("b", "output", dead_fraction=1)
    shown = ls.report(run.write(tmp_path))._repr_html_()
    with browser.new_page() as page:

        def styles(before, report, selector):
            own = f"<div id='own'>{OWN}</div>"
            page.set_content(f"<!doctype html>{before}{own}<main class='host output'>{report}")
            return page.evaluate(STYLES, selector)

        assert styles("", "", "#own *") == styles("", shown, "#own *")
        assert styles("", shown, "main *") == styles(RUINOUS, shown, "main *")
        for host, system, is_dark in THEMES:
            page.emulate_media(color_scheme=system)
            page.set_content(f"<!doctype html>{host}{shown}")
            for selector in "article img", "article":
                shot = Image.open(io.BytesIO(page.locator(selector).screenshot())).convert("L")
                assert max(shot.getcolors())[1] == (0x30 if is_dark else 0xFF), (host, system)


@pytest.mark.long
def test_the_tab_says_that_a_log_is_damaged(browser, tmp_path):
    HARMS["length"][1](write(tmp_path / "harmed", THREE))
    with tensorboard(tmp_path, LOADERS["rust"]) as server:
        server.wait_for("harmed", 110)
        tab = Tab(browser, server)
        with tab.page:
            findings = tab.role("region", "Findings")
            expect(findings).to_contain_text("The log is damaged. Nothing was found in what could")
            expect(findings).not_to_contain_text("No findings")
            tab.view("Runs")
            expect(tab.frame.locator("td.verdict")).to_contain_text("The log is damaged")
