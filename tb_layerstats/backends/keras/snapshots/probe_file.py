"""The probe's examples in an HDF5 file, however they are nested."""

import io
import json
from collections.abc import Mapping
from pathlib import Path

import h5py
import numpy as np

from tb_layerstats.backends.keras.primitives import Nest
from tb_layerstats.backends.keras.probe.examples import TensorExamples
from tb_layerstats.backends.keras.tf_interop import is_tensorflows


def save(path: Path, examples: Mapping[str, TensorExamples]) -> None:
    content = io.BytesIO()  # HDF5 crashes the process when a write to the disk fails.
    with h5py.File(content, "w") as file:
        index = []
        for name, each in examples.items():
            batches = [_encode(tuple(batch), file) for batch in each.chunks(each.size)]
            entry = {"model": name, "batch_size": each.batch_size, "batches": batches}
            index.append(entry | {"is_given": each.is_given, "default_sizes": each.default_sizes})
        file["index"] = json.dumps(index)
    path.write_bytes(content.getvalue())


def load(path: Path) -> dict[str, TensorExamples]:
    found = {}
    with h5py.File(path, "r") as file:
        for entry in json.loads(file["index"][()]):
            found[entry["model"]] = examples = TensorExamples(2**62)
            for batch in entry["batches"]:
                examples.add(_decode(batch, file))
            examples.close()
            examples.batch_size = entry["batch_size"]
            examples.is_given = entry.get("is_given", False)
            # A run that settled on no size, as under `probe_size=`, ran all that it saved.
            examples.default_sizes = entry.get("default_sizes") or None
    return found


def _encode(value: Nest, file: h5py.File) -> object:
    """Adds the arrays in `value` to `file`, and returns JSON that describes their nesting."""
    if value is None:
        return None
    if isinstance(value, Mapping):
        return {"dict": [[key, _encode(item, file)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        return {"tuple": [_encode(item, file) for item in value]}
    if is_tensorflows(value, "RaggedTensor"):
        return {"ragged": _encode((value.values, value.row_splits), file)}
    if is_tensorflows(value, "SparseTensor"):
        return {"sparse": _encode((value.indices, value.values, value.dense_shape), file)}
    array = np.asarray(value)
    if array.dtype == object:  # HDF5's own strings cannot hold a zero byte.
        strings = [each if isinstance(each, bytes) else str(each).encode() for each in array.flat]
        lengths = np.array([len(each) for each in strings], np.int64).reshape(array.shape)
        return {"strings": _encode((np.frombuffer(b"".join(strings), np.uint8), lengths), file)}
    if array.dtype.name == "bfloat16":
        return {"bfloat16": _encode(array.view(np.uint16), file)}
    name = str(len(file))
    file.create_dataset(name, data=array, fletcher32=bool(array.size))
    return {"array": name}


def _decode(entry: dict | None, file: h5py.File) -> Nest:
    if entry is None:
        return None
    [(kind, content)] = entry.items()
    if kind == "array":
        return np.asarray(file[content])
    if kind == "dict":
        return {key: _decode(item, file) for key, item in content}
    if kind == "tuple":
        return tuple(_decode(item, file) for item in content)
    parts = _decode(content, file)
    if kind in ("ragged", "sparse"):
        import tensorflow as tf

        return (tf.RaggedTensor.from_row_splits if kind == "ragged" else tf.SparseTensor)(*parts)
    if kind == "bfloat16":
        return parts.view("bfloat16")
    joined, lengths = parts
    strings = [piece.tobytes() for piece in np.split(joined, np.cumsum(lengths))[:-1]]
    return np.array(strings, object).reshape(lengths.shape)
