"""Starts `tb-layerstats run` as users do."""

import os
import subprocess
import sys
from pathlib import Path

from tests.support import ROOT

PROGRAMS = Path(__file__).with_name("programs")
RUN = [sys.executable, "-m", "tb_layerstats", "run"]


def search_path():
    return os.pathsep.join([str(ROOT), str(PROGRAMS), *filter(None, [os.getenv("PYTHONPATH")])])


def start(arguments, folder, **options):
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    variables = os.environ | {"PYTHONPATH": search_path()}
    variables.pop("PYTHONUNBUFFERED", None)
    arguments = list(map(str, arguments))
    return subprocess.Popen(arguments, cwd=folder, env=variables, text=True, **streams | options)


def finish(arguments, folder, given=""):
    with start(arguments, folder) as process:
        try:
            output, errors = process.communicate(given, timeout=300)
        finally:
            process.kill()
    return subprocess.CompletedProcess(arguments, process.returncode, output, errors)
