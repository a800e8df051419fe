"""Shrinks wide activations to a few hundred columns that keep the distances between examples."""

import functools
import math

import numpy as np

COLUMNS = 509
"""It is a prime, so that the positions of one channel spread over all columns."""
WIDEST = (1 << 17) - 1
"""A wider example is first folded to this prime width, which keeps its variance to about 0.4%."""
_LEVELS = 32767


class Sketch:
    """Each unit is added, with a fixed random sign, into column `index mod COLUMNS`."""

    def __init__(self) -> None:
        self._origin: np.ndarray | None = None
        self._pieces: list[tuple[np.ndarray, np.ndarray]] = []

    def add(self, rows: np.ndarray) -> None:
        self.add_folded(fold(rows, COLUMNS))

    def add_signed(self, rows: np.ndarray) -> None:
        """Takes rows that an earlier fold has given their signs."""
        whole = rows.shape[1] - rows.shape[1] % COLUMNS
        folded = rows[:, :whole].reshape(len(rows), -1, COLUMNS).sum(axis=1)
        folded[:, : rows.shape[1] - whole] += rows[:, whole:]
        self.add_folded(folded)

    def add_folded(self, folded: np.ndarray) -> None:
        """`folded` may lack the columns into which nothing was added."""
        if self._origin is None:
            self._origin = np.nan_to_num(folded[0], nan=0, posinf=0, neginf=0)
        # Shifted and scaled, int16 errs far less than the sketch does, in half the memory.
        folded = folded - self._origin
        scale = np.abs(folded).max(axis=1, keepdims=True)
        scale[scale == 0] = 1
        folded /= scale
        folded *= _LEVELS
        with np.errstate(invalid="ignore"):  # A row with NaN gets it back from its scale.
            self._pieces.append((np.rint(folded, out=folded).astype(np.int16), scale))

    def matrix(self) -> np.ndarray:
        """Gives a row for each example. It is not finite if the example's activations were not."""
        levels, scales = map(np.concatenate, zip(*self._pieces, strict=True))
        matrix = np.divide(levels, _LEVELS, dtype=scales.dtype)
        matrix *= scales
        return matrix


def fold(rows: np.ndarray, columns: int) -> np.ndarray:
    signs = _signs(1 << (rows.shape[1] - 1).bit_length())[: rows.shape[1]]
    rest = rows.shape[1] % columns
    whole = rows.shape[1] - rest
    folded = np.einsum(
        "nkc,kc->nc",
        rows[:, :whole].reshape(len(rows), -1, columns),
        signs[:whole].reshape(-1, columns),
    )
    folded[:, :rest] += rows[:, whole:] * signs[whole:]
    return folded


def fold_part(part: np.ndarray, number: int) -> np.ndarray:
    """An example that comes in parts is folded to the sum of their folds, which is one row."""
    folded = fold(part.reshape(1, -1), WIDEST)
    folded *= _signs(2 * WIDEST + 2)[part_signs(number)]
    return folded


def part_signs(number: int) -> slice:
    """Each part's fold gets signs of its own, so that like parts do not add up in step.

    They are a stretch of the table. Evenly spaced stretches would still be correlated.
    """
    start = pow(number + 2, 7, WIDEST)
    return slice(start, start + WIDEST)


@functools.cache
def _signs(size: int) -> np.ndarray:
    return sign_bytes(size).astype(np.float32)


def sign_bytes(size: int) -> np.ndarray:
    # A bit generator's raw stream is the same in every NumPy release.
    words = np.random.PCG64(0).random_raw(math.ceil(size / 64)).astype("<u8")
    return 1 - 2 * np.unpackbits(words.view(np.uint8)).view(np.int8)
