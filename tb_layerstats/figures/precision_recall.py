"""The precision-recall image."""

import functools
import threading
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from PIL import Image, ImageColor, ImageDraw, ImageFont

from tb_layerstats.figures.png import image_png
from tb_layerstats.measure.precision_recall import RECALLS, Curve, macro_average

MOST_CLASSES = 10
WORST = 5
# Paul Tol's "muted" scheme and an orange: safe for colour-blind readers.
_COLOURS = (
    *("#cc6677", "#332288", "#ddcc77", "#117733", "#88ccee"),
    *("#882255", "#44aa99", "#999933", "#aa4499", "#ee7733"),
)
_DPI = 100
_lock = threading.Lock()


def legend_rows(curves: list[Curve]) -> list[tuple[str, float, np.ndarray]]:
    """What is drawn: name, average precision and curve. The first row is the headline."""
    if len(curves) == 1:
        name = f"class {curves[0].label}" if curves[0].label else "model"
        return [(name, curves[0].average_precision, curves[0].precisions)]
    shown = curves
    if len(curves) > MOST_CLASSES:
        shown = sorted(curves, key=lambda curve: curve.average_precision)[:WORST]
    macro = np.mean([curve.precisions for curve in curves], axis=0)
    return [
        ("macro", macro_average(curves), macro),
        *((f"class {curve.label}", curve.average_precision, curve.precisions) for curve in shown),
    ]


def precision_recall_png(curves: list[Curve], title: str) -> bytes:
    if len(curves) > MOST_CLASSES:
        title += f"; worst {WORST} of {len(curves):,} classes"
    base_rate = float(np.mean([curve.base_rate for curve in curves]))
    rows = [*legend_rows(curves), ("base rate", base_rate, np.full(len(RECALLS), base_rate))]
    with _lock:
        return _canvas(len(rows)).draw(title, rows)


class _Canvas:
    """Axes and legend are drawn once, and only what changes is drawn over a copy of them.

    A whole figure costs a tenth of a second, as much as the rest of a small model's measurement.
    Most of that goes into text, so Pillow writes the title and the legend.
    """

    def __init__(self, rows: int) -> None:
        self._figure = figure = Figure(figsize=(6.4, 4.0), dpi=_DPI, facecolor="white")
        self._agg: Any = FigureCanvasAgg(figure)
        axes = figure.add_axes((0.095, 0.125, 0.615, 0.775))
        axes.set(xlim=(0, 1.005), ylim=(0, 1.02), xlabel="Recall", ylabel="Precision")
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="#e8e8e8")
        figure.text(0.975, 0.87, "average precision", ha="right", color="#555555", size=9)
        styles: list[dict[str, Any]] = [
            {"color": "#212121", "linewidth": 2.4},
            *({"color": colour, "linewidth": 1.3} for colour in _COLOURS[: rows - 2]),
            {"color": "#777777", "linewidth": 1.1, "linestyle": "--"},
        ]
        self._lines: list[Line2D] = []
        for row, style in enumerate(styles):
            y = _legend_height(row)
            figure.add_artist(Line2D([0.728, 0.762], [y + 0.01] * 2, **style))
            self._lines += axes.plot(RECALLS, RECALLS, animated=True, **style)
        self._agg.draw()
        self._background = self._agg.copy_from_bbox(figure.bbox)

    def draw(self, title: str, rows: list[tuple[str, float, np.ndarray]]) -> bytes:
        self._agg.restore_region(self._background)
        for line, (_, _, curve) in reversed(list(zip(self._lines, rows, strict=True))):
            line.set_ydata(curve)
            self._figure.draw_artist(line)
        image = Image.fromarray(np.asarray(self._agg.buffer_rgba())).convert("RGB")
        _write(image, 0.095, 0.935, title, 10.5)
        for row, (name, value, _) in enumerate(rows):
            _write(image, 0.772, _legend_height(row), name, 9)
            _write(image, 0.915, _legend_height(row), f"{value:.3f}", 9)
        # With a palette, the file takes a quarter of the time to make, and under half the space.
        return image_png(image.quantize(palette=_palette(), dither=Image.Dither.NONE))


def _legend_height(row: int) -> float:
    return 0.815 - 0.06 * row


def _write(image: Image.Image, x: float, y: float, text: str, points: float) -> None:
    """As `Figure.text` would."""
    place = round(x * image.width), round((1 - y) * image.height)
    ImageDraw.Draw(image).text(place, text, "black", _font(points), anchor="ls")


@functools.cache
def _palette() -> Image.Image:
    """White, and the shades between it and each ink. Pillow would take a fainter one for white."""
    inks = np.array([ImageColor.getrgb(colour) for colour in (*_COLOURS, "black")])
    shades = 255 + (inks[:, None] - 255) * np.linspace(0.125, 1, 16)[:, None]
    greys = np.arange(0, 240, 8).repeat(3)
    image = Image.new("P", (1, 1))
    image.putpalette(np.r_[[255] * 3, shades.round().ravel(), greys].astype(np.uint8).tobytes())
    return image


@functools.cache
def _font(points: float) -> ImageFont.FreeTypeFont:
    path = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")
    return ImageFont.truetype(str(path), points * _DPI / 72, layout_engine=ImageFont.Layout.BASIC)


@functools.lru_cache(maxsize=4)
def _canvas(rows: int) -> _Canvas:
    # The user's own style, which may even ask for LaTeX, is not for this image.
    defaults: Any = {k: v for k, v in matplotlib.rcParamsDefault.items() if k != "backend"}
    with matplotlib.rc_context(defaults):
        return _Canvas(rows)
