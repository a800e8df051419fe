import shutil

import pytest

import tb_layerstats as ls
from tests.replay import runs


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    return runs.train(tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="session")
def replay(run):
    return ls.Replay(run.path)


@pytest.fixture
def copy(run, tmp_path):
    """The run's directory, to damage or to train on."""
    return shutil.copytree(run.path, tmp_path / "run")
