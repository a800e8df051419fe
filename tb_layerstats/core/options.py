"""The keywords that `LayerStats`, `Recorder`, `inspect` and `Replay` share, checked at once."""

import difflib
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from tb_layerstats.arguments import whole_number, wrong
from tb_layerstats.core.examples import MOST_BY_DEFAULT
from tb_layerstats.core.schedules import Schedule
from tb_layerstats.estimators import MAX_EXAMPLES, Adaptive
from tb_layerstats.selection import Patterns, Selection, as_patterns
from tb_layerstats.stats.catalog import LOGS, STATISTICS
from tb_layerstats.stats.labels import TASKS


@dataclass(frozen=True)
class Observed:
    """What a function in `statistics=` is given. The arrays are read-only."""

    layer: str
    name: str
    value: np.ndarray
    kind: str
    """"weight", "gradient" or "activation"."""
    weight: np.ndarray | None = None
    """For a gradient, the values of its variable."""


Estimator = Callable[[np.ndarray, np.ndarray], tuple[float, float]]
Statistics = Mapping[str, Callable[[Observed], float | None]]
ScheduleLike = Schedule | Callable[[int], bool] | None


@dataclass
class Options:
    probe_size: int | None = None
    schedule: ScheduleLike = None
    gradient_window: int | str = 32
    include: Patterns = None
    exclude: Patterns = None
    estimator: Any = None
    statistics: Any = None
    task: str | None = None
    check_numerics: bool = False
    snapshots: bool = False
    trace: bool = True
    on_finding: Callable[[Any], object] | None = None
    quiet: bool = False

    @property
    def most_examples(self) -> int:
        """How many examples to collect. Without `probe_size`, a large model's probe uses fewer."""
        return self.probe_size or MOST_BY_DEFAULT

    @property
    def sizes_the_probe(self) -> bool:
        """Whether the user has asked for what the probe holds, which exempts it from the budget."""
        return bool(self.probe_size or self.snapshots)

    def __post_init__(self) -> None:
        if self.probe_size is not None:
            self.probe_size = whole_number("probe_size", self.probe_size)
        if self.most_examples > MAX_EXAMPLES:
            raise ValueError(
                f"probe_size can be at most {MAX_EXAMPLES:,}, as the information estimates take "
                f"time that grows with its square. Received: probe_size={self.probe_size}"
            )
        if (window := self.gradient_window) != "epoch":
            self.gradient_window = whole_number("gradient_window", window, also=', or "epoch"')
        if not isinstance(self.schedule, Schedule | None) and not _takes(self.schedule, 1):
            given = "tb_layerstats.schedule.epochs(n), .steps(n), .geometric(ratio)"
            self._refuse("schedule", f"{given} or a function epoch -> bool")
        if getattr(self.schedule, "__module__", "") == "tb_layerstats.schedule":
            raise TypeError(
                "schedule is one of tb_layerstats.schedule's functions, not yet called. "
                "Call it, as in schedule=tb_layerstats.schedule.epochs(1)."
            )
        self.estimator = Adaptive() if self.estimator is None else self.estimator
        if not _takes(self.estimator, 2):
            given = "an instance such as tb_layerstats.estimators.Binning(0.07)"
            own = "a function (activations, labels) -> (info_xt, info_ty)"
            self._refuse("estimator", f"{given}, or {own}")
        if self.task is not None and self.task not in TASKS:
            raise ValueError(wrong("task", self.task, f"None or one of {TASKS}"))
        for name in ("check_numerics", "snapshots", "trace", "quiet"):
            if not isinstance(getattr(self, name), bool | np.bool_):
                self._refuse(name, "True or False")
        if self.on_finding is not None and not _takes(self.on_finding, 1):
            self._refuse("on_finding", "a function of one argument, the finding, such as print")
        self.include = as_patterns("include=", self.include)
        self.exclude = as_patterns("exclude=", self.exclude)
        self.selection = Selection(self.include, self.exclude)
        self.statistics = _statistics(self.statistics)

    def _refuse(self, name: str, expected: str) -> None:
        raise TypeError(wrong(name, getattr(self, name), expected))


OPTIONS = [field.name for field in fields(Options)]
_RECORDER_KEYWORDS = ["data", *OPTIONS, "batch_size", "initial_step"]


def refuse_unknown(keywords: Iterable[str], others: Iterable[str] = ()) -> None:
    """Raises for one that `Recorder` lacks. It may be a misspelling of the caller's `others`."""
    for name in set(keywords).difference(_RECORDER_KEYWORDS):
        close = difflib.get_close_matches(name, [*_RECORDER_KEYWORDS, *others], 1)
        known = ", ".join(_RECORDER_KEYWORDS)
        cure = f"Did you mean {close[0]}=?" if close else f"It takes {known}."
        raise TypeError(f"There is no keyword {name}=. {cure}")


def check_recorder_keywords(keywords: Mapping[str, Any]) -> None:
    """Checks them as far as is possible without a model or a framework."""
    refuse_unknown(keywords, ["log_dir"])
    Options(**{name: keywords[name] for name in keywords.keys() & OPTIONS})
    for name, least in ("batch_size", 1), ("initial_step", 0):
        if keywords.get(name) is not None:
            whole_number(name, keywords[name], least)


def _takes(function: object, count: int) -> bool:
    """Whether it is a function that can be called with that many arguments."""
    if not callable(function) or isinstance(function, type):
        return False
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # Some built-in functions have no signature.
        pass
    return True


def _statistics(value: object) -> Statistics:
    if value is None:
        return {}
    if not isinstance(value, Mapping) or not all(
        isinstance(name, str) and name and _takes(function, 1) for name, function in value.items()
    ):
        raise TypeError(
            "statistics must map names to functions of one argument, such as "
            f'{{"largest": lambda observed: observed.value.max()}}. Received: statistics={value!r}'
        )
    if taken := [name for name in value if name in STATISTICS or name.startswith(LOGS)]:
        raise ValueError(f"statistics uses the built-in name {taken[0]!r}. Choose another name.")
    return dict(value)
