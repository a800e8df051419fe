"""A real `tensorboard` process."""

import contextlib
import json
import re
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

LOADERS = {"rust": "--load_fast=true", "python": "--load_fast=false"}
PATIENCE_SECONDS = 120

# TensorBoard imports TensorFlow if it can, which takes most of its start. This marker module is
# its own switch against that.
LAUNCHER = """
import sys, tensorboard.compat
tensorboard.compat.notf = sys.modules["tensorboard.compat.notf"] = sys
from tensorboard.main import run_main
run_main()
"""


def eventually(check):
    """The first true result of `check`: TensorBoard reads in the background."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := check()):
        assert time.monotonic() < deadline, "TensorBoard never reached the expected state"
        time.sleep(0.1)
    return result


class Server:
    def __init__(self, url):
        self.url = url

    def fetch(self, route, **query):
        """The status and the text of one of the plugin's routes."""
        address = f"{self.url}data/plugin/layerstats/{route}?{urllib.parse.urlencode(query, True)}"
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(address) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            with error:
                return error.code, error.read().decode()

    def get(self, route, **query):
        status, text = self.fetch(route, **query)
        assert status == 200, text
        return json.loads(text)

    def wait_for(self, run, step):
        """Until the run's last readable record is the one of `step`."""
        eventually(lambda: run in self.get("runs"))
        eventually(lambda: self.get("run", run=run)["steps"][-1:] == [step])


@contextlib.contextmanager
def tensorboard(logdir, *flags, command=(sys.executable, "-c", LAUNCHER), **options):
    arguments = [f"--logdir={logdir}", "--host=127.0.0.1", "--port=0", "--reload_interval=1"]
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w") as log:
        process = subprocess.Popen(
            [*command, *arguments, *flags], stdout=log, stderr=log, cwd=folder, **options
        )

        def address():
            output = Path(log.name).read_text()
            assert process.poll() is None, output
            return re.search(r"at (http://\S+) \(Press", output)

        try:
            yield Server(eventually(address)[1])
        finally:
            process.terminate()
            process.wait()
