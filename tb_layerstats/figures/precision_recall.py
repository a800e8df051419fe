"""The precision-recall image."""

import functools
import threading
from typing import Any

import matplotlib
import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Text

from tb_layerstats.figures.png import array_png
from tb_layerstats.measure.precision_recall import RECALLS, Curve, macro_average

MOST_CLASSES = 10
WORST = 5
# Paul Tol's "muted" scheme and an orange: safe for colour-blind readers.
_COLOURS = (
    *("#cc6677", "#332288", "#ddcc77", "#117733", "#88ccee"),
    *("#882255", "#44aa99", "#999933", "#aa4499", "#ee7733"),
)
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
        canvas = _canvas(tuple(name for name, _, _ in rows))
        return canvas.draw(title, rows)


class _Canvas:
    """Axes and legend are drawn once, and only what changes is drawn over a copy of them.

    A whole figure costs a tenth of a second, as much as the rest of a small model's measurement.
    """

    def __init__(self, names: tuple[str, ...]) -> None:
        self._figure = figure = Figure(figsize=(6.4, 4.0), dpi=100, facecolor="white")
        self._agg: Any = FigureCanvasAgg(figure)
        axes = figure.add_axes((0.095, 0.125, 0.615, 0.775))
        axes.set(xlim=(0, 1.005), ylim=(0, 1.02), xlabel="Recall", ylabel="Precision")
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="#e8e8e8")
        self._title = figure.text(0.095, 0.935, "", size=10.5, animated=True)
        figure.text(0.975, 0.87, "average precision", ha="right", color="#555555", size=9)
        styles: list[dict[str, Any]] = [
            {"color": "#212121", "linewidth": 2.4},
            *({"color": colour, "linewidth": 1.3} for colour in _COLOURS[: len(names) - 2]),
            {"color": "#777777", "linewidth": 1.1, "linestyle": "--"},
        ]
        self._lines: list[Line2D] = []
        self._numbers: list[Text] = []
        for row, (name, style) in enumerate(zip(names, styles, strict=True)):
            y = 0.815 - 0.06 * row
            figure.add_artist(Line2D([0.728, 0.762], [y + 0.01] * 2, **style))
            figure.text(0.772, y, name, size=9)
            self._numbers.append(figure.text(0.915, y, "", size=9, animated=True))
            self._lines += axes.plot(RECALLS, RECALLS, animated=True, **style)
        self._agg.draw()
        self._background = self._agg.copy_from_bbox(figure.bbox)

    def draw(self, title: str, rows: list[tuple[str, float, np.ndarray]]) -> bytes:
        self._agg.restore_region(self._background)
        self._title.set_text(title)
        for line, number, (_, value, curve) in zip(self._lines, self._numbers, rows, strict=True):
            line.set_ydata(curve)
            number.set_text(f"{value:.3f}")
        for artist in (*reversed(self._lines), *self._numbers, self._title):
            self._figure.draw_artist(artist)
        return array_png(np.asarray(self._agg.buffer_rgba())[..., :3])


@functools.lru_cache(maxsize=4)
def _canvas(names: tuple[str, ...]) -> _Canvas:
    # The user's own style, which may even ask for LaTeX, is not for this image.
    defaults: Any = {k: v for k, v in matplotlib.rcParamsDefault.items() if k != "backend"}
    with matplotlib.rc_context(defaults):
        return _Canvas(names)
