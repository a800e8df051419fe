"""Histograms as TensorBoard stores them: rows of (left edge, right edge, count)."""

import math
from collections.abc import Iterable

import numpy as np
from PIL import Image

from tb_layerstats.stats.blocks import FEW, Block, finite_blocks, raw_blocks
from tb_layerstats.stats.moments import Moments
from tb_layerstats.stats.threads import in_parts

BUCKETS = 30
MOST_CELLS = 40
_ROUNDING = 2.0**-21  # This is more than three roundings of float32.


def histogram(
    array: np.ndarray, buckets: int = BUCKETS, moments: Moments | None = None
) -> np.ndarray:
    """The buckets of `tf.summary.histogram`, over the finite values.

    If the array's `moments` are given, no pass is needed to find its extremes.
    """
    if moments is not None:
        low, high, finite = moments.low, moments.high, moments.finite
    else:
        low, high, finite = math.inf, -math.inf, 0
        for block in finite_blocks(array):
            low, high = min(low, block.low), max(high, block.high)
            finite += block.values.size
    counts = np.zeros(buckets + 1, np.int64)
    if not finite or not buckets or low == high:
        counts[buckets - 1] = finite
    elif finite == array.size <= FEW:
        counts = np.bincount(_exact_indices(array.ravel(), low, high, buckets), None, buckets + 1)
        counts[-2] += counts[-1]
    else:

        def of_part(part: np.ndarray) -> np.ndarray:
            blocks = (b if finite == array.size else b[np.isfinite(b)] for b in raw_blocks(part))
            return np.sum([_count(values, low, high, buckets) for values in blocks], axis=0)

        counts += np.sum(in_parts(of_part, array), axis=0)
        counts[-2] += counts[-1]  # The last bucket is closed on the right.
    return even_buckets(low, high, counts[:-1])


def histograms(rows: np.ndarray) -> np.ndarray:
    """Gives the `histogram` of each row. The rows are float64 copies of finite float32 values."""
    low, high = rows.min(axis=1, keepdims=True), rows.max(axis=1, keepdims=True)
    width = (high - low) / BUCKETS
    offsets = rows - low
    offsets /= np.where(width, width, 1)
    indices = np.minimum(offsets, BUCKETS - 1, out=offsets).astype(np.intp)
    indices += np.arange(len(rows))[:, None] * BUCKETS + (BUCKETS - 1) * (width == 0)
    counts = np.bincount(indices.ravel(), minlength=len(rows) * BUCKETS).reshape(-1, BUCKETS)
    edges = np.hstack([np.arange(BUCKETS) * width + low, high])
    return np.stack([edges[:, :-1], edges[:, 1:], counts], axis=2)


def even_buckets(low: float, high: float, counts: np.ndarray) -> np.ndarray:
    rows, size = np.zeros((len(counts), 3)), len(counts)
    if np.count_nonzero(counts):
        shrink = _shrink(low, high)
        # These are the edges of `np.linspace`, which takes several times as long.
        edges = np.arange(size + 1.0)
        edges *= (high * shrink - low * shrink) / size
        edges += low * shrink
        edges[-1] = high * shrink
        edges /= shrink
        rows[:, 0], rows[:, 1], rows[:, 2] = edges[:-1], edges[1:], counts
    return rows


class GridHistogram:
    """A histogram of data that arrives in pieces and cannot be kept.

    Edges are multiples of a power of two, so buckets merge exactly as the range grows. Counts
    are exact; there are 20 to 40 buckets instead of 30.
    """

    def __init__(self) -> None:
        self._low, self._high = math.inf, -math.inf
        self._exponent = -1000
        """A value x lies in the cell ⌊x / 2^exponent⌋."""
        self._counts: dict[int, int] = {}

    def add(self, block: Block) -> None:
        self._cover(block.low, block.high)
        first, last = self._cell(block.low), self._cell(block.high)
        if first == last:
            counts = np.array([block.values.size])
        else:
            narrow = abs(self._exponent) < 100
            values = block.values if narrow else block.values.astype(np.float64)
            cells = values * 2.0**-self._exponent
            if first:  # Otherwise no value is negative, and the cast rounds down.
                np.floor(cells, out=cells)
                cells -= first
            counts = _count_bytes(cells.astype(np.uint8), last - first + 1)
        self._add_cells(self._exponent, enumerate(counts.tolist(), first))

    def add_finer(
        self, low: float, high: float, exponent: int, first: int, counts: np.ndarray
    ) -> None:
        """Takes the counts of cells of width 2^`exponent`, from cell `first` on."""
        if low == high:  # A single value must not decide the width of the cells.
            self._cover(low, high)
            self._add_cells(self._exponent, [(self._cell(low), int(counts.sum()))])
        else:
            self._cover(low, high, exponent)
            self._add_cells(exponent, enumerate(counts.tolist(), first))

    def cells(self) -> tuple[int, int, list[int]]:
        """The exponent, the first cell, and the counts of `MOST_CELLS` cells from there."""
        first = min(self._counts, default=0)
        return self._exponent, first, [self._counts.get(first + i, 0) for i in range(MOST_CELLS)]

    def add_grids(
        self, low: float, high: float, exponents: np.ndarray, firsts: np.ndarray, counts: np.ndarray
    ) -> None:
        """Takes the `cells` of other grids, whose values all lie in that range."""
        self._cover(low, high, int(exponents.max()))
        grids, places = np.nonzero(counts)
        cells = (firsts[grids] + places) >> np.minimum(self._exponent - exponents[grids], 63)
        first = int(cells.min())
        sums = np.bincount(cells - first, counts[grids, places]).astype(int)
        self._add_cells(self._exponent, enumerate(sums.tolist(), first))

    def buckets(self) -> np.ndarray:
        if self._low >= self._high:
            counts = np.zeros(BUCKETS)
            counts[-1] = sum(self._counts.values())
            return even_buckets(self._low, self._high, counts)
        cells = range(self._cell(self._low), self._cell(self._high) + 1)
        counts = np.array([self._counts.get(cell, 0) for cell in cells])
        edges = np.ldexp(np.arange(len(cells) + 1.0) + cells.start, self._exponent)
        edges = edges.clip(self._low, self._high)
        if edges[-2] == edges[-1]:  # The maximum is on an edge, so its bucket would have no width.
            counts[-2] += counts[-1]
            counts, edges = counts[:-1], edges[:-1]
        return np.column_stack([edges[:-1], edges[1:], counts])

    def _cell(self, value: float) -> int:
        return math.floor(math.ldexp(value, -self._exponent))

    def _add_cells(self, exponent: int, counts: Iterable[tuple[int, int]]) -> None:
        for cell, count in counts:
            if count:
                cell >>= self._exponent - exponent
                self._counts[cell] = self._counts.get(cell, 0) + count

    def _cover(self, low: float, high: float, least: int = -1000) -> None:
        """Widens the cells to take in the range, and to an exponent of at least `least`."""
        self._low, self._high = min(self._low, low), max(self._high, high)
        before, self._exponent = self._exponent, max(self._exponent, least)
        if largest := max(-self._low, self._high):  # Float64 cannot tell finer cells apart.
            self._exponent = max(self._exponent, math.frexp(largest)[1] - 52)
        if 0 < (span := self._high - self._low) < math.inf:  # This only shortens the search.
            self._exponent = max(self._exponent, math.frexp(span)[1] - 7)
        while self._cell(self._high) - self._cell(self._low) >= MOST_CELLS:
            self._exponent += 1
        if self._exponent != before:
            finer, self._counts = self._counts, {}
            self._add_cells(before, finer.items())


def _shrink(low: float, high: float) -> float:
    """A factor that keeps `high − low` finite."""
    return 1.0 if high - low < math.inf else 0.25


def _count(values: np.ndarray, low: float, high: float, buckets: int) -> np.ndarray:
    if values.dtype != np.float32 or buckets > 254 or not 1e-30 < high - low < 1e30:
        return np.bincount(_exact_indices(values, low, high, buckets), minlength=buckets + 1)
    # Float32 is three times as fast. Round both ways, and redo the few values that disagree.
    scale = buckets / (high - low)
    offsets = values - np.float32(low)
    indices = (offsets * np.float32(scale * (1 - _ROUNDING))).astype(np.uint8)
    offsets *= np.float32(scale * (1 + _ROUNDING))
    unsure = indices != offsets.astype(np.uint8)
    if unsure.any():
        indices[unsure] = _exact_indices(values[unsure], low, high, buckets)
    return _count_bytes(indices, buckets + 1)


def _exact_indices(values: np.ndarray, low: float, high: float, buckets: int) -> np.ndarray:
    shrink = _shrink(low, high)
    width = max((high * shrink - low * shrink) / buckets, math.ulp(0))
    offsets = values.astype(np.float64)
    if shrink != 1:
        offsets *= shrink
    offsets -= low * shrink
    offsets /= width
    return np.minimum(offsets, buckets, out=offsets).astype(np.intp)


def _count_bytes(indices: np.ndarray, size: int) -> np.ndarray:
    if indices.size < 1 << 14:
        return np.bincount(indices, minlength=size)
    # Pillow counts twice as fast as NumPy, and lets other threads run meanwhile. Each band has
    # its own counters, so equal values in a row do not wait for one another.
    pixels = indices.size // 4
    bands = Image.frombuffer("RGBA", (pixels, 1), indices, "raw", "RGBA", 0, 1).histogram()
    counts = [sum(bands[index::256]) for index in range(size)]
    for index in indices[4 * pixels :].tolist():
        counts[index] += 1
    return np.array(counts)
