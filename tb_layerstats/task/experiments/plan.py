"""Reads from the task which questions a batch can be asked, and whether its examples may mix.

Examples are meant to mix if each one's target is its own row, as under a contrastive loss, if the
rows are pooled into one target, or if their number varies, as a set's does. Rows may be the steps
of one sequence if the input has one axis or a second of length 1, or is a table whose targets are
its next rows or whose neighbouring rows correlate by over 0.5.

The output is the one that the loss scores. Where a model returns only its loss, or one number for
each token, it is that of the last layer.
"""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from tb_layerstats.task.alignment import Alignment, Targets, align, next_position
from tb_layerstats.task.experiments import inputs as roles
from tb_layerstats.task.experiments import movement
from tb_layerstats.task.experiments.changes import Change, Future, Hidden, Others, Question
from tb_layerstats.task.experiments.movement import Grid
from tb_layerstats.task.experiments.subject import Pass, Subject
from tb_layerstats.task.outcomes import IRRELEVANT, Outcome, unknown

_LINKED = "The inputs hold indices or an adjacency over rows, by which rows may be meant to mix."
_OTHER_POSITIONS = "The output's positions are not those of the input."
_MAY_SHIFT = "The labels are the inputs, and it was not seen whether the model shifts them."
_NO_TARGETS = "No targets were seen, to say whether it predicts the next position."
_IN_PARTS = "The loop calls several modules one by one, so no one call leads from input to loss."
_MOST_ALIGNMENTS = 3
_NONE = np.empty(0, int)


class Plan:
    """Where it has no question, `instead` has the outcome."""

    def __init__(self, subject: Subject, unchanged: Pass, is_only_model: bool) -> None:
        assert unchanged.output is not None
        self.instead: dict[str, Outcome] = {}
        self.grids: set[Grid] = set()
        """The ways in which some question reads the output."""
        self._subject, self._inputs = subject, subject.inputs
        self._shape, self._is_only_model = tuple(unchanged.output.shape), is_only_model
        self._main = roles.main_input(self._inputs)
        first_axis = subject.batch_axes[0]
        self._paddings = roles.paddings(self._inputs, unchanged.fills, subject.refills, first_axis)
        self._has_fills = bool(unchanged.fills)
        self.futures = self._futures()
        self.hidden = self._hidden()
        self._others = self._candidates()

    def others(self) -> Iterator[Others]:
        """The ways to read the examples. They are kept apart if that is so in any one of them."""
        for number, question in enumerate(self._others):
            if not (number and self._knows_the_axis) or self._may_be_aligned(question.axis):
                yield question

    def why_they_mix(self, question: Others) -> Outcome | None:
        """The outcome for examples that mix, if the task may mean them to."""
        subject, rows = self._subject, question.rows
        if self._is_linked(rows):
            return unknown(_LINKED)
        if subject.is_told_to_train:
            return unknown("An argument may hold the model in training mode.")
        targets = [each.values for each in subject.targets]
        own = [each for each in targets if rows in each.shape or each.size % rows == 0]
        are_rows = any(np.array_equal(np.sort(each, None), np.arange(rows)) for each in own)
        is_set = self._varies(question.axis) and not self._varies(1 - question.axis)
        # A contrastive loss picks each example's partner, and a set has a size and a target.
        if (are_rows and rows > 3) or (targets and not own) or (is_set and not self.futures):
            return Outcome(IRRELEVANT)
        is_alike = all((each == each.flat[0]).all() for each in own)
        if is_alike and (own or not self._is_only_model or self._shape == (rows, rows)):
            return unknown("Examples mix, and no targets of their own say that they should not.")
        if self._may_be_one_sequence():
            return unknown("The rows that mix may be the steps of one sequence.")
        return None

    def future_of(self, lying: Alignment) -> Future | None:
        """For an input that is the targets, in case the model moves it by a place itself."""
        moved = dataclasses.replace(lying, shift=lying.shift + 1)
        made = Future(self._inputs, moved, self._paddings, self._subject.is_weighted)
        return made if made.candidates.any() and self._reads_output(made) else None

    def is_target(self, question: Future) -> bool:
        """Whether it changes labels that the model may take only for its loss."""
        array = self._inputs[question.sequences.input]
        return array is not None and any(
            (array.ravel() == each.values.ravel())[each.counted.ravel()].all()
            for each in self._subject.targets
            if each.values.size == array.size
        )

    def _may_be_one_sequence(self) -> bool:
        array, subject = self._array, self._subject
        may_be_time_first = subject.batch_axes[0] == 1 or array.dtype.kind != "f"
        if array.ndim == 1 or (array.shape[1] == 1 and may_be_time_first):
            return True
        if array.ndim > 2 or array.dtype.kind != "f":
            return False
        return roles.are_in_order(array) or bool(next_position([array[None]], subject.targets))

    @property
    def _knows_the_axis(self) -> bool:
        """Real values that advance along the first axis may be examples that are not shuffled."""
        if not self.futures:
            return False
        return self.futures[0].sequences.batch_axis == 0 or self._array.dtype.kind != "f"

    @property
    def _array(self) -> np.ndarray:
        array = None if self._main is None else self._inputs[self._main]
        assert array is not None
        return array

    def _futures(self) -> list[Future]:
        subject = self._subject
        if self._may_shift_its_labels():
            self.instead["future"] = unknown(_MAY_SHIFT)
            return []
        made = {
            Future(self._inputs, each, self._paddings, subject.is_weighted): each.targets
            for each in subject.next_positions[:_MOST_ALIGNMENTS]
        }
        readable = [
            f for f, own in made.items() if self._gives_scores(own) and self._reads_output(f)
        ]
        if found := [each for each in readable if each.candidates.any()]:
            return found
        outcome = Outcome(IRRELEVANT)
        if not readable and not all(map(self.is_target, made)):
            outcome = unknown(_OTHER_POSITIONS)
        elif not subject.targets and self._maps_sequences():
            outcome = unknown(_NO_TARGETS if self._is_only_model else _IN_PARTS)
        self.instead["future"] = outcome
        return []

    def _may_shift_its_labels(self) -> bool:
        """Whether its labels are another of its inputs, and what the loss got was not seen."""
        subject = self._subject
        if all(each.is_exact for each in subject.targets):
            return False
        found = align(self._inputs, subject.targets, subject.batch_axes[0])
        return len({each.input for each in found if not each.shift and each.agreement == 1}) > 1

    def _gives_scores(self, targets: Targets) -> bool:
        """An output with one number for each position may be the loss itself."""
        has_features = len(self._shape) > 2 or math.prod(self._shape) > 1.5 * targets.values.size
        return has_features or targets.output is not None

    def _hidden(self) -> Hidden | None:
        paddings, refills = self._paddings, self._subject.refills
        if refills and not self._has_fills:  # It masks what it makes of its inputs, such as text.
            made = Hidden([], [], refills, self._shape[0])
        elif paddings:
            made = Hidden(self._inputs, paddings, refills, len(paddings[0].hidden))
        else:
            self.instead["padding"] = Outcome(IRRELEVANT)
            return None
        if self._reads_output(made):
            return made
        self.instead["padding"] = unknown(_OTHER_POSITIONS)
        return None

    def _candidates(self) -> list[Others]:
        if self._main is None:
            self.instead["examples"] = unknown("No input is a dense array that can be changed.")
            return []
        array, axes = self._array, self._axes()
        made = [Others(self._inputs, self._main, axis) for axis in axes]
        # Of two inputs of one shape, one may be a context for the other, as in few-shot learning.
        for place, other in enumerate(self._inputs):
            is_twin = other is not None and other.shape == array.shape and other.dtype.kind == "f"
            if is_twin and place != self._main and not self.futures:
                made += [Others(self._inputs, place, axis) for axis in axes[:1]]
        found = [each for each in made if each.rows > 1 and self._reads_output(each)]
        is_lone = not axes or array.shape[axes[0]] == 1
        if found and not (is_lone or roles.are_offsets(array)):
            return found
        outcome = Outcome(IRRELEVANT)  # There is one example, or the rows are pooled into one.
        has_offsets = any(each is not None and roles.are_offsets(each) for each in self._inputs)
        sizes = (each[self._main][:1] for each in self._subject.shapes)
        if axes[:1] == [0] and len(array) == 1 and min(sizes, default=()) > (1,):
            outcome = unknown("There was room to run only one example at a time.")
        elif not is_lone and (has_offsets or self._is_linked(len(array))):
            outcome = unknown(_LINKED)
        elif not is_lone and self._shape[0] > 1 and math.prod(self._shape) > self._shape[-1]:
            outcome = unknown("The output has no row for each example.")
        self.instead["examples"] = outcome
        return []

    def _axes(self) -> list[int]:
        """Where the main input may have its examples. The model itself may be wrong about that."""
        array = self._array
        axes = [axis for axis in self._subject.batch_axes if axis < array.ndim]
        if self.futures:
            first = self.futures[0].sequences.batch_axis
            return [] if first is None else sorted(axes, key=lambda axis: axis != first)
        is_table = array.ndim == 2 and array.dtype.kind == "f" and self._shape[:2] != array.shape
        if len(axes) < 2 or len(array) == 1 or (is_table and axes[0] == 0):
            return [0]
        masks = [
            each.hidden.T if each.sequences.batch_axis else each.hidden
            for each in self._paddings
            if each.sequences.input == self._main and each.sequences.time_axis < 2
        ]
        targets = [each for each in self._subject.targets if each.values.size > 1]
        masks += [~each.counted for each in targets if each.counted.shape == array.shape[:2]]
        if array.ndim == 2 and array.dtype.kind in "iu":
            masks += [roles.padded(array), roles.padded(array.T).T]
        rows = self._shape[:2]
        signs = (
            lambda axis: any(roles.is_ragged(each.T if axis else each) for each in masks),
            lambda axis: self._varies(1 - axis) > self._varies(axis) and array.shape[axis] in rows,
            lambda axis: any(array.shape[axis] in each.values.shape[:2] for each in targets),
        )
        for sign in signs:
            if len(chosen := list(filter(sign, axes))) == 1:
                return chosen
        return axes

    def _may_be_aligned(self, batch_axis: int) -> bool:
        """Windows that slide by one place lie a place apart along both axes."""
        found = next_position(self._inputs, self._subject.targets, batch_axis)
        return any(each.batch_axis == batch_axis for each in found)

    def _varies(self, axis: int) -> bool:
        """An epoch's last batch makes two sizes, so it takes three."""
        shapes = (each[self._main or 0] for each in self._subject.shapes)
        return len({shape[axis : axis + 1] for shape in shapes}) > 2

    def _is_linked(self, rows: int) -> bool:
        has_features = self._array.dtype.kind == "f" or self._array.ndim == 1
        others = (a for at, a in enumerate(self._inputs) if a is not None and at != self._main)
        targets = [each.values for each in self._subject.targets]
        return any(
            roles.links_rows(each, rows, has_features)
            for each in (*others, *self._subject.constants())
            if not any(np.array_equal(each, target) for target in targets)
        )

    def _maps_sequences(self) -> bool:
        """Whether the output has the input's positions, as that of a language model has."""
        if self._main is None or self._array.ndim != 2 + (self._array.dtype.kind == "f"):
            return False
        rows, length = self._array.shape[:2]
        grids = (movement.sequence_grids(self._shape, rows, n) for n in (length, length - 1))
        return any(len(grid.shape) > 2 for each in grids for grid in each)

    def _reads_output(self, question: Question) -> bool:
        question.apply(change := Change(question.rows), _NONE, 1, 0)
        grids = [grid for grid, _ in change.views(self._shape)]
        self.grids.update(grids)
        return bool(grids)
