"""A matrix's largest singular value σ₁, from a bounded number of passes over it."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from tb_layerstats.stats import Array
from tb_layerstats.stats.blocks import float_type
from tb_layerstats.stats.threads import in_parts, one_blas_thread

GRAM = 512
"""Up to this many columns, one product of the matrix with itself costs less than the passes."""
_EXACT = 48
"""Up to this many, it is cheapest to find all the eigenvalues of that product."""
_BLOCK = 1 << 17
MOST_STEPS = 32
"""This many steps of Lanczos find a value just above a dense bulk. An outlier takes 8 or 12."""
SQUARINGS = 9
"""An accelerator squares WᵀW this many times instead, which is about as exact."""


def spectral_norm(value: np.ndarray, unit_axis: int, largest: float) -> float:
    """Reads `value` as units × everything else. It must be finite, with max |x| `largest` > 0."""
    units = value.shape[unit_axis]
    if unit_axis == 0:
        matrix = value.reshape(units, -1)
    else:
        matrix = np.moveaxis(value, unit_axis, -1).reshape(-1, units)
    matrix = matrix.astype(float_type(value.dtype), copy=False)
    scale = 1.0 if 1e-10 < largest < 1e10 else largest  # The squares must fit into float32.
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

    with one_blas_thread():
        if columns > GRAM:
            return scale * math.sqrt(_lanczos(multiply, columns, 4))
        gram = np.sum(in_parts(lambda part: part.T @ part, tall), axis=0)
        if columns > _EXACT:
            return scale * math.sqrt(_lanczos(lambda v: gram @ v.astype(gram.dtype), columns, 12))
        return scale * math.sqrt(np.linalg.eigvalsh(gram.astype(np.float64))[-1])


def lanczos_steps(
    dot: Callable[[Array, Array], Array], multiply: Callable[[Array], Array], vector: Array
) -> Iterator[tuple[Array, Array]]:
    """Yields each entry on the diagonal of Lanczos's tridiagonal matrix, and the one below it.

    `multiply(v)` is WᵀWv. The largest value needs no reorthogonalisation.
    """
    previous = 0.0
    for _ in range(MOST_STEPS):
        following = multiply(vector) - previous
        along = dot(following, vector)
        following = following - along * vector
        length = dot(following, following) ** 0.5
        yield along, length
        previous, vector = length * vector, following / length


def _lanczos(multiply: Callable[[np.ndarray], np.ndarray], size: int, every: int) -> float:
    """Returns σ₁² once it has converged. Looking at that takes as long as a few small steps."""
    tridiagonal = np.zeros((MOST_STEPS + 1, MOST_STEPS + 1))
    for step, (along, length) in enumerate(lanczos_steps(np.dot, multiply, first_vector(size)), 1):
        tridiagonal[step - 1, step - 1], tridiagonal[step, step - 1] = along, length
        is_spent = length <= 1e-7 * along
        if is_spent or step == MOST_STEPS or (step >= 8 and step % every == 0):
            values, vectors = np.linalg.eigh(tridiagonal[:step, :step])
            if is_spent or length * abs(vectors[-1, -1]) < 1e-4 * values[-1]:
                break
    return float(values[-1])


def first_vector(size: int) -> np.ndarray:
    # A bit generator's raw stream is the same in every NumPy release.
    vector = np.random.PCG64(0).random_raw(size) / 2.0**63 - 1
    return vector / math.sqrt(vector @ vector)


def top_of_steps(alongs: np.ndarray, lengths: np.ndarray) -> float:
    """Returns σ₁² from all of `lanczos_steps`, which a device takes without stopping early."""
    is_spent = ~(lengths > 1e-6 * alongs.max(where=np.isfinite(alongs), initial=0))
    steps = int(is_spent.argmax()) + 1 if is_spent.any() else len(alongs)
    tridiagonal = np.diag(alongs[:steps]) + np.diag(lengths[: steps - 1], -1)
    return float(np.linalg.eigvalsh(tridiagonal.astype(np.float64))[-1])


def top_of_squarings(traces: np.ndarray) -> float:
    """Returns σ₁² from the trace of G = WᵀW, and those after each G ← (G / trace G)².

    The last trace stands for the largest value of the matrix before it. That is exact where the
    values at the top are equal, or one stands out.
    """
    weights = 0.5 ** np.minimum(np.arange(len(traces)), len(traces) - 2)
    return math.exp(float(weights @ np.log(traces.astype(np.float64))))
