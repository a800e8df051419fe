"""A sweep with long names in a narrow window, on a server that stops and starts again."""

import urllib.parse

import pytest
from playwright.sync_api import expect

from tests.browser.tab import Tab
from tests.plugin.logs import dense_names, write_run
from tests.plugin.server import tensorboard

pytestmark = pytest.mark.long

RATES = ["3e-4", "1e-3", "0.01"]
NAMES = [f"imagenet-resnet50_warmup=500_lr={r}_augment=randaug_schedule=cosine_end" for r in RATES]


def write_sweep(root):
    for i, name in enumerate(NAMES):
        hparams = {"seed": 1234567 + i, "data": f"/datasets/imagenet/resized/version-{i}"}
        write_run(root / name, dense_names(2), [0, 100, 200], i).hparams(hparams)


def expect_rates(names):
    """Each name shows its rate, and nothing of it is clipped."""
    expect(names).to_contain_text([f"lr={rate}" for rate in RATES])
    assert names.evaluate_all("all => all.every(name => name.scrollWidth <= name.clientWidth)")


def is_on_top(element):
    """Nothing covers it, and it is not scrolled away."""
    return element.evaluate(
        """element => {
          const { x, y, width, height } = element.getBoundingClientRect();
          return element.contains(document.elementFromPoint(x + width / 2, y + height / 2));
        }"""
    )


def test_a_sweep_stays_readable_when_narrow_and_when_its_server_stops(browser, tmp_path):
    write_sweep(tmp_path)
    with tensorboard(tmp_path) as server:
        for name in NAMES:
            server.wait_for(name, 200)
        tab = Tab(browser, server)
        tab.page.set_viewport_size({"width": 1024, "height": 900})
        tab.open(view="curves", compare="overlay", statistics=["logs/loss"])
        expect_rates(tab.card("Runs").locator(".name > span"))
        expect_rates(tab.card("loss").get_by_role("listitem"))
        tab.point("loss", 0.9, 0.5)
        expect(tab.frame.get_by_role("tooltip")).to_contain_text("lr=1e-3")
        expect_rates(tab.view("Overview").card("Layers over time").locator(".name > span"))

        table = tab.view("Runs").card("Table of runs")
        expect_rates(table.locator(".name > span"))
        assert table.locator(".table").evaluate("box => (box.scrollTo(9999, 0), box.scrollLeft)")
        assert is_on_top(table.locator(".name").first)
        verdicts = table.locator(".verdict").all_text_contents()
        assert tab.errors == []

    # TensorBoard answers its own button by covering the tab.
    tab.reload()
    notice = tab.frame.get_by_role("alert")
    expect(notice).to_contain_text("These are the last numbers it sent")
    assert is_on_top(tab.page.locator("iframe"))
    expect(tab.view("Overview").card("Layers over time").locator("image")).to_have_count(3)
    expect(tab.view("Gradient SNR").card("Noise scale")).to_contain_text("did not answer")
    expect(tab.view("Runs").frame.locator(".verdict")).to_have_text(verdicts)
    tab.view("Gradient SNR")

    with tensorboard(tmp_path, f"--port={urllib.parse.urlsplit(server.url).port}"):
        expect(notice).to_have_count(0)
        expect(tab.card("Noise scale").locator(".plot").first).to_be_visible()
        tab.page.close()
