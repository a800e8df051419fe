"""A wide layer in two dimensions.

Components fitted anew to each frame would flip and swap. These are fitted once, to the last
snapshot, so that points move in an animation only when the layer changes.
"""

import numpy as np

from tb_layerstats.backends.keras.probe.chunked import ChunkedProbe
from tb_layerstats.core.calls import Output
from tb_layerstats.replay.stage import Stage, gather
from tb_layerstats.stats import sketch

WIDEST = 4096
"""Wider layers are first shrunk by the sketch that the information estimators use."""
_DIVERGED = 10
"""A snapshot whose loss is this many times the first has diverged."""


class Projection:
    def __init__(self, stage: Stage, probe: ChunkedProbe, output: Output) -> None:
        self._stage, self._probe, self._output = stage, probe, output
        self._axes: np.ndarray | None = None
        self._centre = np.zeros(2)
        self.step = 0
        """The step of the components: the last at which the layer varies and has not diverged."""

    def fit(self) -> None:
        losses = {step: each.logs.get("loss", 0) for step, each in self._stage.snapshots.items()}
        first = abs(next((loss for loss in losses.values() if loss), 0))
        # After a run has diverged, its components say nothing of what it had learnt.
        steps = sorted(losses, key=lambda step: (not losses[step] <= _DIVERGED * first, -step))
        for snapshot in self._stage.visit(steps):
            rows = self._centred()[0]
            self._axes = np.eye(rows.shape[1], 2)
            rows = rows[np.isfinite(rows).all(axis=1)]
            if len(rows) > 1 and rows.any():
                axes = np.linalg.svd(rows / np.abs(rows).max(), full_matrices=False)[2][:2].T
                self._axes = axes * np.sign(axes[np.abs(axes).argmax(axis=0), [0, 1]])
                self.step = snapshot.step
                return

    def of_probe(self) -> tuple[np.ndarray, float]:
        """Returns the examples' places around their mean, and the share of variance in them."""
        rows, mean = self._centred()
        self._centre = mean @ self._axes
        places = rows @ self._axes
        finite = np.isfinite(rows).all(axis=1)
        return places, float(np.square(places[finite]).sum() / np.square(rows[finite]).sum())

    def place(self, value: np.ndarray) -> np.ndarray:
        """Projects other inputs' activations, around the same mean as the latest `of_probe`."""
        return np.asarray(_rows(value) @ self._axes - self._centre)

    def _centred(self) -> tuple[np.ndarray, np.ndarray]:
        rows = gather(self._probe, [self._output], _rows)[0].astype(np.float64)
        finite = rows[np.isfinite(rows).all(axis=1)]
        mean = finite.mean(axis=0) if len(finite) else np.zeros(rows.shape[1])
        return rows - mean, mean


def _rows(value: np.ndarray) -> np.ndarray:
    rows = value.reshape(len(value), -1)
    return rows.copy() if rows.shape[1] <= WIDEST else sketch.fold(rows, sketch.COLUMNS)
