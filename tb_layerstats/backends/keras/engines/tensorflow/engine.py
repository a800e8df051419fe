"""The parts of the engine for TensorFlow."""

from tb_layerstats.backends.keras.engine import Engine
from tb_layerstats.backends.keras.engines.tensorflow.fit import GraphFit
from tb_layerstats.backends.keras.engines.tensorflow.loop import RecorderTap
from tb_layerstats.backends.keras.engines.tensorflow.probe import CallProbe
from tb_layerstats.backends.keras.engines.tensorflow.replicas import is_chief
from tb_layerstats.backends.keras.engines.tensorflow.stateless import stateless
from tb_layerstats.backends.keras.engines.tensorflow.step_probe import StepProbe

ENGINE, FIT = Engine(stateless, CallProbe, StepProbe, is_chief, loop_tap=RecorderTap), GraphFit
