"""Figures as images that turn dark with the page around them.

Within an image, `prefers-color-scheme` gives the `color-scheme` of the element that shows it. An
image also keeps its ids and its style to itself, which an inline SVG would not.
"""

import base64
import functools
import io
import re

import matplotlib
import numpy as np
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from tb_layerstats.figures import steps, style
from tb_layerstats.reporting.markup import escaped
from tb_layerstats.reporting.panels import INK, TONES

_PAINT = re.compile(r"(fill|stroke): (#[0-9a-f]{6})")


def new_figure(width: float = 5, height: float = 3) -> Figure:
    return Figure(figsize=(width, height), layout="constrained")


def image(figure: Figure, description: str) -> str:
    file = io.StringIO()
    figure.savefig(file, format="svg", metadata={"Date": None})
    svg, dark = re.sub(r"\s*\n\s*", " ", file.getvalue()), _dark_colors()
    rules = "".join(
        f'[style*="{paint}: {color}"]{{{paint}:{dark[color]}!important}}'
        for paint, color in dict.fromkeys(_PAINT.findall(svg))
        if color in dark
    )
    rules += f'text[style*="{style.GREY}"]{{fill:#b0b0b0!important}}'
    svg = svg.replace("</style>", f"@media (prefers-color-scheme:dark){{{rules}}}</style>", 1)
    data = base64.b64encode(svg.encode()).decode()
    return f'<img alt="{escaped(description)}" src="data:image/svg+xml;base64,{data}">'


@functools.cache
def _dark_colors() -> dict[str, str]:
    """Each colour of a light figure that a dark one replaces. Layers keep their order."""
    shades, viridis = np.linspace(0, 1, 1024), matplotlib.colormaps["viridis"]
    darker = np.interp(shades, style.LIGHT_SHADES, style.DARK_SHADES)
    layers = dict(zip(map(to_hex, viridis(shades)), map(to_hex, viridis(darker)), strict=True))
    return layers | {
        "#ffffff": "#303030",
        INK: "#e8e8e8",
        steps.LINE: "#a9bcd6",
        TONES["warning"]: "#ffb74d",
    }
