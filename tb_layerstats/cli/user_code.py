"""Turns the `replay` command's options into the Python objects that `Replay` takes."""

import importlib
import importlib.util
import os
import sys
import zipfile
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from tb_layerstats.storage import files

if TYPE_CHECKING:
    from tb_layerstats.replay.player import Replay


def open_replay(
    logdir: str, model: str | None, custom_objects: str | None, data: str | None
) -> "Replay":
    files.require_log_dir(os.path.expanduser(logdir))
    arrays = None if data is None else _arrays(data)
    names = {} if custom_objects is None else vars(_module(custom_objects))
    objects = {name: value for name, value in names.items() if callable(value)}
    built = None if model is None else _build(model)
    from tb_layerstats.replay.player import Replay

    try:
        return Replay(logdir, custom_objects=objects, model=built, data=arrays)
    except TypeError as error:  # The function returned no model, or the file holds no examples.
        raise ValueError(str(error)) from error


def _arrays(path: str) -> object:
    try:
        with np.load(os.path.expanduser(path), allow_pickle=False) as file:
            return (file["x"], file["y"]) if "y" in file else file["x"]
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(
            f"--data must be a file of numeric arrays from numpy.savez(path, x=x, y=y): {path}"
        ) from error


def _build(spec: str) -> object:
    source, _, name = spec.rpartition(":")
    function = getattr(_module(source), name, None) if source else None
    if not callable(function):
        raise ValueError(
            "--model must name a function that returns the model, as in train.py:build_model. "
            f"Received: {spec}"
        )
    return function if hasattr(function, "weights") else function()  # It may be the model itself.


def _module(source: str) -> ModuleType:
    """Imports a module by its name, or a file with its folder on the import path."""
    if source.endswith(".py"):
        path = Path(source).expanduser().resolve()
        if not path.is_file():
            raise FileNotFoundError(f"{source} does not exist.")
        known = sys.modules.get(path.stem)
        if known and getattr(known, "__file__", None) == str(path):
            return known
        spec = importlib.util.spec_from_file_location(path.stem, path)
        assert spec is not None and spec.loader is not None
        sys.path.append(str(path.parent))
        module = importlib.util.module_from_spec(spec)
        sys.modules.setdefault(path.stem, module)
        spec.loader.exec_module(module)
        return module
    sys.path.append(os.getcwd())
    try:
        return importlib.import_module(source)
    except ImportError as error:
        raise ValueError(f"Could not import {source}: {error}.") from error
