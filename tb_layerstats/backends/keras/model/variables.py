"""Keras's and TensorFlow's variables, seen alike."""

import contextlib
import math

import keras
import numpy as np

from tb_layerstats.backends.keras.primitives import Tensor, Variable, primitives
from tb_layerstats.backends.keras.private import batch_counter
from tb_layerstats.backends.keras.tf_interop import is_tensorflows, tensorflow


def on_tensorflow() -> bool:
    return bool(keras.backend.backend() == "tensorflow")


def is_variable(value: object) -> bool:
    return isinstance(value, keras.Variable) or is_tensorflows(value, "Variable")


def is_real(variable: Variable) -> bool:
    name = getattr(variable.dtype, "name", variable.dtype)
    return "float" in name or "int" in name


def dtype_of(variable: Variable) -> np.dtype:
    """NumPy knows the narrow floats by name too, since Keras imports ml_dtypes."""
    return np.dtype(getattr(variable.dtype, "name", variable.dtype))


def size_of(variable: Variable) -> int:
    """Its number of values; 0 where the shape is not fixed."""
    return math.prod(size or 0 for size in variable.shape)


def key_of(variable: Variable) -> int:
    """The key is the same for a Keras variable and the TensorFlow variable behind it."""
    behind = isinstance(variable, keras.Variable) and on_tensorflow()
    return id(variable.value if behind else variable)


def local_parts(value: Tensor) -> tuple[Tensor, ...]:
    """Under a distribution strategy, a value has one part for each replica of this process."""
    return value.values if is_tensorflows(value, "distribute.DistributedValues") else (value,)


def local_copy(variable: Variable) -> Tensor:
    """The framework's own form of it, on the first device. Reading that waits for no worker."""
    return local_parts(variable.value if isinstance(variable, keras.Variable) else variable)[0]


def read(variable: Variable) -> np.ndarray:
    """The present value. On a CPU it may share memory with the variable until that changes."""
    if _is_in_tensorflow(variable):
        return np.asarray(_tensor_of(variable))
    return keras.ops.convert_to_numpy(variable)


def read_in_place(variable: Variable) -> Tensor:
    """It copies nothing if it can, and on an accelerator gives the engine's tensor."""
    if primitives().is_on_accelerator(value := _tensor_of(variable)):
        return value
    if dtype_of(variable) in (np.float32, np.float64):
        with contextlib.suppress(TypeError, RuntimeError):  # It may be on several devices.
            return np.asarray(value)
    return read(variable)


def keep(variable: Variable) -> np.ndarray | None:
    """A copy: TensorFlow's next step would copy shared memory, where a failure ends the run."""
    if not _is_in_tensorflow(variable):
        return read(variable)
    with tensorflow().init_scope():
        # One that was made in this very trace has no value yet. Another trace will follow.
        return np.array(read(variable)) if local_copy(variable).is_initialized() else None


def _is_in_tensorflow(variable: Variable) -> bool:
    return on_tensorflow() or not isinstance(variable, keras.Variable)


def _tensor_of(variable: Variable) -> Tensor:
    value = local_copy(variable)
    if _is_in_tensorflow(variable):
        return tensorflow().convert_to_tensor(value)
    return value.detach() if hasattr(value, "detach") else value


def steps_of(optimizer: keras.Optimizer) -> int:
    return 0 if optimizer is None else int(read(batch_counter(optimizer)))
