"""Decides when a round of experiments is due, and keeps the most telling outcome of each."""

import dataclasses
import math
from collections.abc import Callable, Mapping

from tb_layerstats.faults import is_out_of_memory
from tb_layerstats.stats.reducer import Reducer
from tb_layerstats.task.experiments.round import Round
from tb_layerstats.task.experiments.subject import CannotRun, Subject
from tb_layerstats.task.outcomes import (
    IRRELEVANT,
    MOVED,
    STILL,
    UNKNOWN,
    Experiments,
    Outcome,
    unknown,
)

PART = "experimenting on the model"
_STEPS_TO_ROUND = 0, 1, 256
"""Each round is at the first measurement so many steps after the first round. A gate that starts
at zero hides a leak until it has been trained."""
_NO_ROOM = "There was no room in memory for the experiment."
_FAILED = "The experiment failed, as a warning has said."
_NAMES = [field.name for field in dataclasses.fields(Experiments)]
_TELLING = MOVED, UNKNOWN, STILL, IRRELEVANT, ""


class Experimenter:
    def __init__(self, reducer: Reducer) -> None:
        self.last_step = math.inf
        """Where training will be stopped, if that is known."""
        self._reducer = reducer
        self._steps: list[int] = []
        """Those of the rounds so far."""
        self._outcomes: dict[str, dict[str, Outcome]] = {}
        self._settled: dict[str, set[str]] = {}
        """Both are by the name of the model."""
        self._obstacle = Outcome()

    def round_due(self, step: int) -> int | None:
        """The number of the round that a measurement of this step is to have, if any."""
        if self._steps and step < self._steps[-1]:  # Training has begun anew.
            self._steps, self._outcomes, self._settled = [], {}, {}
        steps, number = self._steps, len(self._steps)
        if number == len(_STEPS_TO_ROUND):
            return None
        if not steps:
            return number
        due = min(steps[0] + _STEPS_TO_ROUND[number], self.last_step)
        return number if step >= max(due, steps[-1] + 1) else None

    def run(self, step: int, subjects: Mapping[str, Callable[[int], Subject]]) -> None:
        """Each function takes the number of the round, by which it chooses a batch."""
        number = len(self._steps)
        self._steps.append(step)
        for model, subject_of in subjects.items():
            settled = self._settled.setdefault(model, set())
            known = self._outcomes.get(model, {})
            asked = (name for name in _NAMES if name != "dropout")
            is_idle = (name in settled or _is_irrelevant(known, name) for name in asked)
            has_leak = any(known[name].result == MOVED for name in settled)
            if (settled and all(is_idle)) or (has_leak and number > 1):
                continue
            this_round = None
            try:
                this_round = Round(subject_of(number), self._reducer, number, len(subjects) == 1)
                this_round.run(settled)
            except Exception as error:
                reason = _NO_ROOM if is_out_of_memory(error) else _FAILED
                reason = str(error) if isinstance(error, CannotRun) else reason
                self._keep(model, step, dict.fromkeys(_NAMES, unknown(reason)), set())
                if reason == _FAILED:
                    raise
            finally:
                if this_round:
                    self._keep(model, step, this_round.outcomes, this_round.settled)

    def excuse(self, reason: str) -> None:
        """Gives the reason, as a sentence, for each experiment that has no outcome."""
        self._obstacle = unknown(reason)

    def summary(self) -> Experiments:
        def most_telling(name: str) -> Outcome:
            found = [each.get(name, self._obstacle) for each in self._outcomes.values()]
            return min(found, key=lambda each: _TELLING.index(each.result), default=self._obstacle)

        return Experiments(*map(most_telling, _NAMES))

    def _keep(self, model: str, step: int, new: dict[str, Outcome], settled: set[str]) -> None:
        """A round that could not tell, or had nothing to ask, takes back no earlier result."""
        known = self._outcomes.setdefault(model, {})
        for name, outcome in new.items():
            earlier = known.get(name, Outcome()).result
            is_weaker = earlier == STILL and outcome.result in (UNKNOWN, IRRELEVANT)
            is_final = name in self._settled[model] or earlier == MOVED
            if not is_final and (name in settled or not is_weaker):
                known[name] = dataclasses.replace(outcome, step=step)
        self._settled[model] |= {name for name in settled if name in new}


def _is_irrelevant(known: dict[str, Outcome], name: str) -> bool:
    return known.get(name, Outcome()).result == IRRELEVANT
