"""Reads the kinds of array that `fit()` takes, and treats each as `fit()` does."""

from collections.abc import Callable

import keras
import numpy as np

from tb_layerstats.backends.keras.model.variables import local_parts, on_tensorflow
from tb_layerstats.backends.keras.primitives import Nest, Tensor, primitives
from tb_layerstats.backends.keras.private import as_tf_sparse, is_foreign_sparse
from tb_layerstats.backends.keras.tf_interop import is_tensorflows, tensorflow
from tb_layerstats.stats.ops import Array


def leaves(structure: Nest) -> list[Array]:
    return [leaf for leaf in primitives().nest.flatten(structure) if leaf is not None]


def map_leaves(function: Callable[..., object], *structures: Nest) -> Nest:
    return primitives().nest.map_structure(
        lambda *each: None if each[0] is None else function(*each), *structures
    )


def on_host(leaf: Array) -> Array:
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


def reducible(tensor: Tensor) -> Tensor:
    """It stays on an accelerator. On a CPU it becomes a NumPy array, if possible as a view."""
    return tensor if primitives().is_on_accelerator(tensor) else on_host(tensor)


def widened(tensor: Tensor) -> Tensor:
    """The engine's tensor in float32, unless it is in float64."""
    is_wide = any(name in str(tensor.dtype) for name in ("float32", "float64"))
    return tensor if is_wide else keras.ops.cast(tensor, "float32")


def rows_of(leaf: Array, rows: np.ndarray) -> Array:
    """`fit()` casts whole arrays to Keras's float type, although it leaves streams as they are."""
    floatx = keras.config.floatx()
    if is_tensorflows(leaf, "SparseTensor"):
        taken = joined(*(sliced(leaf, row, row + 1) for row in rows)) if len(rows) else leaf
    elif is_tensorflows(leaf, "Tensor", "RaggedTensor", "Variable"):
        taken = tensorflow().gather(leaf, rows)
    elif hasattr(leaf, "iloc"):  # Keras reads a pandas Series as one column.
        table = leaf.iloc[rows].to_frame() if leaf.ndim == 1 else leaf.iloc[rows]
        has_floats = any(dtype.kind == "f" for dtype in table.dtypes)
        taken = table.to_numpy(floatx if has_floats else None)
    else:
        taken = leaf.tocsr()[rows] if hasattr(leaf, "tocsr") else leaf[rows]
    if isinstance(taken := on_host(taken), np.ndarray):
        return taken.astype(floatx, copy=False) if "float" in taken.dtype.name else taken
    return tensorflow().cast(taken, floatx) if taken.dtype.is_floating else taken


def sliced(leaf: Array, start: int, stop: int) -> Array:
    if is_tensorflows(leaf, "SparseTensor"):
        corner = [start] + [0] * (leaf.shape.rank - 1)
        return tensorflow().sparse.slice(leaf, corner, [stop - start, *leaf.shape[1:]])
    return leaf[start:stop]


def joined(*parts: Array) -> Array:
    if len(parts) == 1:
        return parts[0]
    if is_tensorflows(parts[0], "SparseTensor"):
        return tensorflow().sparse.concat(0, list(parts))
    return (np.concatenate if isinstance(parts[0], np.ndarray) else tensorflow().concat)(parts, 0)


def size_in_bytes(structure: Nest) -> int:
    found = leaves(structure)
    if not all(isinstance(leaf, np.ndarray) for leaf in found):
        found = [*map(np.asarray, tensorflow().nest.flatten(found, expand_composites=True))]
    return sum(a.nbytes + (sum(map(len, a.flat)) if a.dtype == object else 0) for a in found)
