"""Gives each model its run, takes a run up again, and ends it when the program has gone on."""

import contextlib
import gc
import threading
import weakref
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

import torch
from torch import nn

from tb_layerstats.attach.session import Run, Session
from tb_layerstats.attach.torch.claims import BRIEF
from tb_layerstats.attach.torch.loop import variables_on_stack
from tb_layerstats.attach.torch.models import keys_in, learning_keys
from tb_layerstats.attach.torch.watchers import LoopWatcher, TrainersWatcher
from tb_layerstats.backends.torch import distributed, private
from tb_layerstats.backends.torch.arguments import Settings
from tb_layerstats.backends.torch.loop.by_hand import sample_of, values_of
from tb_layerstats.backends.torch.model.walk import by_key
from tb_layerstats.backends.torch.oversight import Oversight
from tb_layerstats.collector import young_collections_only
from tb_layerstats.core.limit import StepLimit
from tb_layerstats.core.resume import TrainingState
from tb_layerstats.diagnosis.rules.not_optimized import PATIENCE_WHILE_LIVE
from tb_layerstats.task.summary import Recipe

_MOST_IDLE_PASSES = 1000
"""Under `--steps`, so many backward passes without an update end the program too."""
_MOST_BRIEF = 100
"""After so many runs in a row of under `BRIEF` steps, a model has to outlast those to get one."""


@dataclass(eq=False)
class _Course:
    """What is remembered of a run while its models live."""

    run: Run
    limit: StepLimit | None
    members: "list[weakref.ref[nn.Module]]" = field(default_factory=list)
    weights: bytes = b""
    """A sample of them at its latest end."""
    end: tuple[int, int] = 0, 0
    """The step and the epoch there."""
    before_trainer: tuple[int, int] = 0, 0
    """The same for the point at which the latest trainer began to count."""
    takes_turns: bool = False
    """It has come back while its successor was still training."""


class Runs:
    def __init__(
        self,
        session: Session,
        on_closed: Callable[[LoopWatcher], None],
        on_trainer_done: Callable[[nn.Module], None],
    ) -> None:
        self.watchers: list[LoopWatcher] = []
        self._session, self._on_closed, self._on_trainer_done = session, on_closed, on_trainer_done
        self._courses: dict[int, _Course] = {}
        """Those of the open watchers, by their ids."""
        self._of_trainers: list[TrainersWatcher] = []
        self._ended: weakref.WeakKeyDictionary[nn.Module, _Course] = weakref.WeakKeyDictionary()
        self._unused: list[Run] = []
        """Their watchers failed the trial, so the next model gets the name."""
        self._adopted: dict[str, _Course] = {}
        self._newcomers: list[LoopWatcher] = []
        """They have begun without an optimizer, and have yet to end their predecessors."""
        self._brief = 0
        self._has_garbage = False

    def has_trained(self, model: nn.Module) -> bool:
        return private.unwrapped(model) in self._ended

    def watch(
        self,
        model: nn.Module | dict[str, nn.Module],
        is_held: bool,
        in_use: Collection[int],
        is_late: bool,
        loss: nn.Module | None,
        has_outlasted: bool,
    ) -> LoopWatcher | None:
        """`in_use` has the ids of the other parameters that the present loop's optimizers hold.

        A model that `has_outlasted` the brief ones has taken `BRIEF` steps without a run.
        """
        models = list(by_key(model).values())
        keys = set().union(*map(keys_in, models))
        self._end_those_replaced(keys)
        if (
            not (known := self._course_of(models))
            and self._brief >= _MOST_BRIEF
            and not has_outlasted
        ):
            self._session.faults.warn(
                f"{_MOST_BRIEF} models in a row have each trained for under {BRIEF} steps, so "
                f"further ones are recorded only from step {BRIEF} on. To have all of a model's "
                "steps, pass it to watch()."
            )
            return None
        if known:
            known.takes_turns |= any(each.has_begun for each in self.watchers)
        elif is_held:
            self._end_predecessors(in_use)
        self._collect()
        course, keywords = known or self._new_course(), self._session.keywords
        if known:
            keywords["initial_step"] = known.end[0]
        elif has_outlasted:
            keywords["initial_step"] = keywords.get("initial_step") or BRIEF
        settings = Settings(loss, **keywords)

        def on_training() -> None:
            course.run.begin()
            if not (is_held or known):
                self._newcomers.append(watcher)

        oversight = Oversight(course.limit, on_training, lambda: self._forget(watcher))
        with self._giving_back(course), young_collections_only():
            watcher = LoopWatcher(model, course.run.directory, settings, oversight, is_late)
        has_others = any(run.state != "new" for run in self._session.runs)
        watcher.is_held, watcher.may_be_idle = (
            is_held,
            not known and (is_held or bool(in_use) or not has_others),
        )
        self.watchers.append(watcher)
        self._courses[id(watcher)] = course
        return watcher

    def follow_trainer(
        self,
        model: nn.Module,
        scaler: torch.amp.GradScaler | None,
        state: TrainingState,
        recipe: Recipe,
    ) -> TrainersWatcher:
        self._end_those_of([model])
        self._end_predecessors(())
        self._end_failed_trainers()
        # A trainer that resumes from a checkpoint knows the step, whatever the weights are.
        known = self._course_of([model], at_its_end=not state.step)
        course = known or self._new_course()
        if not state.step:
            course.before_trainer = course.end
        keywords = {k: v for k, v in self._session.keywords.items() if k != "initial_step"}

        def on_closed() -> None:
            self._of_trainers.remove(watcher)
            self._note_end(course, [model], watcher.position)
            self._on_trainer_done(model)

        oversight = Oversight(course.limit, course.run.begin, on_closed)
        settings, place = Settings(scaler=scaler, **keywords), course.run.directory
        with self._giving_back(course), young_collections_only():
            watcher = TrainersWatcher(
                model, place, settings, oversight, state, recipe, course.before_trainer
            )
        self._of_trainers.append(watcher)
        return watcher

    def adopt(self, directory: str, models: list[nn.Module]) -> Oversight:
        """The program watches these models itself."""
        self._end_those_of(models)
        if directory not in self._adopted:
            run = self._session.adopt(directory, is_chief=not distributed.rank())
            self._adopted[directory] = _Course(run, self._limit_for(run))
        course = self._adopted[directory]
        return Oversight(course.limit, course.run.begin, course.run.end)

    def review(self) -> None:
        """Call it between two steps, and from no hook of an optimizer's."""
        while self._newcomers:
            self._end_predecessors((), but=self._newcomers.pop())
        for watcher in list(self.watchers):
            limit = self._courses[id(watcher)].limit
            if watcher.is_hopeless:
                watcher.has_failed_trial = True
                watcher.dismiss()
            elif limit and watcher.idle_passes >= _MOST_IDLE_PASSES:
                watcher.close()
                limit.on_reached()

    def end_those_without_optimizer(self) -> None:
        """The program may have dropped their models, whose memory the next one will need."""
        finished = [each for each in self._of_this_thread() if each.has_lost_optimizers]
        finished = [each for each in finished if not self._courses[id(each)].takes_turns]
        while finished:
            finished.pop(0).close()
        self._collect()

    def end_for_good(self, watcher: LoopWatcher) -> None:
        """Its model begins again, in another run."""
        watcher.end_unmeasured()
        for model in watcher.models:
            self._ended.pop(private.unwrapped(model), None)

    def end_all(self, is_interrupted: bool = False) -> None:
        for watcher in list(self.watchers):
            watcher.end(is_interrupted)
        for unfinished in list(self._of_trainers):
            with unfinished.faults.guard("closing"):
                unfinished.__exit__(BaseException)

    def _of_this_thread(self) -> list[LoopWatcher]:
        return [each for each in self.watchers if each.thread == threading.get_ident()]

    def _end_predecessors(self, in_use: Collection[int], but: LoopWatcher | None = None) -> None:
        """A model that has had just one turn may be one of several that get each batch."""
        for watcher in self._of_this_thread():
            course = self._courses[id(watcher)]
            has_just_begun = watcher.is_untried or (
                watcher.has_begun and watcher.step - course.end[0] <= 1
            )
            goes_on = course.takes_turns or has_just_begun or not watcher.keys.isdisjoint(in_use)
            if watcher is not but and (watcher.has_lost_optimizers or not goes_on):
                # A few passes without an optimizer have only tried a model out, or timed it.
                watcher.may_be_idle &= watcher.is_held or watcher.idle_passes >= PATIENCE_WHILE_LIVE
                watcher.close()

    def _end_those_replaced(self, keys: set[int]) -> None:
        """By a watcher of these parameters."""
        for watcher in list(self.watchers):
            is_guess = watcher.is_untried and watcher.thread == threading.get_ident()
            is_apart = watcher.is_held and watcher.keys.isdisjoint(keys)
            if (is_guess and not is_apart) or watcher.keys <= keys:
                watcher.dismiss()

    def _end_failed_trainers(self) -> None:
        """Transformers does not tell of an exception. But one trainer may also run in another."""
        at_work = {id(value) for _, value in variables_on_stack()} if self._of_trainers else ()
        for watcher in list(self._of_trainers):
            if watcher.thread == threading.get_ident() and id(watcher.model) not in at_work:
                watcher.__exit__(BaseException)

    def _collect(self) -> None:
        """A closed watcher holds its model until the collector finds it."""
        if self._has_garbage:
            self._has_garbage = False
            gc.collect()

    def _end_those_of(self, models: list[nn.Module]) -> None:
        keys = set().union(*map(learning_keys, models))
        for watcher in list(self.watchers):
            if not watcher.keys.isdisjoint(keys):
                watcher.dismiss()
        for other in list(self._of_trainers):
            if not keys_in(other.model).isdisjoint(keys):
                other.__exit__(BaseException)

    def _course_of(self, models: list[nn.Module], at_its_end: bool = True) -> _Course | None:
        """The run that has trained just these models. Other weights than it left begin another."""
        members = [*map(private.unwrapped, models)]
        course = self._ended.get(members[0])
        if not course or [id(each()) for each in course.members] != [*map(id, members)]:
            return None
        return course if not at_its_end or course.weights == _sample(models) else None

    def _new_course(self) -> _Course:
        is_chief = not distributed.rank()
        run = self._unused.pop() if self._unused else self._session.new_run(is_chief)
        return _Course(run, self._limit_for(run))

    def _limit_for(self, run: Run) -> StepLimit | None:
        steps = self._session.steps
        return StepLimit(steps, run.reach_last_step) if steps else None

    @contextlib.contextmanager
    def _giving_back(self, course: _Course) -> Iterator[None]:
        try:
            yield
        except Exception:
            self._give_back(course.run)
            raise

    def _give_back(self, run: Run) -> None:
        if run.state == "new":
            self._unused.append(run)

    def _forget(self, watcher: LoopWatcher) -> None:
        self.watchers.remove(watcher)
        self._newcomers = [each for each in self._newcomers if each is not watcher]
        course = self._courses.pop(id(watcher))
        if watcher.has_begun:
            self._note_end(course, watcher.models, (watcher.step, 0))
        else:
            self._give_back(course.run)
        self._on_closed(watcher)

    def _note_end(self, course: _Course, models: list[nn.Module], end: tuple[int, int]) -> None:
        course.run.end()
        self._has_garbage = True
        self._brief = self._brief + 1 if end[0] < BRIEF else 0
        members = [*map(private.unwrapped, models)]
        course.members, course.end = [*map(weakref.ref, members)], end
        self._ended.update(dict.fromkeys(members, course))
        with contextlib.suppress(RuntimeError):  # The device may have failed.
            course.weights = _sample(models)


def _sample(models: list[nn.Module]) -> bytes:
    """Of the parameters that can be read without a copy, whether they are frozen or not."""
    parameters = (each for model in models for each in model.parameters())
    made = (p for p in parameters if not (nn.parameter.is_lazy(p) or p.is_meta))
    floats = (p for p in made if p.is_floating_point() and p.itemsize > 1)
    plain = [p for p in floats if p.is_contiguous() and not private.is_encoded(p)]
    return values_of(sample_of(plain)).tobytes()
