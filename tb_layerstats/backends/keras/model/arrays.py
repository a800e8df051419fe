"""Reads the kinds of array that `fit()` takes, and treats each as `fit()` does."""

from typing import Any

import keras
import numpy as np

from tb_layerstats.backends.keras.model.variables import on_tensorflow
from tb_layerstats.backends.keras.primitives.choice import primitives
from tb_layerstats.backends.keras.private import as_tf_sparse, is_foreign_sparse
from tb_layerstats.backends.keras.tf_interop.lookup import is_tensorflows


def leaves(structure: Any) -> list[Any]:
    return [leaf for leaf in primitives().nest.flatten(structure) if leaf is not None]


def map_leaves(function: Any, *structures: Any) -> Any:
    return primitives().nest.map_structure(
        lambda *each: None if each[0] is None else function(*each), *structures
    )


def local_parts(leaf: Any) -> tuple[Any, ...]:
    """One for each of this process's replicas under a distribution strategy."""
    return leaf.values if is_tensorflows(leaf, "distribute.DistributedValues") else (leaf,)


def on_host(leaf: Any) -> Any:
    """Gives a NumPy array, one of TensorFlow's ragged or sparse tensors, or None."""
    if (parts := local_parts(leaf))[0] is not leaf:
        return joined(*map(on_host, parts))
    if is_tensorflows(leaf, "experimental.Optional"):
        return None
    if is_foreign_sparse(leaf):
        leaf = as_tf_sparse(leaf) if on_tensorflow() else leaf.todense()
    if is_tensorflows(leaf, "RaggedTensor", "SparseTensor"):
        return leaf
    if hasattr(leaf, "detach"):  # NumPy cannot read PyTorch's bfloat16, but Keras can.
        leaf = (
            keras.ops.convert_to_numpy(leaf) if primitives().is_dense(leaf) else leaf.detach().cpu()
        )
    array = np.asarray(leaf)
    return array.astype(object) if array.dtype.kind in "SU" else array


def reducible(tensor: Any) -> Any:
    """It stays on an accelerator. On a CPU it becomes a NumPy array, if possible as a view."""
    return tensor if primitives().is_on_accelerator(tensor) else on_host(tensor)


def widened(tensor: Any) -> Any:
    """The engine's tensor in float32, unless it is in float64."""
    is_wide = any(name in str(tensor.dtype) for name in ("float32", "float64"))
    return tensor if is_wide else keras.ops.cast(tensor, "float32")


def rows_of(leaf: Any, rows: np.ndarray) -> Any:
    """`fit()` casts whole arrays to Keras's float type, although it leaves streams as they are."""
    floatx = keras.config.floatx()
    if is_tensorflows(leaf, "Tensor", "RaggedTensor", "SparseTensor", "Variable"):
        taken = tensorflows().rows_of(leaf, rows)
    elif hasattr(leaf, "iloc"):  # Keras reads a pandas Series as one column.
        table = leaf.iloc[rows].to_frame() if leaf.ndim == 1 else leaf.iloc[rows]
        has_floats = any(dtype.kind == "f" for dtype in table.dtypes)
        taken = table.to_numpy(floatx if has_floats else None)
    else:
        taken = leaf.tocsr()[rows] if hasattr(leaf, "tocsr") else leaf[rows]
    if isinstance(taken := on_host(taken), np.ndarray):
        return taken.astype(floatx, copy=False) if "float" in taken.dtype.name else taken
    return tensorflows().as_floatx(taken)


def sliced(leaf: Any, start: int, stop: int) -> Any:
    if is_tensorflows(leaf, "SparseTensor"):
        return tensorflows().sliced(leaf, start, stop)
    return leaf[start:stop]


def joined(*parts: Any) -> Any:
    if len(parts) == 1:
        return parts[0]
    is_plain = isinstance(parts[0], np.ndarray)
    return np.concatenate(parts) if is_plain else tensorflows().joined(parts)


def size_in_bytes(structure: Any) -> int:
    arrays = (
        array
        for leaf in leaves(structure)
        for array in ([leaf] if isinstance(leaf, np.ndarray) else tensorflows().components(leaf))
    )
    return sum(a.nbytes + (sum(map(len, a.flat)) if a.dtype == object else 0) for a in arrays)


def tensorflows() -> Any:
    """The module for TensorFlow's own kinds of data. Only such data make it load."""
    from tb_layerstats.backends.keras.tf_interop import arrays

    return arrays
