"""One round of experiments on one batch.

All changes share one pass, each in examples of its own. They are made one at a time only if it is
unclear which of them has moved something, so a sound model costs two passes.

A movement proves nothing, and the outcome is unknown, if it:

- also shows between two unchanged passes, or the change alters how many random numbers are drawn;
- is under 8 times that of an earlier layer where it first passes rounding, as errors add up;
- only switches between a few values, as when a mixture of experts drops tokens;
- is between rows that indices or an adjacency link, as in a graph;
- is between rows whose targets are all alike, which a discriminator may compare;
- is between rows, and no more of them move than were changed, as the model may sort them;
- is between rows that may be the steps of one sequence;
- is from padding of zeros, at a sum or a convolution, in a model that reads its mask;
- is from the future, in a model that draws normal noise, as a VAE's code describes it all.
"""

import math
from collections.abc import Collection, Iterable

import numpy as np

from tb_layerstats.stats.reducer import Reducer
from tb_layerstats.task.experiments.changes import Change, Future, Hidden, Others, Question
from tb_layerstats.task.experiments.plan import Plan
from tb_layerstats.task.experiments.reach import Reach
from tb_layerstats.task.experiments.subject import CannotRun, Subject
from tb_layerstats.task.experiments.trials import Trial, Trials
from tb_layerstats.task.outcomes import IRRELEVANT, MOVED, STILL, Outcome, unknown

_MOST_ROWS = 32
_FAINT = 64
"""A fresh model's leak may reach its output this far under rounding, and be plain in a layer."""
_NOT_FINITE = "The outputs are NaN or Inf."
_NO_EFFECT = "The outputs did not depend on the input that was changed."
_SAMPLES = (
    "Later inputs change earlier outputs, but the model samples a code, which may be meant to "
    "describe the whole sequence."
)
_ZEROS = "The padding reaches a sum or a convolution, but as zeros, which may do no harm there."


class Round:
    def __init__(
        self, subject: Subject, reducer: Reducer, number: int, is_only_model: bool
    ) -> None:
        """Runs the unchanged batch. The `number` of the round varies what is changed."""
        self.outcomes: dict[str, Outcome] = {}
        self.settled: set[str] = set()
        """The experiments in which something has moved, so that a later round would add nothing."""
        self._subject, self._number = subject, number
        unchanged = subject.run()
        layer = unchanged.dropout
        self.outcomes["dropout"] = Outcome(STILL if layer is None else MOVED, layer=layer or "")
        if unchanged.output is None:
            raise CannotRun("The model gives no dense tensor of outputs to watch.")
        self._plan = plan = Plan(subject, unchanged, is_only_model)
        self._reach = Reach(subject, tuple(unchanged.output.shape))
        self._shifted = {each: plan.future_of(each) for each in self._reach.own_inputs}
        self._trials = Trials(subject, reducer, unchanged, plan.grids | self._reach.grids)
        self._least = self._trials.rounding / (1 if number else _FAINT)
        """A greater movement of the output is traced through the layers."""
        self.outcomes |= plan.instead

    def run(self, settled: Collection[str]) -> None:
        """Leaves out the experiments that an earlier round has `settled`."""
        for name in {"own_input", "far_input"}.difference(settled):
            self.outcomes[name] = self._reach.run(self._trials, name)
        self.settled |= self._reach.settled
        plan, self._mixes = self._plan, "examples" in settled
        questions: dict[str, Iterable[Question]] = {
            "examples": plan.others(),
            "future": plan.futures,
            "padding": [plan.hidden] if plan.hidden else [],
        }
        names = [name for name in questions if name not in (*settled, *plan.instead)]
        others = next(plan.others()) if "examples" in names else None
        future = plan.futures[0] if "future" in names else None
        screened = self._screen(others, future, plan.hidden if "padding" in names else None)
        for name in names:
            self.outcomes[name] = self._answer(name, questions[name], screened)
            self._mixes |= "examples" in self.settled
        if "future" not in settled and self.outcomes["future"].result == IRRELEVANT:
            self._ask_of_own_inputs()

    def _ask_of_own_inputs(self) -> None:
        """A model whose targets are its input predicts the next position if it shifts that."""
        for lying, known in self._reach.of_the_future.items():
            questions = filter(None, [self._shifted[lying]])
            self.outcomes["future"] = known or self._answer("future", questions, {})
            if self.outcomes["future"].result == STILL:
                return
        if self._reach.of_the_future and "own_input" in self.settled:
            self.settled.add("future")

    def _screen(
        self, others: Others | None, future: Future | None, hidden: Hidden | None
    ) -> dict[Question, tuple[Trial, np.ndarray]]:
        """Asks several questions in one pass. Those that it answers get their changed rows too."""
        hidden = None if hidden and hidden.refills else hidden
        within = [each for each in (future, hidden) if each]
        asked = [*within, *filter(None, [others])]
        if len(asked) < 2 or len({each.rows for each in asked}) > 1:
            return {}
        rows = self._rows(np.all([each.candidates for each in within], axis=0))
        rest = np.setdiff1d(np.arange(asked[0].rows)[rows[0] % 2 :: 2], rows) if len(rows) else rows
        if others and len(rows) > len(rest) + 1:
            rows, rest = rows[::2], np.union1d(rest, rows[1::2])
        rest = rest[:_MOST_ROWS]
        if not len(rows):
            return {}
        change = Change(asked[0].rows)
        changed: dict[Question, np.ndarray] = dict.fromkeys(within, rows)
        for question in within:
            question.apply(change, rows, 1, self._number)
        if others and (len(rest) or (future and not self._plan.is_target(future))):
            # With one example to change, its changed future has to show whether they mix.
            others.apply(change, rest, 1, self._number)
            changed[others] = rest if len(rest) else rows
        trial = self._trials.run(change)
        if trial.movement <= self._least:
            return {question: (trial, rows) for question, rows in changed.items()}
        apart = ~np.isin(np.arange(change.rows), [*rows, *rest])
        of_others = trial._replace(watched=trial.watched & apart[:, None])
        if not others or others not in changed or not of_others.movement <= self._least:
            return {}
        # What has moved is then due to the future or to the padding, if only one was changed.
        return {
            question: (of_others if question is others else trial, own)
            for question, own in changed.items()
            if question is others or len(within) == 1
        }

    def _answer(
        self,
        name: str,
        questions: Iterable[Question],
        screened: dict[Question, tuple[Trial, np.ndarray]],
    ) -> Outcome:
        """Of several ways to put a question, one in which nothing moves clears the model."""
        suspect, outcome = None, Outcome(IRRELEVANT)
        for question in questions:
            if isinstance(question, Hidden) and question.refills and self._mixes:
                return unknown("Examples mix, which would pass for a leak from their padding.")
            trial, rows = screened.get(question) or self._alone(question)
            has_moved = trial.movement > self._least
            if has_moved and isinstance(question, Future) and question not in screened:
                trial = self._confirmed(question, trial, rows)
            if math.isnan(trial.movement):
                outcome = unknown(_NOT_FINITE)
            elif trial.movement > self._least:
                suspect = suspect or (question, trial, rows)
            elif question.has_effect(trial.differs, rows):
                return Outcome(STILL, 0, trial.movement, self._trials.rounding)
            elif not (isinstance(question, Future) and self._plan.is_target(question)):
                outcome = unknown(_NO_EFFECT)
        if suspect is None:
            return outcome
        outcome, moved = self._judge(*suspect), suspect[1].movement
        if outcome.result != MOVED and moved <= self._trials.rounding:
            return Outcome(STILL, 0, moved, self._trials.rounding)
        self.settled.add(name)
        return outcome

    def _confirmed(self, question: Future, trial: Trial, rows: np.ndarray) -> Trial:
        """Each row is cut elsewhere, so one's past may have moved with another's future."""
        if len(rows) == 1:
            return trial
        row = (np.nan_to_num(trial.moved) * trial.watched).max(axis=1).argmax()
        question.apply(change := Change(question.rows), np.array([row]), 1, self._number)
        alone = self._trials.run(change)
        return trial if alone.movement > self._least else alone

    def _judge(self, question: Question, trial: Trial, rows: np.ndarray) -> Outcome:
        """Something has moved. It is a leak unless the task or the model gives another reason."""
        if isinstance(question, Others):
            if meant := self._plan.why_they_mix(question):
                return meant
            if (trial.moved > self._least).any(axis=1).sum() <= len(rows):
                return unknown("The outputs come in another order than the examples.")
        question.apply(again := Change(question.rows), rows, 2, self._number)
        outcome, replaces_zeros = self._trials.explain(trial, again)
        if outcome.result != MOVED:
            return outcome
        if isinstance(question, Future) and self._subject.draws_noise():
            return unknown(_SAMPLES)
        if (
            isinstance(question, Hidden)
            and replaces_zeros
            and self._counts_on_zeros(question, rows)
        ):
            return unknown(_ZEROS)
        return outcome

    def _counts_on_zeros(self, question: Hidden, rows: np.ndarray) -> bool:
        """A model may sum over padding of zeros, and use its mask only to divide by the length."""
        if question.refills or not question.may_be_zeros:
            return False
        change = question.unmasked(rows)
        return change is None or bool(self._trials.run(change).differs.any())

    def _alone(self, question: Question) -> tuple[Trial, np.ndarray]:
        if isinstance(question, Others):
            rows = np.arange(question.rows)[self._number % 2 :: 4][:_MOST_ROWS]
        elif isinstance(question, Hidden) and question.refills:
            rows = np.arange(question.rows)
        else:
            rows = np.flatnonzero(question.candidates)[: 1 if self._mixes else _MOST_ROWS]
        question.apply(change := Change(question.rows), rows, 1, self._number)
        return self._trials.run(change), rows

    def _rows(self, candidates: np.ndarray) -> np.ndarray:
        """The even ones or the odd ones, so that each has an unchanged example on both sides."""
        rows = np.flatnonzero(candidates)
        own = rows[rows % 2 == self._number % 2]
        return (own if len(own) else rows)[: 1 if self._mixes else _MOST_ROWS]
