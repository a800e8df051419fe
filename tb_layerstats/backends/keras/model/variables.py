"""Keras's and TensorFlow's variables, seen alike."""

import math
from typing import Any

import keras
import numpy as np

from tb_layerstats.backends.keras.primitives.choice import primitives
from tb_layerstats.backends.keras.private import batch_counter
from tb_layerstats.backends.keras.tf_interop.lookup import is_tensorflows


def on_tensorflow() -> bool:
    return bool(keras.backend.backend() == "tensorflow")


def is_variable(value: Any) -> bool:
    return isinstance(value, keras.Variable) or is_tensorflows(value, "Variable")


def is_real(variable: Any) -> bool:
    name = getattr(variable.dtype, "name", variable.dtype)
    return "float" in name or "int" in name


def dtype_of(variable: Any) -> np.dtype:
    """NumPy knows the narrow floats by name too, since Keras imports ml_dtypes."""
    return np.dtype(getattr(variable.dtype, "name", variable.dtype))


def size_of(variable: Any) -> int:
    """Its number of values; 0 where the shape is not fixed."""
    return math.prod(size or 0 for size in variable.shape)


def key_of(variable: Any) -> int:
    """The same for a Keras variable and the TensorFlow variable behind it."""
    behind = isinstance(variable, keras.Variable) and on_tensorflow()
    return id(variable.value if behind else variable)


def read(variable: Any) -> np.ndarray:
    """The present value. On a CPU it may share memory with the variable until that changes."""
    if isinstance(variable, keras.Variable) and not on_tensorflow():
        return keras.ops.convert_to_numpy(variable)
    from tb_layerstats.backends.keras.tf_interop import variables

    return variables.read(variable)


def read_in_place(variable: Any) -> Any:
    """As `read`, but on an accelerator the value stays there, as the engine's tensor."""
    if isinstance(variable, keras.Variable) and not on_tensorflow():
        value = variable.value
        value = value.detach() if hasattr(value, "detach") else value
    else:
        from tb_layerstats.backends.keras.tf_interop import variables

        value = variables.tensor_of(variable)
    return value if primitives().is_on_accelerator(value) else read(variable)


def keep(variable: Any) -> np.ndarray | None:
    """Shared memory would be copied by the next step, where a failure ends the run."""
    if isinstance(variable, keras.Variable) and not on_tensorflow():
        return read(variable)
    from tb_layerstats.backends.keras.tf_interop import variables

    return variables.keep(variable)


def steps_of(optimizer: Any) -> int:
    return 0 if optimizer is None else int(read(batch_counter(optimizer)))
