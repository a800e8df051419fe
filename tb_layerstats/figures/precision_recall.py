"""The precision-recall image.

One is drawn and stored at every measurement. Importing matplotlib alone would take as long as all
of a small model's measurements, so Pillow draws it, in the 16 colours that make the smallest file.
"""

import functools
import importlib.util
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw, ImageFont

from tb_layerstats.figures.png import drawing_png
from tb_layerstats.stats.precision_recall import RECALLS, Curves

_GREYS = ("ffffff", "e8e8e8", "aaaaaa", "555555", "000000")
_GRID, _LIGHT, _DARK, _BLACK = range(1, len(_GREYS))
# Paul Tol's "muted" scheme and an orange: safe for colour-blind readers.
_COLOURS = (
    *("cc6677", "332288", "ddcc77", "117733", "88ccee"),
    *("882255", "44aa99", "999933", "aa4499", "ee7733"),
)
_DPI = 100
_WIDTH, _HEIGHT = 640, 400
_LEFT, _RIGHT, _BOTTOM, _TOP = 61, 453, 350, 46
"""Where the axes reach 0 and 1, in pixels from the top left."""
_TICKS = np.linspace(0, 1, 6)


def legend_rows(curves: Curves) -> list[tuple[str, float, np.ndarray]]:
    """The name, average precision and curve of each line. The first is for the whole output."""
    named = [(f"class {curve.label}", curve) for curve in curves.shown]
    if curves.classes > 1:
        named.insert(0, ("macro", curves.macro))
    elif not curves.shown[0].label:
        named = [("model", curves.macro)]
    return [(name, curve.average_precision, curve.precisions) for name, curve in named]


def precision_recall_png(curves: Curves, title: str) -> bytes:
    if curves.classes > len(curves.shown):
        title += f"; worst {len(curves.shown)} of {curves.classes:,} classes"
    rows, base_rate = legend_rows(curves), curves.macro.base_rate
    image = _axes().copy()
    _dashes(image, _LEFT, _RIGHT, _y(base_rate))
    _dashes(image, 466, 488, _legend_y(len(rows)) - 4)
    for row in reversed(range(len(rows))):
        ink, width = (len(_GREYS) + row - 1, 2) if row else (_BLACK, 3)
        _line(image, _x(RECALLS), _y(rows[row][2]), ink, width)
        _line(image, [466, 488], [_legend_y(row) - 4] * 2, ink, width)
    _write(image, _LEFT, 26, title, 10.5)
    for row, (name, value) in enumerate([*(each[:2] for each in rows), ("base rate", base_rate)]):
        _write(image, 494, _legend_y(row), name, 9)
        _write(image, 586, _legend_y(row), f"{value:.3f}", 9)
    return drawing_png(np.asarray(image), bytes.fromhex("".join(_GREYS + _COLOURS)))


@functools.cache
def _axes() -> Image.Image:
    """Draws the axes, which all images share. A pixel is an index into the greys and colours."""
    image = Image.new("L", (_HEIGHT, _WIDTH))
    _write(image, _HEIGHT - _y(0.5), 20, "Precision", align=0.5)
    image = image.transpose(Image.Transpose.ROTATE_90)
    for tick, x, y in zip(_TICKS, _x(_TICKS), _y(_TICKS), strict=True):
        _line(image, [x, x], [_BOTTOM, _TOP], _GRID)
        _line(image, [_LEFT, _RIGHT], [y, y], _GRID)
        _line(image, [x, x], [_BOTTOM, _BOTTOM + 5])
        _line(image, [_LEFT - 5, _LEFT], [y, y])
        _write(image, x, _BOTTOM + 20, f"{tick:.1f}", align=0.5)
        _write(image, _LEFT - 10, y + 5, f"{tick:.1f}", align=1)
    _line(image, [_LEFT, _LEFT, _RIGHT], [_TOP, _BOTTOM, _BOTTOM])
    _write(image, _x(0.5), 390, "Recall", align=0.5)
    _write(image, 624, 52, "average precision", 9, align=1)
    return image


def _x(recall: ArrayLike) -> np.ndarray:
    return _LEFT + np.multiply(recall, _RIGHT - _LEFT)


def _y(precision: ArrayLike) -> np.ndarray:
    return _BOTTOM + np.multiply(precision, _TOP - _BOTTOM)


def _legend_y(row: int) -> int:
    return 74 + 24 * row


def _line(
    image: Image.Image, x: ArrayLike, y: ArrayLike, ink: int = _BLACK, width: int = 1
) -> None:
    ImageDraw.Draw(image).line(np.column_stack([x, y]).round().ravel().tolist(), ink, width)


def _dashes(image: Image.Image, left: int, right: int, y: ArrayLike) -> None:
    pen, level = ImageDraw.Draw(image), round(np.asarray(y).item())
    for x in range(left, right, 8):
        pen.line([x, level, min(x + 4, right), level], _DARK)


def _write(
    image: Image.Image, x: ArrayLike, y: ArrayLike, text: str, points: float = 10, align: float = 0
) -> None:
    """`y` is the baseline, and `align` the share of the text that lies to the left of `x`."""
    inks = np.hstack([_letter(character, points) for character in text])
    left = round(np.asarray(x).item() - align * inks.shape[1])
    top = round(np.asarray(y).item()) - _font(points).getmetrics()[0]
    image.paste(Image.fromarray(inks), (left, top))


@functools.cache
def _letter(character: str, points: float) -> np.ndarray:
    """Returns a character's pixels, in the palette's greys."""
    font = _font(points)
    cover = Image.new("L", (round(font.getlength(character)), sum(font.getmetrics())))
    ImageDraw.Draw(cover).text((0, 0), character, 255, font)
    greys = np.array([0, _LIGHT, _DARK, _BLACK], np.uint8)
    return greys[np.rint(np.asarray(cover) / 85).astype(int)]


@functools.cache
def _font(points: float) -> ImageFont.FreeTypeFont:
    """The font of the other figures, found without importing matplotlib."""
    size, package = points * _DPI / 72, importlib.util.find_spec("matplotlib")
    path = Path((package and package.origin) or "").parent / "mpl-data/fonts/ttf/DejaVuSans.ttf"
    # If the file is missing, Pillow looks for the same name among the system's fonts.
    return ImageFont.truetype(str(path), size, layout_engine=ImageFont.Layout.BASIC)
