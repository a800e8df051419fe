"""One model's weights in an HDF5 file, in Keras's layout wherever that can hold them.

Files are put together in memory, because HDF5 crashes the process when a write to the disk fails.
"""

import contextlib
import io
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import h5py
import keras
import numpy as np

from tb_layerstats.backends.keras.engine import Engine
from tb_layerstats.backends.keras.model.variables import dtype_of
from tb_layerstats.backends.keras.model.walk import KerasNode, optimizers_of
from tb_layerstats.backends.keras.private import weights_file
from tb_layerstats.core.model import WeightValues


class WeightsFile:
    """With `values`, those are saved in place of the present weights, which stay as they are."""

    def __init__(self, nodes: Sequence[KerasNode], values: WeightValues | None = None) -> None:
        self._model, self._values = nodes[0].module, values
        self._weights = [weight for node in nodes for weight in node.weights]
        # Optimizers are skipped, because their state would triple the size.
        self._optimizers = [each for node in nodes for each in optimizers_of(node.module)]

    def to_bytes(self, engine: Engine, flat: bool | None) -> tuple[bytes, bool]:
        """Also returns whether the layout is flat. If `flat` is None, it finds which one serves."""
        if not flat and isinstance(self._model, keras.Layer) and self._model.built:
            with contextlib.suppress(Exception):  # A layer's own save_own_variables may raise.
                content = self._in_keras_layout(engine)
                # Keras merges LoRA's factors, and misses layers in some containers.
                if flat is False or not Counter(self._crcs()) - _crcs_in(content):
                    return content.getvalue(), False
        content = io.BytesIO()
        with h5py.File(content, "w") as file:
            for index, weight in enumerate(self._weights):
                value = weight.on_host(self._values)
                # HDF5 has no bfloat16, so the bits of such types go in as integers.
                is_known = value.dtype.isbuiltin == 1
                file[f"vars/{index}"] = value if is_known else value.view(f"u{value.itemsize}")
        return content.getvalue(), True

    def load(self, path: Path, flat: bool) -> None:
        if not flat:
            keras.saving.load_weights(self._model, path, objects_to_skip=self._optimizers)
            return
        with h5py.File(path, "r") as file:
            for index, weight in enumerate(self._weights):
                dtype = dtype_of(weight.variable)
                weight.variable.assign(np.asarray(file[f"vars/{index}"]).view(dtype))

    def checksum(self) -> int:
        return sum(self._crcs()) % 2**32

    def _in_keras_layout(self, engine: Engine) -> io.BytesIO:
        """Does what `keras.saving.save_weights` does, which accepts nothing but a path."""
        scope: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
        if self._values is not None:
            scope = engine.substituting(self._model, self._weights, self._values)
        with scope:
            return weights_file(self._model, self._optimizers)

    def _crcs(self) -> Iterator[int]:
        return (_crc(weight.on_host(self._values)) for weight in self._weights)


def file_crc32(path: Path) -> int:
    checksum = 0
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _crc(value: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)


def _crcs_in(content: io.BytesIO) -> Counter[int]:
    with h5py.File(content, "r") as file:
        items: list[h5py.HLObject] = []
        file.visititems(lambda _name, item: items.append(item))
        arrays = (item for item in items if isinstance(item, h5py.Dataset))
        return Counter(_crc(np.asarray(array)) for array in arrays if array.dtype.kind != "O")
