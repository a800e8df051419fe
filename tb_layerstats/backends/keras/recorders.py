"""The models that the program's own `Recorder`s watch, which `run` and `auto` leave to them."""

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tb_layerstats.backends.keras.network import KerasNetwork
    from tb_layerstats.core.limit import StepLimit

networks: "weakref.WeakSet[KerasNetwork]" = weakref.WeakSet()
"""Those of the open recorders."""
adopters: "list[Callable[[KerasNetwork, str], StepLimit | None]]" = []
"""The last one hears of each new `Recorder`, and may say at which step it is to stop."""


def announce(network: "KerasNetwork", directory: str) -> "StepLimit | None":
    networks.add(network)
    return adopters[-1](network, directory) if adopters else None


def withdraw(network: "KerasNetwork") -> None:
    networks.discard(network)


def is_recorded(model: object) -> bool:
    return any(node.module is model for network in networks for node in network.nodes())
