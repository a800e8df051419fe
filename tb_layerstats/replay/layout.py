"""The files in a run's `snapshots` directory. docs/format.md describes them."""

import dataclasses
import math
import re
from dataclasses import dataclass, field
from typing import Any

from tb_layerstats.replay.folder import Folder

FORMAT = 1
DIRECTORY, MANIFEST, PROBE = "snapshots", "manifest.json", "probe.h5"


@dataclass
class ModelState:
    """One model at one step."""

    size: int
    crc32: int
    """Of the weights file, as is `size`."""
    checksum: int
    """Of the values, to tell that every one has arrived in the model."""
    flat: bool
    """The file lists the variables in order, because Keras's layout cannot hold them."""
    frozen: list[int] = field(default_factory=list)
    compile: dict[str, Any] | None = None


@dataclass
class Snapshot:
    step: int
    epoch: int = 0
    epoch_step: int = 0
    epoch_length: int = 0
    batch_size: int = 0
    learning_rate: float | None = None
    logs: dict[str, float] = field(default_factory=dict)
    models: list[ModelState] = field(default_factory=list)

    def write(self, folder: Folder) -> None:
        """This is what makes a snapshot exist, so it comes after the weights."""
        # JSON has no NaN or Inf.
        logs = {name: x if math.isfinite(x) else str(x) for name, x in self.logs.items()}
        folder.write_json(entry_name(self.step), dataclasses.asdict(self) | {"logs": logs})

    @classmethod
    def read(cls, folder: Folder, step: int) -> "Snapshot":
        """Raises `ValueError` or `OSError` if it is damaged."""
        content = folder.read_json(entry_name(step))
        try:
            snapshot = _from_json(cls, content)
            snapshot.logs = {name: float(value) for name, value in snapshot.logs.items()}
            snapshot.models = [_from_json(ModelState, state) for state in snapshot.models]
        except (AttributeError, TypeError) as error:
            raise ValueError("fields are missing") from error
        if snapshot.step != step:
            raise ValueError(f"it describes step {snapshot.step}")
        return snapshot


def model_name(index: int) -> str:
    return f"model{_suffix(index)}.keras"


def entry_name(step: int) -> str:
    return f"step-{step:09d}.json"


def weights_name(step: int, index: int) -> str:
    return f"step-{step:09d}{_suffix(index)}.weights.h5"


def step_of(name: str) -> int | None:
    """For an entry or a weights file."""
    match = re.fullmatch(r"step-(\d+)(\.json|(-\d+)?\.weights\.h5)", name)
    return int(match[1]) if match else None


def finished_steps(folder: Folder) -> list[int]:
    steps = (step_of(name) for name in folder.names() if name.endswith(".json"))
    return sorted(step for step in steps if step is not None)


def read_manifest(folder: Folder) -> dict[str, Any]:
    try:
        manifest: dict[str, Any] = folder.read_json(MANIFEST)
        newer = manifest["format"] > FORMAT
        if not newer and not all(model["layers"] for model in manifest["models"]):
            raise ValueError("a model has no layers")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ValueError(
            f"{folder / MANIFEST} is missing or damaged, so the snapshots beside it cannot be "
            f"matched with a model ({type(error).__name__}: {error}). Restore it, or use another "
            "directory."
        ) from error
    if newer:
        raise ValueError(
            f"The snapshots in {folder.path} have format {manifest['format']}, and this release "
            f"knows formats up to {FORMAT}. Upgrade tb-layerstats."
        )
    return manifest


def _from_json(cls: Any, content: Any) -> Any:
    """Fields that a later release has added are ignored."""
    known = {each.name for each in dataclasses.fields(cls)}
    return cls(**{name: value for name, value in content.items() if name in known})


def _suffix(index: int) -> str:
    return f"-{index}" if index else ""
