"""The loss and a metric over time."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from tb_layerstats.figures import style
from tb_layerstats.figures.text import shorten
from tb_layerstats.replay.evaluation import PREFIX
from tb_layerstats.replay.layout import Snapshot
from tb_layerstats.replay.scene import Scene, Unfit, listing
from tb_layerstats.replay.views import base

_RATE = "learning_rate"
_COLORS = ("#e52592", "#12b5cb", "#7cb342")
"""After the text colour: those of the dashboard's runs that no class has."""


class _Series(NamedTuple):
    label: str
    steps: np.ndarray
    values: np.ndarray
    color: Any


class _Curves(base.View):
    """What training logged. The probe stands in where it logged nothing, as at step 0."""

    def __init__(self, scene: Scene) -> None:
        self._scene, self._stage = scene, scene.stage
        if len(self._stage.snapshots) < 2:
            raise Unfit("it needs a run with at least two snapshots")
        self._logs = {step: _logged(snapshot) for step, snapshot in self._stage.snapshots.items()}
        names = dict.fromkeys(name for logs in self._logs.values() for name in logs)
        self._logged = [name for name in names if not name.startswith(PREFIX)]
        self._evaluated = list(self._evaluate())
        self._names: list[str] = []
        self._series: list[_Series] = []
        self._frames: list[int] = []

    def _bare_names(self) -> list[str]:
        names = [name.removeprefix("val_") for name in self._logged]
        return list(dict.fromkeys(names + [n.removeprefix(PREFIX) for n in self._evaluated]))

    def _select(self, name: str) -> None:
        known = [*self._bare_names(), *self._logged, *self._evaluated]
        if name not in known:
            there = f"There are: {listing(known)}" if known else "It logged nothing"
            raise Unfit(f"the run has no {name!r}. {there}")
        self._names = [name]

    def _evaluate(self) -> dict[str, float]:
        try:
            return self._stage.evaluate(self._scene.probes(), self._scene.measurer.faults)
        except Unfit:
            return {}

    def prepare(self) -> None:
        name, *others = self._names
        labels = {name: "training" if name in self._logged else ""}
        labels |= {f"val_{name}": "validation", PREFIX + name: "probe"}
        if name.startswith((PREFIX, "val_")):
            labels = {name: "probe" if name.startswith(PREFIX) else "validation"}
        elif others or name == _RATE:
            labels = {each: each.replace(_RATE, "rate") for each in self._names}
        # A gap between logged steps needs no second measure of the same thing.
        logged = [
            step for step, logs in self._logs.items() if name in logs or f"val_{name}" in logs
        ]
        first = min(logged) if logged and not name.startswith(PREFIX) else math.inf
        if any(key in self._evaluated for key in labels):
            for snapshot in self._stage.visit(step for step in self._logs if step < first):
                self._logs[snapshot.step] |= self._evaluate()
        for key, label in labels.items():
            pairs = [(step, logs[key]) for step, logs in self._logs.items() if key in logs]
            pairs = [pair for pair in pairs if label != "probe" or pair[0] < first]
            if pairs:
                steps, values = np.array(pairs).T
                color = (base.ink(0.8), *_COLORS)[len(self._series)]
                color = _COLORS[1] if label == "probe" and self._series else color
                self._series.append(_Series(label, steps, values, color))

    def collect(self, snapshot: Snapshot) -> None:
        self._frames.append(snapshot.step)

    def lay_out(self, ax: Axes, alike: Sequence[Any]) -> None:
        name = self._names[0] if len(self._names) == 1 else "loss"
        words = name.removeprefix(PREFIX).removeprefix("val_").replace("_", " ")
        title = shorten(words[:1].upper() + words[1:], 32)
        base.dress(ax, title, "", "", title)
        values = style.plottable(np.concatenate([[np.nan], *(s.values for s in self._series)]))
        if style.wants_log(values):
            style.log_axis(ax)
        else:
            ax.locator_params(axis="y", nbins=6)
        for series in self._series:
            line = series.steps, style.plottable(series.values)
            ax.plot(*line, color=series.color, alpha=0.22, linewidth=1.2)
        steps = np.array(list(self._logs))
        ax.update_datalim([(steps[0], 1), (steps[-1], 1)], updatey=False)
        ax.margins(x=0.02)
        style.step_axis(ax, steps)
        ax.set(xlim=ax.get_xlim(), ylim=ax.get_ylim())

    def draw(self, ax: Axes, frame: int) -> list[Artist]:
        now = self._frames[frame]
        drawn: list[Artist] = [ax.axvline(now, color=base.ink(0.35), linewidth=0.8, zorder=1)]
        entries = []
        for label, steps, values, color in self._series:
            past = steps <= now
            line = steps[past], style.plottable(values[past])
            drawn += ax.plot(*line, color=color, linewidth=1.7, solid_capstyle="round")
            is_now = bool(past.any()) and line[0][-1] == now
            if is_now or len(line[0]) == 1:
                dot = {"ms": 6 if is_now else 4.5, "mec": base.paper(), "mew": 0.8, "zorder": 4}
                drawn += ax.plot(line[0][-1], line[1][-1], "o", color=color, clip_on=False, **dot)
            number = _number(values[past][-1]) if is_now else ""
            entries.append((color, shorten(label, 10), number))
        return drawn + _key(ax, entries)


class Loss(_Curves):
    def __init__(self, scene: Scene, argument: str) -> None:
        super().__init__(scene)
        losses = [name for name in self._bare_names() if "loss" in name]
        if argument or "loss" in losses:
            self._select(argument or "loss")
        elif losses:  # as a GAN has
            self._names = losses[:3]
        else:
            raise Unfit(
                "the run logged no loss, and there is no compiled loss with targets to compute "
                'one. In a loop of your own, call recorder.end_epoch({"loss": value})'
            )


class Metric(_Curves):
    def __init__(self, scene: Scene, argument: str) -> None:
        super().__init__(scene)
        metrics = [name for name in self._bare_names() if "loss" not in name and name != _RATE]
        if not (argument or metrics):
            raise Unfit("the run has no metric. Compile the model with metrics=[...]")
        self._select(argument or metrics[0])


def _logged(snapshot: Snapshot) -> dict[str, float]:
    rate = {} if snapshot.learning_rate is None else {_RATE: snapshot.learning_rate}
    return snapshot.logs | rate


def _number(value: float) -> str:
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Inf"
    return f"{value:#.3g}".rstrip(".")


def _key(ax: Axes, entries: Sequence[tuple[Any, str, str]]) -> list[Artist]:
    """The legend with the present values, under the title. Each entry keeps its place."""
    drawn: list[Artist] = []
    left = 0.0
    for color, label, number in entries:
        dot = base.reading(ax, "●", left)
        dot.set_color(color)
        drawn += [dot, base.reading(ax, f"{label} {number}", left + 10)]
        left += 50 + 4.2 * len(label)
    return drawn
