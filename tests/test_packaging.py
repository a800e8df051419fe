"""Each way to install gives a working tab outside the checkout, on a machine with no Node."""

import os
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.browser.tab import Tab, browser  # noqa: F401
from tests.plugin.logs import dense_names, write_run
from tests.plugin.server import LAUNCHER, tensorboard

ROOT = Path(__file__).parents[1]
BUNDLE = "tb_layerstats/plugin/static/index.js"
MOST_BUNDLE_BYTES = 450_000


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A repository of what git would commit from this working tree."""
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    folder = tmp_path_factory.mktemp("clone")
    names = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in filter(lambda name: (ROOT / name).is_file(), names.split("\0")):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "."]):
        run("git", *arguments, cwd=folder)
    assert not (folder / BUNDLE).exists()
    return folder


@pytest.fixture(scope="module")
def no_node(tmp_path_factory):
    """Environment variables whose PATH holds git and little else."""
    tools = tmp_path_factory.mktemp("bin")
    for name in ("git", "sh", "uname"):
        (tools / name).symlink_to(shutil.which(name))
    return os.environ | {"PATH": str(tools), "PYTHONPATH": ""}


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """A new environment that borrows this one's libraries, but not its editable tb_layerstats."""
    folder = tmp_path_factory.mktemp("venv")
    venv.create(folder, with_pip=True, symlinks=True)
    packages = sysconfig.get_path("purelib", vars={"base": folder})
    Path(packages, "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    return folder / "bin" / "python"


@pytest.fixture(scope="module")
def dist(clone, no_node, tmp_path_factory):
    """An sdist, and the wheel that is built from it."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, clone, env=no_node)
    return {"sdist": next(folder.glob("*.tar.gz")), "wheel": next(folder.glob("*.whl"))}


def test_the_wheel_is_pure_and_its_bundle_small_and_credited(dist):
    assert dist["wheel"].name.endswith("-py3-none-any.whl")
    with zipfile.ZipFile(dist["wheel"]) as wheel:
        assert wheel.getinfo(BUNDLE).file_size < MOST_BUNDLE_BYTES
        assert b"@observablehq/plot" in wheel.read(BUNDLE.replace("index.js", "licenses.txt"))
        assert not [name for name in wheel.namelist() if not name.startswith("tb_layerstats")]


@pytest.mark.parametrize("way", ["wheel", "sdist", "git"])
def test_an_install_gives_a_working_tab(way, clone, dist, python, no_node, browser, tmp_path):  # noqa: F811
    source = dist.get(way, f"git+{clone.as_uri()}")
    # Only a build from git may need npm's registry.
    npm = {} if way == "git" else {"NPM_CONFIG_OFFLINE": "true", "NPM_CONFIG_CACHE": str(tmp_path)}
    install = [python, "-m", "pip", "install", "--no-deps", "--force-reinstall", "--no-compile"]
    run(*install, source, env=no_node | npm, cwd=tmp_path)
    code = "import tb_layerstats; print(tb_layerstats.__file__)"
    assert run(python, "-c", code, env=no_node, cwd=tmp_path).startswith(str(python.parents[1]))

    write_run(tmp_path / "logs", dense_names(2), [0, 100])
    with tensorboard(tmp_path / "logs", command=[python, "-c", LAUNCHER], env=no_node) as server:
        server.wait_for(".", 100)
        tab = Tab(browser, server)
        expect(tab.card("Layers over time").locator("image")).to_be_visible()
        assert tab.errors == []
        tab.page.close()
