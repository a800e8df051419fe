"""Takes the manual's pictures of the tab and the report: `python -m docs.make_pictures`.

It needs the environment of `make test`. Runs are trained once, into runs/pictures/.
"""

import argparse
import contextlib
import functools
import io
import os
from pathlib import Path
from types import SimpleNamespace

from PIL import Image
from playwright.sync_api import sync_playwright

import tb_layerstats as ls
from docs.lessons import DOCS
from tb_layerstats import cli
from tests.browser.chromium import find_chromium
from tests.browser.tab import Tab
from tests.plugin.server import tensorboard

WIDTH, SCALE = 1440, 1.25  # In a narrower window, TensorBoard hides our tab behind an arrow.


def save(page, name, height):
    page.set_viewport_size({"width": WIDTH, "height": height})
    page.mouse.move(0, 0)
    page.wait_for_timeout(700)  # Charts are drawn anew for the new size.
    picture = Image.open(io.BytesIO(page.screenshot())).convert("RGB")
    picture = picture.quantize(256, Image.Quantize.FASTOCTREE, dither=Image.Dither.NONE)
    picture.save(DOCS / "images" / f"{name}.png", optimize=True)


@contextlib.contextmanager
def tab_on(browser, logdir):
    table = ls.read(logdir, statistics="weight_norm")
    with tensorboard(Path(logdir).absolute()) as server:
        for run in set(table["run"]):
            server.wait_for(run, table["step"][table["run"] == run].max())
        tab = Tab(browser, server)
        yield tab
        tab.page.close()


def show_evidence(tab):
    tab.role("button", "Show evidence").first.click()
    tab.settle()


def tutorial(browser, framework):
    with tab_on(browser, "runs") as tab:
        sick = "sick/train" if framework == "keras" else "sick"
        show_evidence(tab.open(view="overview", runs=[sick]))
        save(tab.page, f"{framework}-evidence", 570)
        save(tab.open(view="runs").page, f"{framework}-runs", 350)


def demo(browser):
    with tab_on(browser, "runs") as tab:
        tab.open(view="overview", runs=["too_fast/train"], heat="dead_fraction")
        save(tab.page, "dashboard-overview", 660)
        tab.open(view="information", runs=["relu/train", "tanh/train"])
        save(tab.page, "dashboard", 720)
        tab.open(view="snr", runs=["tanh/train"], timeScale="log")
        save(tab.page, "dashboard-snr", 640)


def sweep(browser):
    with tab_on(browser, "runs") as tab:
        save(tab.open(view="runs").page, "dashboard-runs", 600)
    cli.main(["report", "runs", "-o", "report.html"])
    page = browser.new_page()
    page.goto(Path("report.html").absolute().as_uri())
    save(page, "report", 860)


def corrupt(browser):
    with tab_on(browser, "runs") as tab:
        show_evidence(tab.open(view="overview"))
        save(tab.page, "dashboard-steps", 1180)


def blocks(browser):
    with tab_on(browser, "runs") as tab:
        tab.open(view="overview", runs=["today"], baseline="yesterday", heat="weight_norm")
        save(tab.page, "dashboard-baseline", 1000)
        save(tab.open(view="overview", runs=["today"]).page, "dashboard-blocks", 1300)


SCENES = {
    "keras": functools.partial(tutorial, framework="keras"),
    "pytorch": functools.partial(tutorial, framework="pytorch"),
    "demo": demo,
    "sweep": sweep,
    "corrupt": corrupt,
    "blocks": blocks,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--logdir", type=Path, default=Path("runs/pictures"))
    parser.add_argument("--scenes", nargs="+", choices=SCENES, default=SCENES)
    args = parser.parse_args()
    folders = {name: args.logdir.absolute() / name for name in args.scenes}
    for name, folder in folders.items():
        if not (folder / "runs").exists():
            from docs.picture_runs import TRAININGS

            folder.mkdir(parents=True, exist_ok=True)
            os.chdir(DOCS.parent)  # Findings name their files relative to it.
            TRAININGS[name](folder / "runs")

    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=find_chromium(playwright))
        new_page = functools.partial(chromium.new_page, device_scale_factor=SCALE)
        for name, folder in folders.items():
            os.chdir(folder)
            SCENES[name](SimpleNamespace(new_page=new_page))


if __name__ == "__main__":
    main()
