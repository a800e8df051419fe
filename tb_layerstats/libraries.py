"""Tells the files of installed libraries from the user's own."""

import functools
import json
import os
import sys
import sysconfig
import urllib.parse
from pathlib import Path

_STANDARD = (f"{sysconfig.get_path('stdlib')}{os.sep}", "<frozen")
_SCRIPTS = f"{sysconfig.get_path('scripts')}{os.sep}"
_FETCHED_OR_GENERATED = (f"{os.sep}.cache{os.sep}", f"{os.sep}torchinductor_")
_FRAMEWORKS = frozenset(
    (
        *("tb_layerstats", "torch", "keras", "tensorflow", "jax", "transformers", "accelerate"),
        *("transformers_modules", "lightning", "pytorch_lightning", "peft", "trl"),
        "stable_baselines3",
    )
)
"""These are libraries wherever they lie, as in a clone whose examples are being run."""


def is_installed(path: str) -> bool:
    """Whether the file is part of Python, or lies among its installed packages."""
    return path.startswith(_STANDARD) or f"-packages{os.sep}" in path


@functools.lru_cache(maxsize=4096)
def is_library(path: str, module: str) -> bool:
    """Whether the module with that file is nothing that the user would edit."""
    if module.partition(".")[0] in _FRAMEWORKS or is_installed(path):
        return True
    real = os.path.realpath(path)
    if is_installed(real) or path.startswith(_SCRIPTS):
        return True
    if module == "__main__":
        return False
    project = Path(real).parents
    return any(part in real for part in _FETCHED_OR_GENERATED) or any(
        root in project and not _is_worked_in(root) for root in _editable_projects()
    )


def _is_worked_in(root: Path) -> bool:
    """The user's own project may be installed in editable mode too."""
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    places = filter(None, (os.getcwd(), os.environ.get("PWD"), script))
    return any(Path(place).resolve().is_relative_to(root) for place in places)


@functools.cache
def _editable_projects() -> list[Path]:
    """Reads what installers record of them, as PEP 610 lays down."""
    roots = []
    for folder in sys.path:
        for record in Path(folder).glob("*.dist-info/direct_url.json"):
            try:
                origin = json.loads(record.read_bytes())
                if origin["dir_info"]["editable"]:
                    path = urllib.parse.unquote(urllib.parse.urlsplit(origin["url"]).path)
                    roots.append(Path(path).resolve())
            except (OSError, ValueError, KeyError):
                continue
    return roots
