"""A GIF with one palette for all frames, so that nothing flickers and still parts cost nothing."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

_COLORS = 255
"""One index is left for the pixels that a frame takes from the one before."""
_EXACT = 56
"""The commonest colours, those of the background and of fills, are kept as they are."""


def write(
    pictures: Iterator[np.ndarray],
    samples: Sequence[np.ndarray],
    seconds: Sequence[float],
    path: Path,
) -> None:
    """The palette is fitted to `samples`."""
    palette = _palette(samples)
    nearest = np.full(1 << 24, -1, np.int16)

    def indexed(picture: np.ndarray) -> Image.Image:
        # Pillow's own look-up is coarse enough to turn white into grey.
        codes = _codes(picture)
        new = np.unique(codes[nearest[codes] < 0])
        for part in np.array_split(new, len(new) // 4096 + 1):
            nearest[part] = np.square(_colors(part)[:, None] - palette).sum(axis=2).argmin(axis=1)
        image = Image.fromarray(nearest[codes].astype(np.uint8))
        image.putpalette(palette.astype(np.uint8).tobytes())
        return image

    images = map(indexed, pictures)
    durations = [10 * round(100 * each) for each in seconds]
    next(images).save(
        path,
        "GIF",
        save_all=True,
        append_images=images,
        duration=durations if len(durations) > 1 else durations[0],
        loop=0,
    )


def _palette(samples: Sequence[np.ndarray]) -> np.ndarray:
    codes, counts = np.unique([_codes(sample) for sample in samples], return_counts=True)
    exact = _colors(codes[np.argsort(-counts)[:_EXACT]])
    # By the root of their counts, or the background would claim most of the palette.
    pixels = np.repeat(_colors(codes), np.sqrt(counts).astype(int), axis=0).astype(np.uint8)
    reduced = Image.fromarray(pixels[None]).quantize(_COLORS - _EXACT, kmeans=2)
    rest = np.reshape(reduced.getpalette() or [], (-1, 3))[: _COLORS - _EXACT]
    return np.unique(np.vstack([exact, rest]), axis=0).astype(np.int32)


def _codes(picture: np.ndarray) -> np.ndarray:
    red, green, blue = np.moveaxis(picture.astype(np.int32), -1, 0)
    return np.asarray(red << 16 | green << 8 | blue)


def _colors(codes: np.ndarray) -> np.ndarray:
    return np.stack([codes >> 16, codes >> 8 & 255, codes & 255], axis=-1)
