"""Snapshots of a training run, and going back to them.

`Replay` loads on first use: the command line imports this package, and must not pay for TensorFlow.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tb_layerstats.replay.player import Replay

__all__ = ["Replay"]


def __getattr__(name: str) -> Any:
    if name == "Replay":
        return importlib.import_module(f"{__name__}.player").Replay
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
