"""Picks the engine for Keras's back end, and imports no other framework."""

import importlib
from types import ModuleType

import keras

from tb_layerstats.backends.keras.engine import Engine
from tb_layerstats.backends.keras.fit.adapter import FitAdapter
from tb_layerstats.backends.keras.network import KerasNetwork
from tb_layerstats.selection import EVERYTHING, Selection


def keras_network(models: object, selection: Selection = EVERYTHING) -> KerasNetwork:
    return KerasNetwork(models, selection, engine())


def engine() -> Engine:
    can_train = keras.backend.backend() in ("tensorflow", "jax", "torch")
    return _engine_module().ENGINE if can_train else Engine()


def fit_adapter() -> type[FitAdapter]:
    return _engine_module().FIT


def _engine_module() -> ModuleType:
    return importlib.import_module(f"{__package__}.{keras.backend.backend()}.engine")
