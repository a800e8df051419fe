import pytest

from tb_layerstats.storage.metadata import RECORD_TAG
from tests.browser.runs import BIG, ODD_NAMES, SOURCES, STEPS, blow_up, fade, odd, sicken, stall
from tests.browser.tab import Tab, browser  # noqa: F401
from tests.plugin.logs import Log, dense_names, make_record, write_run, write_spike
from tests.plugin.server import LOADERS, eventually, tensorboard

SETUPS = {
    "rust": [LOADERS["rust"]],
    "python-with-prefix": [LOADERS["python"], "--path_prefix=/some/prefix"],
}


@pytest.fixture(
    scope="session", params=["rust", pytest.param("python-with-prefix", marks=pytest.mark.long)]
)
def served(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("logs")
    write_run(root / "a", dense_names(3), STEPS, histograms=True).hparams({"<u>width": 64})
    write_run(
        root / "b", dense_names(3, first=7), STEPS, 1, sicken, histograms=True, sources=SOURCES
    )
    Log(root / "b/1234.5").hparams({"<u>width": 8})
    write_run(root / "faint", dense_names(3), STEPS, change=fade(1e-6))
    write_run(root / "fainter", dense_names(3), STEPS[:5], change=fade(1e-9))
    write_run(root / "big", BIG, STEPS[:4])
    moment = {"notes": ("Pass a larger probe_size=.",), "fixed_weights": True}
    write_run(root / "<b>odd", ODD_NAMES, STEPS, change=odd, histograms=True, **moment)
    blown = write_run(root / "blown", dense_names(2), STEPS[:3], histograms=True)
    blown.record(make_record(100, dense_names(2), change=blow_up))
    write_run(root / "stalled", dense_names(3), [0, 100, 200], change=stall, population=100)
    write_spike(
        write_run(root / "spiky", dense_names(3), [0, 100, 1000]), dense_names(3), 1200, 701
    )
    write_run(root / "young", dense_names(2), [0], epoch_length=0)
    write_run(root / "ruined", [], []).tensor(0, RECORD_TAG, b"not a record")
    with tensorboard(root, *SETUPS[request.param]) as server:
        for run in ("a", "b", "faint", "<b>odd"):
            server.wait_for(run, STEPS[-1])
        server.wait_for("big", STEPS[3])
        server.wait_for("young", 0)
        server.wait_for("blown", 100)
        server.wait_for("stalled", 200)
        eventually(lambda: server.fetch("trace", run="spiky")[1].count("1200"))
        yield root, server


@pytest.fixture(scope="session")
def shared_tab(browser, served):  # noqa: F811
    tab = Tab(browser, served[1])
    yield tab
    tab.page.close()


@pytest.fixture
def tab(shared_tab):
    """Any error in the browser's console fails the test."""
    yield shared_tab
    errors, shared_tab.errors = shared_tab.errors, []
    assert errors == []
