"""Each way to install does its job outside the checkout, on a machine with no Node."""

# ruff: noqa: F811
import ast
import email
import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from playwright.sync_api import expect

import tb_layerstats as ls
from tests.browser.tab import Tab, browser  # noqa: F401
from tests.plugin.server import LAUNCHER, tensorboard

pytestmark = pytest.mark.early

ROOT = Path(__file__).parents[1]
BUNDLE = "tb_layerstats/plugin/static/index.js"
MOST_BUNDLE_BYTES = 500_000
FOLDERS = {"full": ".", "slim": "slim"}

JOBS = {
    "full": """
import keras, numpy as np
from importlib.metadata import entry_points
[driver] = entry_points(group="fsspec.specs", name="tensorflow-gfile")
assert driver.load().protocol == driver.name
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(8), keras.layers.Dense(1)])
model.compile("adam", "mse")
x = np.random.default_rng(0).normal(size=(64, 4))
for log_dir in ("logs", "ram://logs"):
    model.fit(x, x[:, 0], epochs=2, verbose=0, callbacks=[ls.LayerStats(log_dir)])
    assert {"grad_snr", "activation_std"} <= set(ls.read(log_dir)["statistic"])
""",
    "slim": f"""
import fsspec, importlib.util, shutil
assert not any(map(importlib.util.find_spec, ["tensorflow", "keras"]))
shutil.copytree({str(ROOT / "tests/fixtures/format-1/train")!r}, "logs/train")
fsspec.filesystem("memory").put("logs", "memory://logs", recursive=True)
assert len(ls.read("memory://logs")["step"]) == len(ls.read("logs")["step"]) > 0
try:
    ls.read("ram://logs")
    raise SystemExit("ram:// needs TensorFlow")
except ValueError as error:
    assert "no driver for ram://logs" in str(error)
""",
}


def run(*command, **options):
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, **options)
    assert done.returncode == 0, done.stdout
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
def built(clone, no_node, tmp_path_factory):
    """Each distribution's sdist, and the wheel that is built from it."""
    found = {}
    for name, source in FOLDERS.items():
        folder = tmp_path_factory.mktemp("dist")
        # An install from git shows that the build's declared requirements are enough.
        build = sys.executable, "-m", "build", "--no-isolation"
        run(*build, "--outdir", folder, clone / source, env=no_node)
        found[name] = {"sdist": next(folder.glob("*.tar.gz")), "wheel": next(folder.glob("*.whl"))}
    return found


def contents(wheel):
    """The package's files, and those that describe it."""
    with zipfile.ZipFile(wheel) as archive:
        package = {name: archive.read(name) for name in archive.namelist()}
    about = {Path(name).name: package.pop(name) for name in list(package) if ".dist-info/" in name}
    return package, about


def requirements(wheel):
    lines = email.message_from_bytes(contents(wheel)[1]["METADATA"]).get_all("Requires-Dist")
    return set(map(Requirement, lines))


def test_the_wheel_is_pure_and_its_bundle_small_and_credited(built):
    assert built["full"]["wheel"].name.endswith(f"-{ls.__version__}-py3-none-any.whl")
    package, _ = contents(built["full"]["wheel"])
    assert len(package[BUNDLE]) < MOST_BUNDLE_BYTES
    assert b"@observablehq/plot" in package[BUNDLE.replace("index.js", "licenses.txt")]
    assert all(name.startswith("tb_layerstats/") for name in package)
    stubs = {path.relative_to(ROOT).as_posix() for path in ROOT.glob("tb_layerstats/**/*.pyi")}
    assert {"tb_layerstats/__init__.pyi"} <= stubs <= set(package)
    assert "tb_layerstats/attach/startup/sitecustomize.py" in package


def test_slim_differs_only_in_its_name_and_its_requirements(built):
    full, slim = (built[name]["wheel"] for name in FOLDERS)
    assert contents(slim)[0] == contents(full)[0]

    def described(wheel):
        about = contents(wheel)[1]
        own = (b"Name:", b"Requires-Dist:", b"Provides-Extra:")
        lines = [line for line in about["METADATA"].splitlines() if not line.startswith(own)]
        return lines, about["entry_points.txt"]

    assert described(slim) == described(full)
    assert requirements(slim) < requirements(full)
    dropped = requirements(full) - requirements(slim)
    assert {each.name for each in dropped if not each.marker} == {"tensorflow", "keras"}
    tables = [(ROOT / folder / "pyproject.toml").read_text() for folder in FOLDERS.values()]
    assert len({text.partition("[project]")[0] for text in tables}) == 1  # They build alike.


def test_all_that_is_imported_is_declared(built):
    imported = set()
    for path in ROOT.glob("tb_layerstats/**/*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    users_own = {"torch", "jax", "lightning", "transformers"}
    users_own.add("typing_extensions")  # PyTorch requires it.
    declared = {
        canonicalize_name(each.name)
        for each in requirements(built["full"]["wheel"])
        if not str(each.marker).endswith(('"test"', '"lint"'))
    }
    providers = packages_distributions()
    assert not [
        name
        for name in imported - sys.stdlib_module_names - users_own - {"tb_layerstats"}
        if not declared & set(map(canonicalize_name, providers.get(name, [name])))
    ]


def assert_it_works(name, environment, folder, variables, browser):
    """Trains, or copies logs where there is no framework. Then reads them in every way."""
    options, scripts = {"cwd": folder, "env": variables}, environment / "bin"
    job = f"import tb_layerstats as ls\n{JOBS[name]}\nprint(ls.__file__)"
    said = run(scripts / "python", "-c", job, stderr=subprocess.STDOUT, **options)
    assert str(environment) in said.splitlines()[-1]
    assert not re.search(r"tb_layerstats: (?!Recorded )", said), said
    run(scripts / "tb-layerstats", "report", "logs", "-o", "report.html", **options)
    assert "<img" in (folder / "report.html").read_text()
    run(scripts / "tb-layerstats", "export", "logs", "-o", "logs.h5", **options)
    with tensorboard(folder / "logs", command=[scripts / "tensorboard"], env=variables) as server:
        server.wait_for("train", int(ls.read(folder / "logs")["step"].max()))
        tab = Tab(browser, server)
        expect(tab.card("Layers over time").locator("image")).to_be_visible()
        assert tab.errors == []
        tab.page.close()


WAYS = [
    pytest.param(name, way, marks=[] if (name, way) == ("full", "git") else pytest.mark.long)
    for name in FOLDERS
    for way in ("folder", "git", "wheel", "sdist")
]


@pytest.mark.parametrize(("name", "way"), WAYS)
def test_an_install_does_its_job(name, way, clone, built, no_node, browser, tmp_path):
    environment = tmp_path / "venv"
    venv.create(environment, symlinks=True)
    install = [sys.executable, "-m", "pip", "--python", environment, "install", "--no-compile"]
    if name == "full":  # TensorFlow takes minutes to install, so this environment's is borrowed.
        packages = sysconfig.get_path("purelib", vars={"base": environment})
        Path(packages, "borrowed.pth").write_text("\n".join(site.getsitepackages()))
        install += ["--no-deps", "--ignore-installed"]
    if way == "folder":
        run("git", "clone", clone, tmp_path / "checkout")
    sources = {
        "folder": tmp_path / "checkout" / FOLDERS[name],
        "git": f"git+{clone.as_uri()}" + ("#subdirectory=slim" if name == "slim" else ""),
    }
    # Only a build from the repository may need npm's registry.
    offline = {"NPM_CONFIG_OFFLINE": "true", "NPM_CONFIG_CACHE": str(tmp_path)}
    variables = no_node if way in sources else no_node | offline
    run(*install, (sources | built[name])[way], env=variables, cwd=tmp_path)
    shutil.rmtree(tmp_path / "checkout", ignore_errors=True)
    if name == "full":
        (environment / "bin/tensorboard").write_text(f"#!{environment}/bin/python\n{LAUNCHER}")
        (environment / "bin/tensorboard").chmod(0o755)
    assert_it_works(name, environment, tmp_path, no_node, browser)


@pytest.mark.ranges
@pytest.mark.parametrize(
    ("name", "python", "choice"),
    [
        *[(name, "3.10", "--resolution=lowest-direct") for name in FOLDERS],
        *[(name, "3.13", "--resolution=highest") for name in FOLDERS],
        *[("full", "3.12", f"tensorflow==2.{minor}.*") for minor in range(18, 22)],
        *[("slim", "3.12", f"tensorboard==2.{minor}.*") for minor in range(18, 22)],
        ("slim", "3.13", "tensorboard<2.21"),
    ],
)
def test_the_declared_ranges_work_in_a_fresh_environment(
    name,
    python,
    choice,
    built,
    no_node,
    browser,
    tmp_path,
):
    uv, environment, wheel = [sys.executable, "-m", "uv"], tmp_path / "venv", built[name]["wheel"]
    run(*uv, "venv", "--no-project", "--python", python, environment)
    # They are named so that uv counts them as direct, and takes the lowest of each.
    direct = [str(each) for each in requirements(wheel) if "extra" not in str(each.marker)]
    run(*uv, "pip", "install", "--python", environment, wheel, *direct, choice)
    assert_it_works(name, environment, tmp_path, no_node, browser)
    shutil.rmtree(environment)
