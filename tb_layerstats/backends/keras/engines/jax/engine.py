"""The parts of the engine for JAX."""

from tb_layerstats.backends.keras.engine import Engine
from tb_layerstats.backends.keras.engines.jax.fit import JaxFit
from tb_layerstats.backends.keras.engines.jax.probe import JaxProbe, StepProbe
from tb_layerstats.backends.keras.engines.jax.stateless import stateless

ENGINE, FIT = Engine(stateless, JaxProbe, StepProbe), JaxFit
