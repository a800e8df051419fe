"""The parts of the engine for PyTorch."""

from tb_layerstats.backends.keras.engine import Engine
from tb_layerstats.backends.keras.engines.torch.fit import TorchFit
from tb_layerstats.backends.keras.engines.torch.probe import TorchProbe
from tb_layerstats.backends.keras.engines.torch.stateless import StatelessFunction, substituting
from tb_layerstats.backends.keras.primitives import primitives

ENGINE = Engine(
    StatelessFunction,
    TorchProbe,
    is_chief=lambda _: not (primitives().process() or primitives().obstacle()),
    substituting=substituting,
)
FIT = TorchFit
