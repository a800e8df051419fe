"""What all processes of one command have in common, and how a child inherits it."""

import json
import os
import re
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

LEDGER = "TB_LAYERSTATS_LEDGER"
"""The variable with the ledger's folder. `sitecustomize` does nothing without it."""
_SETTINGS = "TB_LAYERSTATS_SETTINGS"
_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")


class Command(NamedTuple):
    ledger: str
    log_dir: str
    """Absolute or remote."""
    name: str
    steps: int | None = None
    keywords: Mapping[str, str] = {}
    """Those of `auto`, each pickled, or empty if it could not be."""

    @classmethod
    def inherited(cls) -> "Command | None":
        if not (os.environ.get(LEDGER) and os.environ.get(_SETTINGS)):
            return None
        return cls(*json.loads(os.environ[_SETTINGS]))

    def variables(self) -> dict[str, str]:
        """The environment variables with which a child joins this command."""
        path = os.pathsep.join(filter(None, [_STARTUP, _program_path()]))
        return {"PYTHONPATH": path, LEDGER: self.ledger, _SETTINGS: json.dumps(self)}


def clear_variables() -> None:
    """Undoes `os.environ.update(command.variables())`, and keeps what was added since."""
    os.environ["PYTHONPATH"] = _program_path()
    for name in (LEDGER, _SETTINGS) if _program_path() else (LEDGER, _SETTINGS, "PYTHONPATH"):
        os.environ.pop(name, None)


def _program_path() -> str:
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return os.pathsep.join(entry for entry in entries if entry != _STARTUP)


def fixed(log_dir: str) -> str:
    """The same directory, wherever the program goes from here."""
    return log_dir if "://" in log_dir else os.path.abspath(os.path.expanduser(log_dir))


def new_name(arguments: Sequence[str]) -> str:
    """Such as 20260131-142501-train-9f3a1c. It draws on none of the program's generators."""
    scripts = (re.search(r"([\w-]{1,40})\.(?:py|sh|ipynb)$", each) for each in arguments)
    stems = (found[1] for found in scripts if found)
    script = next((stem for stem in stems if stem not in ("__main__", "ipykernel_launcher")), "")
    return "-".join(filter(None, [time.strftime("%Y%m%d-%H%M%S"), script, os.urandom(3).hex()]))
