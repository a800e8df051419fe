"""The files in a run's `snapshots` directory, local or remote. docs/format.md describes them."""

import contextlib
import dataclasses
import json
import math
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from tb_layerstats.storage import earlier, files

FORMAT = 1
DIRECTORY, MANIFEST, PROBE, PARTIAL = earlier.SNAPSHOTS, "manifest.json", "probe.h5", ".partial-"


@dataclasses.dataclass
class ModelState:
    """One model at one step."""

    size: int
    crc32: int
    """This and `size` describe the weights file."""
    checksum: int
    """The checksum of the values themselves shows that every one has arrived in the model."""
    flat: bool
    """The file lists the variables in order, because Keras's layout cannot hold them."""
    frozen: list[int] = dataclasses.field(default_factory=list)
    compile: dict[str, Any] | None = None


@dataclasses.dataclass
class Snapshot:
    step: int
    epoch: int = 0
    epoch_step: int = 0
    epoch_length: int = 0
    batch_size: int = 0
    learning_rate: float | None = None
    logs: dict[str, float] = dataclasses.field(default_factory=dict)
    models: list[ModelState] = dataclasses.field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        """JSON has no NaN or Inf, so those are written as text."""
        logs = {name: x if math.isfinite(x) else str(x) for name, x in self.logs.items()}
        return dataclasses.asdict(self) | {"logs": logs}

    @classmethod
    def from_json(cls, content: object) -> "Snapshot":
        """Ignores the fields that a later release has added."""
        try:
            return msgspec.convert(content, cls, strict=False)
        except msgspec.ValidationError as error:
            raise ValueError(f"fields are missing or wrong: {error}") from error


class Folder:
    """A directory whose files appear whole or not at all."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._system, self._root = files.locate(path)

    def __truediv__(self, name: str) -> str:
        return files.join(self.path, name)

    def steps(self) -> list[int]:
        """The steps whose snapshots were finished, in rising order."""
        steps = (step_of(name) for name in files.names_in(self.path) if name.endswith(".json"))
        return sorted(step for step in steps if step is not None)

    def has(self, name: str) -> bool:
        return self._system.exists(f"{self._root}/{name}")

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._system.rm_file(f"{self._root}/{name}")

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Gives a local path to write to. The file gets its name once all of it is stored."""
        partial, target = f"{self._root}/{PARTIAL}{name}", f"{self._root}/{name}"
        self._system.makedirs(self._root, exist_ok=True)
        try:
            if files.is_remote(self.path):
                with tempfile.TemporaryDirectory() as scratch:
                    yield Path(scratch, name)
                    self._system.put_file(os.path.join(scratch, name), partial)
                self._system.mv(partial, target)
            else:
                yield Path(partial)
                with open(partial, "rb+") as file:
                    os.fsync(file.fileno())
                os.replace(partial, target)
        except BaseException:
            self.remove(PARTIAL + name)
            raise

    @contextlib.contextmanager
    def reading(self, name: str) -> Iterator[Path]:
        """Gives a local path to read from, since Keras takes nothing else."""
        if not files.is_remote(self.path):
            yield Path(self.path, name)
            return
        with tempfile.TemporaryDirectory() as scratch:
            self._system.get_file(f"{self._root}/{name}", os.path.join(scratch, name))
            yield Path(scratch, name)

    def write_json(self, name: str, content: object) -> None:
        with self.writing(name) as path:
            path.write_text(json.dumps(content, indent=1), encoding="utf-8")

    def read_json(self, name: str) -> Any:
        with files.open_binary(self / name) as file:
            return json.load(file)

    def manifest(self) -> dict[str, Any]:
        try:
            manifest: dict[str, Any] = self.read_json(MANIFEST)
            newer = manifest["format"] > FORMAT
            if not newer and not all(model["layers"] for model in manifest["models"]):
                raise ValueError("a model has no layers")
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ValueError(
                f"{self / MANIFEST} is missing or damaged, so the snapshots beside it cannot be "
                f"matched with a model ({type(error).__name__}: {error}). Restore it, or use "
                "another directory."
            ) from error
        if newer:
            raise ValueError(
                f"The snapshots in {self.path} have format {manifest['format']}, and this release "
                f"knows formats up to {FORMAT}. Upgrade tb-layerstats."
            )
        return manifest


def model_name(index: int) -> str:
    return f"model-{index}.keras" if index else "model.keras"


def entry_name(step: int) -> str:
    return f"step-{step:09d}.json"


def weights_name(step: int, index: int) -> str:
    return f"step-{step:09d}-{index}.weights.h5" if index else f"step-{step:09d}.weights.h5"


def step_of(name: str) -> int | None:
    """The step of an entry or a weights file, and None for any other file."""
    match = re.fullmatch(r"step-(\d+)(\.json|(-\d+)?\.weights\.h5)", name)
    return int(match[1]) if match else None
