"""The loss and a metric over time."""

import abc
import math
from typing import NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.typing import ColorType

from tb_layerstats.backends.keras.snapshots.evaluation import PREFIX
from tb_layerstats.figures import style
from tb_layerstats.figures.text import shorten
from tb_layerstats.replay.stage import Stage, Unfit, quoted
from tb_layerstats.replay.views import base

_RATE = "learning_rate"
_ACRONYMS = ("auc", "mae", "mape", "mse", "msle", "rmse")
_COLORS = ("#e52592", "#12b5cb")
"""The first curve has the text colour. These are colours of the dashboard that no class has."""


class _Series(NamedTuple):
    label: str
    steps: np.ndarray
    values: np.ndarray
    color: ColorType


class _Curves(base.View[int]):
    """Shows what training logged. The probe stands in where it logged nothing, as at step 0."""

    def __init__(self, stage: Stage, argument: str) -> None:
        super().__init__(stage, argument)
        if len(stage.snapshots) < 2:
            raise Unfit("it needs a run with at least two snapshots")
        self._logs = {
            step: each.logs | ({} if each.learning_rate is None else {_RATE: each.learning_rate})
            for step, each in stage.snapshots.items()
        }
        names = dict.fromkeys(name for logs in self._logs.values() for name in logs)
        self._logged = [name for name in names if not name.startswith(PREFIX)]
        self._evaluated = list(stage.evaluate())
        bare = [name.removeprefix("val_") for name in self._logged]
        bare = list(dict.fromkeys(bare + [name.removeprefix(PREFIX) for name in self._evaluated]))
        if argument and argument not in (known := [*bare, *self._logged, *self._evaluated]):
            there = f"There are: {quoted(known)}" if known else "It logged nothing"
            raise Unfit(f"the run has no {argument!r}. {there}")
        self._names = [argument] if argument else self._default_names(bare)
        self._series: list[_Series] = []
        self._start: _Series | None = None
        """The probe's values before the first logged one."""

    @abc.abstractmethod
    def _default_names(self, names: list[str]) -> list[str]:
        """Chooses among the run's names, where the user has named none."""

    def prepare(self) -> None:
        name, *others = self._names
        labels = {name: "training" if name in self._logged else ""}
        labels |= {f"val_{name}": "validation", PREFIX + name: "probe"}
        if name.startswith((PREFIX, "val_")):
            labels = {name: "probe" if name.startswith(PREFIX) else "validation"}
        elif others or name == _RATE:
            labels = {each: each.replace(_RATE, "rate") for each in self._names}
        # The probe is evaluated only before the first logged step, not in later gaps.
        logged = [
            step for step, logs in self._logs.items() if name in logs or f"val_{name}" in logs
        ]
        first = min(logged) if logged and not name.startswith(PREFIX) else math.inf
        if any(key in self._evaluated for key in labels):
            for snapshot in self.stage.visit(step for step in self._logs if step < first):
                self._logs[snapshot.step] |= self.stage.evaluate()
        for key, label in labels.items():
            pairs = [(step, logs[key]) for step, logs in self._logs.items() if key in logs]
            pairs = [pair for pair in pairs if label != "probe" or pair[0] < first]
            if pairs:
                steps, values = np.array(pairs).T
                color = (base.ink(0.8), *_COLORS)[len(self._series)]
                if label == "probe" and self._series:
                    self._start = _Series(label, steps, values, base.ink(0.62))
                else:
                    self._series.append(_Series(label, steps, values, color))

    def collect(self) -> int:
        return self.stage.step

    def lay_out(self, ax: Axes) -> None:
        name = self._names[0] if len(self._names) == 1 else "loss"
        words = name.removeprefix(PREFIX).removeprefix("val_").replace("_", " ")
        title = shorten(words.upper() if words in _ACRONYMS else words[:1].upper() + words[1:], 32)
        base.label(ax, title, "", "", title)
        shown = [*self._series, self._start]
        values = style.plottable(np.concatenate([[np.nan], *(s.values for s in shown if s)]))
        if style.wants_log(values):
            style.log_axis(ax)
        else:
            ax.locator_params(axis="y", nbins=6)
        for series in self._series:
            line = series.steps, style.plottable(series.values)
            ax.plot(*line, color=series.color, alpha=0.22, linewidth=1.2)
        if start := self._start:
            x = np.append(start.steps, self._series[0].steps[0])
            y = style.plottable(np.append(start.values, self._series[0].values[0]))
            ax.plot(x, y, ":", color=start.color, linewidth=1)
            ring = ax.plot(x[0], y[0], "o", color=start.color, clip_on=False, zorder=3)[0]
            ring.set(ms=4.5, mfc=base.ink(0), mew=1)
        steps = np.array(list(self._logs))
        ax.update_datalim([(steps[0], 1), (steps[-1], 1)], updatey=False)
        if name == _RATE and ax.get_yscale() == "linear":
            ax.update_datalim([(steps[0], 0)])
        ax.margins(x=0.02)
        style.step_axis(ax, steps)
        ax.set(xlim=ax.get_xlim(), ylim=ax.get_ylim())

    def draw(self, ax: Axes, now: int) -> list[Artist]:
        drawn: list[Artist] = [ax.axvline(now, color=base.ink(0.35), linewidth=0.8, zorder=1)]
        for _, steps, values, color in self._series:
            x, y = steps[steps <= now], style.plottable(values[steps <= now])
            drawn += ax.plot(x, y, color=color, linewidth=1.7, solid_capstyle="round")
            if len(x) == 1 or (len(x) and x[-1] == now):
                drawn += ax.plot(x[-1], y[-1], "o", color=color, clip_on=False, zorder=4)
                drawn[-1].set(ms=6, mec=base.ink(0), mew=0.8)
            if len(lost := x[np.isnan(y)]):
                top, along = np.full(len(lost), 0.98), ax.get_xaxis_transform()
                drawn += ax.plot(lost, top, "x", color=color, ms=4, mew=1, transform=along)
        return drawn + self._key(ax, now)

    def _key(self, ax: Axes, now: int) -> list[Artist]:
        """Writes the legend and the present values. An entry stays put as its digits change."""
        drawn: list[Artist] = []
        left = 0.0
        for series in filter(None, [*self._series, self._start]):
            label, present = shorten(series.label, 10), series.values[series.steps == now]
            dot = base.caption(ax, "○" if series is self._start else "●", left)
            dot.set_color(series.color)
            text = " ".join([label, *map(_number, present)])
            drawn += [dot, base.caption(ax, text, left + 10)]
            left += 20 + 4.2 * len(label) + 34 * len(present)
        return drawn


class Loss(_Curves):
    def _default_names(self, names: list[str]) -> list[str]:
        if not (losses := [name for name in names if "loss" in name]):
            raise Unfit(
                "the run logged no loss, and there is no compiled loss with targets to compute "
                'one. In a loop of your own, call recorder.end_epoch({"loss": value})'
            )
        return ["loss"] if "loss" in losses else losses[:3]  # A GAN has several, and no total.


class Metric(_Curves):
    def _default_names(self, names: list[str]) -> list[str]:
        if not (metrics := [name for name in names if "loss" not in name and name != _RATE]):
            raise Unfit("the run has no metric. Compile the model with metrics=[...]")
        return metrics[:1]


def _number(value: float) -> str:
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Inf"
    if value and not 1e-3 <= abs(value) < 999:
        return base.scientific(value, 2)
    return f"{value:#.3g}".rstrip(".").replace("-", "−")
