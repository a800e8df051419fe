"""The decision boundary of a classifier with two inputs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from tb_layerstats.replay import predictions
from tb_layerstats.replay.layout import Snapshot
from tb_layerstats.replay.plane import SIDE, borders, plane_of
from tb_layerstats.replay.scene import Scene, Unfit, gather
from tb_layerstats.replay.views import base


class Boundary(base.View):
    def __init__(self, scene: Scene, argument: str) -> None:
        reasons = []
        for each in predictions.choose(scene, argument):
            try:
                self._plane = plane_of(scene, each.probe)
                if each.labels is None:
                    raise Unfit("it needs a classifier that gives each example one class")
            except Unfit as reason:
                reasons.append(reason)
                continue
            self._source, self._labels = each, each.labels
            break
        else:
            raise reasons[0]
        self._suffix = base.suffix(argument)
        self.classes = base.named(self._source)
        self._colors = base.class_colors(self._source.classes)
        self._frames: list[tuple[np.ndarray | None, list[np.ndarray]]] = []

    def collect(self, snapshot: Snapshot) -> None:
        [scores] = gather(self._plane.probe, [self._source.head.output])
        shares = self._source.probabilities(scores)
        if not np.isfinite(shares).all():
            self._frames.append((None, []))
            return
        image = base.shading(shares).reshape(SIDE, SIDE, 3)
        self._frames.append((image, borders(self._plane.inputs, shares)))

    def lay_out(self, ax: Axes, alike: Sequence[Any]) -> None:
        title = f"Decision boundary{self._suffix}"
        base.dress(ax, title, "The deeper the shade, the surer the model", "Input 1", "Input 2")
        ax.grid(False)
        ax.set(xlim=self._plane.x[[0, -1]], ylim=self._plane.y[[0, -1]])
        ax.locator_params(nbins=5)

    def draw(self, ax: Axes, frame: int) -> list[Artist]:
        image, lines = self._frames[frame]
        known = self._labels >= 0
        drawn = [base.dots(ax, self._plane.points[known], self._colors[self._labels[known]])]
        if image is None:
            return [*drawn, base.notice(ax, "The predictions are NaN or Inf")]
        x, y = self._plane.x, self._plane.y
        dx, dy = (x[1] - x[0]) / 2, (y[1] - y[0]) / 2
        extent = (x[0] - dx, x[-1] + dx, y[0] - dy, y[-1] + dy)
        shade = ax.imshow(
            image, extent=extent, origin="lower", aspect="auto", interpolation="bilinear"
        )
        border = LineCollection(lines, colors=[base.ink(0.85)], linewidths=1.2, zorder=5)
        return [*drawn, shade, ax.add_collection(border, autolim=False)]
