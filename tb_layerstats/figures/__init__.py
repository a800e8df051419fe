"""Matplotlib figures of a run. Each draws on `ax`, or on a new figure, and returns the axes.

The functions load on first use, so that importing this package does not import matplotlib.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tb_layerstats.figures.grid import heatmap
    from tb_layerstats.figures.lines import curves, gradient_snr
    from tb_layerstats.figures.plane import information_plane

__all__ = ["curves", "gradient_snr", "heatmap", "information_plane"]

_HOMES = {
    "curves": "lines",
    "gradient_snr": "lines",
    "heatmap": "grid",
    "information_plane": "plane",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
