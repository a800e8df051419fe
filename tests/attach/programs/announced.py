"""Tells the session of runs as a framework's side does, so that no framework has to load."""

import shutil
from pathlib import Path

from tb_layerstats.attach.process import ProcessSession

LOG = Path(__file__).parents[2] / "fixtures/format-1"


def begin(is_chief=True):
    """Gives a run that has begun, with a real log."""
    run = ProcessSession.of_command().new_run(is_chief)
    run.begin()
    if is_chief:
        shutil.copytree(LOG, run.directory, dirs_exist_ok=True)
    return run
