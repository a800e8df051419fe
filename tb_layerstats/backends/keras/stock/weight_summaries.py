"""What `histogram_freq` and `write_images` write, under the stock tags."""

import math

import keras
import numpy as np
from PIL import Image

from tb_layerstats.backends.keras.model.variables import is_real, read
from tb_layerstats.figures.png import image_png
from tb_layerstats.stats.histogram import histogram
from tb_layerstats.storage import summaries

MOST_PIXELS = 4096
MOST_TILES = 64
"""Both along one side of an image."""


def weight_summaries(model: keras.Model, images: bool) -> list[summaries.Value]:
    values = []
    for weight in (w for layer in model.layers for w in layer.weights if is_real(w)):
        name, value = weight.path.replace(":", "_"), read(weight)
        values.append(summaries.stock_histogram(f"{name}/histogram", histogram(value)))
        if images and value.size > 1:
            png = image_png(Image.fromarray(weight_image(value)))
            values.append(summaries.image(f"{name}/image", png))
    return values


def weight_image(value: np.ndarray) -> np.ndarray:
    """Black is the least value and white the greatest.

    A convolution has one tile for each input (rows) and output (columns), or one colour tile for
    each output if it has three inputs.
    """
    if value.ndim < 3 or math.prod(value.shape[:-2]) == 1:
        matrix = value.reshape(-1, value.shape[-1])
        matrix = matrix.T if len(matrix) > matrix.shape[1] else matrix
        return _normalised(matrix[:MOST_PIXELS, :MOST_PIXELS])
    kernel = value.reshape(-1, *value.shape[-3:])[:MOST_TILES, :MOST_TILES, :MOST_TILES]
    height, width, inputs, _ = kernel.shape
    if inputs not in (1, 3):
        return _tiled(_normalised(kernel[..., :MOST_TILES]).transpose(2, 3, 0, 1)[..., None])
    tiles = _normalised(kernel[..., : MOST_TILES**2]).transpose(3, 0, 1, 2)
    columns = math.ceil(math.sqrt(len(tiles)))
    tiles = np.pad(tiles, [(0, -len(tiles) % columns), (0, 0), (0, 0), (0, 0)])
    return _tiled(tiles.reshape(-1, columns, height, width, inputs))


def _normalised(array: np.ndarray) -> np.ndarray:
    array = array.astype(np.float64)
    finite = np.isfinite(array)
    low, high = (array[finite].min(), array[finite].max()) if finite.any() else (0, 0)
    scaled = (np.where(finite, array, low) - low) / (high - low) if high > low else finite * 0.5
    return np.round(255 * scaled).astype(np.uint8)


def _tiled(tiles: np.ndarray) -> np.ndarray:
    """From (rows, columns, height, width, channels), with a black line between tiles."""
    spaced = np.pad(tiles, [(0, 0), (0, 0), (0, 1), (0, 1), (0, 0)])
    rows, columns, height, width, channels = spaced.shape
    image = spaced.transpose(0, 2, 1, 3, 4).reshape(rows * height, columns * width, channels)
    return np.ascontiguousarray(image[:-1, :-1] if channels == 3 else image[:-1, :-1, 0])
