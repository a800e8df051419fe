"""Picks the engine for Keras's back end, and imports no other framework."""

import keras

from tb_layerstats.backends.keras.engine import Engine
from tb_layerstats.backends.keras.fit.adapter import FitAdapter
from tb_layerstats.backends.keras.network import KerasNetwork
from tb_layerstats.selection import EVERYTHING, Selection


def keras_network(models: object, selection: Selection = EVERYTHING) -> KerasNetwork:
    return KerasNetwork(models, selection, engine())


def engine() -> Engine:
    return _classes(keras.backend.backend())[0]()


def fit_adapter() -> type[FitAdapter]:
    return _classes(keras.backend.backend())[1]


def _classes(backend: str) -> tuple[type[Engine], type[FitAdapter]]:
    if backend == "tensorflow":
        from tb_layerstats.backends.keras.engines.tensorflow.engine import TensorFlowEngine
        from tb_layerstats.backends.keras.engines.tensorflow.fit import GraphFit

        return TensorFlowEngine, GraphFit
    if backend == "jax":
        from tb_layerstats.backends.keras.engines.jax.engine import JaxEngine
        from tb_layerstats.backends.keras.engines.jax.fit import JaxFit

        return JaxEngine, JaxFit
    if backend == "torch":
        from tb_layerstats.backends.keras.engines.torch.engine import TorchEngine
        from tb_layerstats.backends.keras.engines.torch.fit import TorchFit

        return TorchEngine, TorchFit
    return Engine, FitAdapter
