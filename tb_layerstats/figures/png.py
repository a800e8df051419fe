"""PNG files for image summaries."""

import io
from typing import TYPE_CHECKING

from PIL import Image

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def figure_png(figure: "Figure") -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="png")
    return file.getvalue()


def image_png(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, format="png", compress_level=2)
    return file.getvalue()
