"""See what every layer of a Keras model is doing, in TensorBoard.

Names load on first use: TensorBoard imports this package at every start, and must not pay for
TensorFlow.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tb_layerstats import estimators, figures, schedule, summary
    from tb_layerstats.callback import LayerStats
    from tb_layerstats.diagnosis import diagnose
    from tb_layerstats.inspection import inspect
    from tb_layerstats.record.table import read
    from tb_layerstats.recorder import Recorder
    from tb_layerstats.replay.player import Replay
    from tb_layerstats.summary_layer import SummaryLayer

__version__ = "0.1.0"
__all__ = [
    "LayerStats",
    "Recorder",
    "Replay",
    "SummaryLayer",
    "diagnose",
    "estimators",
    "figures",
    "inspect",
    "read",
    "schedule",
    "summary",
]

_HOMES = {
    "LayerStats": "callback",
    "Recorder": "recorder",
    "Replay": "replay.player",
    "SummaryLayer": "summary_layer",
    "diagnose": "diagnosis",
    "inspect": "inspection",
    "read": "record.table",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
