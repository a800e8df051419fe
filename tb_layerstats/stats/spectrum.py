"""A matrix's largest singular value σ₁, from a bounded number of passes over it."""

import math
from collections.abc import Callable

import numpy as np

from tb_layerstats.stats import blas
from tb_layerstats.stats.blocks import float_type
from tb_layerstats.stats.threads import in_parts

GRAM = 512
"""Up to this many columns, one product of the matrix with itself costs less than the passes."""
_EXACT = 48
_BLOCK = 1 << 17
MOST_STEPS = 32
"""They find a value just above a dense bulk of others. One that stands out takes 8 or 12."""
SQUARINGS = 9
"""Of WᵀW, on an accelerator. They are about as exact as those steps."""


def spectral_norm(value: np.ndarray, unit_axis: int, largest: float) -> float:
    """Of `value` as units × everything else. It is finite, with the largest entry `largest` > 0."""
    units = value.shape[unit_axis]
    if unit_axis == 0:
        matrix = value.reshape(units, -1)
    else:
        matrix = np.moveaxis(value, unit_axis, -1).reshape(-1, units)
    matrix = matrix.astype(float_type(value.dtype), copy=False)
    scale = scale_for(largest)
    if scale != 1:
        matrix = np.divide(matrix, scale, dtype=np.float64)
    tall = matrix.T if matrix.shape[0] < matrix.shape[1] else matrix
    columns = tall.shape[1]

    def multiply(vector: np.ndarray) -> np.ndarray:
        narrow, rows = vector.astype(tall.dtype), max(_BLOCK // columns, 64)

        def of_part(part: np.ndarray) -> np.ndarray:
            # A block is still in the cache for its second product.
            blocks = (part[start : start + rows] for start in range(0, len(part), rows))
            return sum((block @ narrow @ block for block in blocks), np.zeros(columns))

        return np.sum(in_parts(of_part, tall), axis=0)

    with blas.one_thread():
        if columns <= GRAM:
            square = top_of_gram(np.sum(in_parts(lambda part: part.T @ part, tall), axis=0))
        else:
            square = lanczos(multiply, columns)
    return scale * math.sqrt(square)


def scale_for(largest: float) -> float:
    """What to divide a matrix by, so that its squares stay well inside float32's range."""
    return 1.0 if 1e-10 < largest < 1e10 else largest


def top_of_gram(gram: np.ndarray) -> float:
    """σ₁² of W, given WᵀW."""
    if len(gram) <= _EXACT:
        return float(np.linalg.eigvalsh(gram.astype(np.float64))[-1])
    return lanczos(lambda vector: gram @ vector.astype(gram.dtype), len(gram))


def lanczos(multiply: Callable[[np.ndarray], np.ndarray], size: int) -> float:
    """σ₁² of W, where `multiply(v)` is WᵀWv. The largest value needs no reorthogonalisation."""
    vector, previous, length, top = first_vector(size), np.zeros(size), 0.0, 0.0
    tridiagonal = np.zeros((MOST_STEPS + 1, MOST_STEPS + 1))
    for step in range(1, MOST_STEPS + 1):
        following = multiply(vector) - length * previous
        along = tridiagonal[step - 1, step - 1] = float(following @ vector)
        following -= along * vector
        length = tridiagonal[step, step - 1] = math.sqrt(following @ following)
        is_spent = length <= 1e-7 * along
        if is_spent or (step >= 8 and step % 4 == 0):
            values, vectors = np.linalg.eigh(tridiagonal[:step, :step])
            top = float(values[-1])
            if is_spent or length * abs(vectors[-1, -1]) < 1e-4 * top:
                break
        previous, vector = vector, following / length
    return top


def first_vector(size: int) -> np.ndarray:
    # A bit generator's raw stream is the same in every NumPy release.
    vector = np.random.PCG64(0).random_raw(size) / 2.0**63 - 1
    return vector / math.sqrt(vector @ vector)


def top_of_steps(alongs: np.ndarray, lengths: np.ndarray) -> float:
    """What `lanczos` makes of its steps, where all were taken without a look at them."""
    is_spent = ~(lengths > 1e-6 * alongs.max(where=np.isfinite(alongs), initial=0))
    steps = int(is_spent.argmax()) + 1 if is_spent.any() else len(alongs)
    tridiagonal = np.diag(alongs[:steps]) + np.diag(lengths[: steps - 1], -1)
    return float(np.linalg.eigvalsh(tridiagonal.astype(np.float64))[-1])


def top_of_squarings(traces: np.ndarray) -> float:
    """σ₁², from the traces of G = WᵀW and of what repeating G ← (G / trace G)² makes of it.

    The last trace stands for the largest value of the matrix before it. That is exact where the
    values at the top are equal, or one stands out.
    """
    weights = 0.5 ** np.minimum(np.arange(len(traces)), len(traces) - 2)
    return math.exp(float(weights @ np.log(traces.astype(np.float64))))
