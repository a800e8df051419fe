"""Decides when to begin watching a model.

A watcher is best set just before a model's first call, when nothing proves yet that it trains. So
it is set on trial, by what the loop's code mentions, and the first backward pass checks that guess.
Where no call was heard, watching begins with that pass, or at the latest with the first update.
"""

import contextlib
import os
import sys
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from tb_layerstats.attach.session import Session
from tb_layerstats.attach.torch import models
from tb_layerstats.attach.torch.claims import Claims
from tb_layerstats.attach.torch.groups import group_of, is_joined_by, without_helpers
from tb_layerstats.attach.torch.hooks import PART, GlobalHooks
from tb_layerstats.attach.torch.loop import TrainingLoop
from tb_layerstats.attach.torch.models import Modules, keys_in, learning_keys, parameters_of
from tb_layerstats.backends.torch import oversight, private
from tb_layerstats.backends.torch.making import line_at
from tb_layerstats.backends.torch.probe.graph import leaves, sources_of
from tb_layerstats.task.sources import Site

if TYPE_CHECKING:
    from tb_layerstats.attach.torch.runs import Runs
    from tb_layerstats.attach.torch.watchers import LoopWatcher, TrainersWatcher

_FIRST_PASSES = 8
"""After any news, the graphs of so many backward passes are searched for other models."""
_REVIEW_EVERY = 64
_FIRST_ROLLOUTS = 64
"""So many calls without gradients are looked at, for a loop that may never get to its update."""


class Finder(contextlib.ExitStack):
    """Implements `hooks.Signs`. It keeps nothing alive but the models that it watches."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session, self._process = session, os.getpid()
        self._own_runs: Runs | None = None
        self._claims = Claims(self._watched_keys)
        self._passes = 0
        self._others_watch = False
        self._rollouts_left = _FIRST_ROLLOUTS

    def __enter__(self) -> "Finder":
        self._hooks = GlobalHooks(self, self._session)
        self.callback(self._hooks.close)
        self.push(self._end_runs)
        self.enter_context(self._session.when_idle(self._on_idle))
        self.enter_context(oversight.adopting(self._adopt))
        for model in oversight.watched_models():
            self.leave(model)
        if private.COMPILER in sys.modules:  # The first optimizer imports it.
            found = (each for each in models.instances(Optimizer) if "param_groups" in vars(each))
            self._claims.optimizers.update(dict.fromkeys(filter(_is_programs, found), False))
        self._hooks.listen()
        return self

    @property
    def runs(self) -> "Runs":
        """The first use imports the watcher, and with it PyTorch's compiler."""
        if self._open_runs is None:
            from tb_layerstats.attach.torch.runs import Runs

            runs = Runs(self._session, self._on_closed, self._take_back)
            self._own_runs, self._process = runs, os.getpid()
        assert self._own_runs
        return self._own_runs

    def leave(self, model: nn.Module) -> None:
        """Someone else sees to this model."""
        self._claims.left.add(model)
        self._others_watch = True

    def follow_trainer(self, model: nn.Module, *facts: Any) -> "TrainersWatcher":
        try:
            return self.runs.follow_trainer(model, *facts)
        finally:
            self.leave(model)

    def is_watched_by_program(self, model: nn.Module) -> bool:
        return any(
            not learning_keys(model).isdisjoint(keys_in(m)) for m in oversight.watched_models()
        )

    def on_optimizer(self, optimizer: Optimizer, parameters: list[torch.Tensor]) -> None:
        if not _is_programs(optimizer):
            return
        self._claims.note_optimizer(optimizer, parameters)
        self._allow_rollouts(self._rollouts_left)
        if is_news := bool(self._claims.free(parameters)):
            self._refresh()  # A model may have been given a new head.
        served = [each for each in self._watchers if not each.keys.isdisjoint(map(id, parameters))]
        if sum(each.note_new_optimizer() for each in served) or is_news:
            self._wake()
        if is_news and not served and self._open_runs:
            self._open_runs.end_those_without_optimizer()

    def before_call(self, module: nn.Module) -> None:
        if not (module.training or self._claims.optimizers) or private.is_replica(module):
            return
        module = private.without_fabric(module)
        if not torch.is_grad_enabled():
            return self._before_rollout(module)
        watcher = self._watcher_of(module)
        if (not watcher or watcher.is_untried) and not all(p.is_leaf for p in module.parameters()):
            return  # `functional_call` has put other tensors in their places.
        if watcher:
            if watcher.was_set_too_soon(module):
                watcher.dismiss()
            elif watcher.has_started_over():
                self.runs.end_for_good(watcher)
            else:
                return
        if not (free := self._claims.free(module.parameters()) or self._free_beside(module)):
            return
        if models.is_of_keras(module):
            return self.leave(module)
        is_held = bool(self._claims.holders(set(map(id, free))))
        if not is_held and not module.training:
            return
        loop = TrainingLoop()
        if not loop.names.isdisjoint(["backward", "grad", *["step"] * is_held]):
            self._before_first_call(module, loop, is_held)

    def before_backward(self, loss: torch.Tensor) -> None:
        self._passes += 1
        self._stop_waiting()
        if self._open_runs:
            self._open_runs.review()
        is_awaited = any(each.is_untried for each in self._watchers)
        if is_awaited or self._passes <= _FIRST_PASSES:
            self._search(loss)
        elif self._passes % _REVIEW_EVERY == _FIRST_PASSES + 1 and self._may_rest():
            self._hooks.rest()

    def is_new(self, optimizer: Optimizer) -> bool:
        if self._claims.count_if_put_off(optimizer):
            return False
        parameters = [each for each in parameters_of(optimizer) if isinstance(each, nn.Parameter)]
        if any(id(each) in watcher.keys for watcher in self._watchers for each in parameters[:1]):
            return False
        return self._claims.are_unclaimed(
            parameters, heeds_passed=optimizer not in self._claims.optimizers
        )

    def before_step(self, optimizer: Optimizer, args: tuple, kwargs: dict[str, object]) -> None:
        """A closure has yet to call the model. Any other update has had a pass that was missed."""
        loop, parameters = TrainingLoop(), parameters_of(optimizer)
        has_closure = any(map(callable, (*args[1:], kwargs.get("closure"))))
        # A scheduler or a checkpoint's loader may call `step()` before training.
        if not (has_closure or (loop.is_loop and any(p.grad is not None for p in parameters))):
            return
        self._claims.optimizers.setdefault(optimizer, False)
        modules = Modules(loop, self._claims.held_keys())
        group = group_of(modules.models_with(parameters), loop, modules, self._claims)
        if watcher := self._watch(group, loop, modules, is_late=not has_closure):
            watcher.join_update(optimizer, args, kwargs)
        else:
            self._claims.pass_over(parameters)
            del self._claims.optimizers[optimizer]

    def _before_rollout(self, module: nn.Module) -> None:
        """The watcher is set only to report it if nothing else ever happens."""
        self._allow_rollouts(self._rollouts_left - 1)
        if not module.training or torch.is_inference_mode_enabled() or self._session.runs:
            return
        if not self._claims.holders(set(map(id, self._claims.free(module.parameters())))):
            return
        if any(line_at(Site.LOADED, each) for each in module.modules()):
            return  # It may only be meant to play or to be scored.
        if "backward" in (loop := TrainingLoop()).names and not models.is_of_keras(module):
            self._before_first_call(module, loop, is_held=True)
            for watcher in self._watchers:
                watcher.only_waits = True

    def _allow_rollouts(self, count: int) -> None:
        self._rollouts_left = count
        self._hooks.hear_rollouts(count > 0)

    def _stop_waiting(self) -> None:
        self._allow_rollouts(0)
        for watcher in list(self._watchers):
            if watcher.only_waits and watcher.is_untried:
                watcher.dismiss()

    def _before_first_call(self, module: nn.Module, loop: TrainingLoop, is_held: bool) -> None:
        if not is_held and (served := self._runs_trained_by(loop)):
            # It is a teacher or the like, unless a first backward pass is yet to reach it.
            if not any(each.is_untried for each in served):
                self._claims.pass_over(module.parameters())
            return None
        trained = self._claims.held_keys() if is_held else set()
        modules = Modules(loop, trained)
        model = modules.model_around(module, is_called=True)
        if self._open_runs and self._open_runs.has_trained(model) and not model.training:
            return self._claims.pass_over(module.parameters())
        if watcher := self._watcher_of(private.unwrapped(model)):  # It has gained a layer.
            return watcher.refresh()
        if is_held:
            self._end_runs_joined_by(model, loop, modules)
        group = group_of([model], loop, modules, self._claims)
        loss = models.own_loss(loop)
        if watcher := self._watch(group, loop, modules, is_late=False, loss=loss):
            watcher.note_first_call(module)
        else:
            self._claims.pass_over(module.parameters())

    def _end_runs_joined_by(self, model: nn.Module, loop: TrainingLoop, modules: Modules) -> None:
        """Their models go on in the run that it is about to get."""
        for watcher in [each for each in self._watchers if each.has_begun]:
            if is_joined_by(model, watcher.models, loop, modules, self._claims):
                watcher.close()

    def _search(self, loss: torch.Tensor) -> None:
        """Checks the watchers that are on trial against this pass, and looks for other models."""
        reached, held = leaves(loss), self._claims.held_keys()
        keys = set(map(id, reached))
        weights = [each for each in reached if isinstance(each, nn.Parameter) or id(each) in held]
        has_inputs = any(not isinstance(each, nn.Parameter) for each in reached)
        touched = [each for each in self._watchers if not keys.isdisjoint(each.keys)]
        untried = [each for each in touched if each.is_untried]
        for watcher in untried:
            watcher.reaches_inputs = has_inputs
        strays = self._claims.free(weights)
        if strays and touched:
            hidden = {id(p) for w in touched for m in w.models for p in models.unregistered_in(m)}
            self._claims.pass_over(each for each in strays if id(each) in hidden)
            strays = self._claims.free(strays)
        guessed = [model for watcher in untried for model in watcher.models]
        kept = [each for each in guessed if not keys_in(each).isdisjoint(keys | held)]
        kept = without_helpers(kept, held, loss, kept)
        is_right = len(kept) == len(guessed) and all(each.has_right_loss(loss) for each in untried)
        if not (untried or strays):
            return
        loop = TrainingLoop()
        # In `scaler.scale(loss_of(model(x)))`, the method is looked up before a watcher wraps it.
        for watcher in untried:
            watcher.note_scalers(_scalers_of(loss, loop, searches=False), loss)
        if is_right and len(untried) < 2 and not strays:
            return
        modules = Modules(loop, held | keys)
        if modules.has_loose(each for each in strays if id(each) in held):
            has_inputs = True
            for watcher in untried:
                watcher.reaches_inputs |= not watcher.is_held
        # FSDP2 puts other parameters in the places of a watched model's.
        found = [each for each in modules.models_with(strays) if not self._watcher_of(each)]
        chosen = [each for each in found if not keys_in(each).isdisjoint(held)]
        unheld = [each for each in found if keys_in(each).isdisjoint(held)]
        if kept or chosen:  # The optimizer may have been denied a part of the model.
            group = without_helpers([*kept, *chosen, *unheld], held, loss, kept)
            is_right &= all(each in group for each in kept)
            kept, chosen = [m for m in kept if m in group], [m for m in group if m not in kept]
        elif not touched:  # With inputs among the leaves, `eval()` means an attribution or attack.
            chosen = [each for each in unheld if each.training or not has_inputs]
        if chosen or not is_right or len(untried) > 1:
            scalers = _scalers_of(loss, loop, searches=True)
            for watcher in untried:
                watcher.dismiss()
            if len(scalers) > 1:
                return  # The gradients could not be unscaled, so it waits for the update.
            group = group_of(kept + chosen, loop, modules, self._claims)
            if late := self._watch(group, loop, modules, is_late=True):
                late.note_scalers(scalers, loss)
                late.reaches_inputs = has_inputs
        self._claims.pass_over(self._claims.free(strays))

    def _watch(
        self,
        group: list[nn.Module],
        loop: TrainingLoop,
        modules: Modules,
        is_late: bool,
        loss: nn.Module | None = None,
    ) -> "LoopWatcher | None":
        if not group:
            return None
        self._passes = 0
        self._stop_waiting()
        keys = set().union(*map(keys_in, group))
        in_use = {id(p) for _, each in loop.uses(Optimizer) for p in parameters_of(each)} - keys
        with self._session.guard(f"watching {type(group[0]).__name__}", "It is not recorded"):
            named, is_held = modules.named(group), bool(self._claims.holders(keys))
            has_outlasted = self._claims.has_outlasted(keys)
            if not (
                watcher := self.runs.watch(named, is_held, in_use, is_late, loss, has_outlasted)
            ):
                self._claims.put_off(keys)
            return watcher
        for model in group:
            self.leave(model)
        return None

    @property
    def _open_runs(self) -> "Runs | None":
        """A forked child leaves the parent's runs alone."""
        return self._own_runs if self._process == os.getpid() else None

    @property
    def _watchers(self) -> "list[LoopWatcher]":
        return self._open_runs.watchers if self._open_runs else []

    def _watcher_of(self, module: nn.Module) -> "LoopWatcher | None":
        keys = id(module), id(private.unwrapped(module))
        return next((each for each in self._watchers if not each.modules.isdisjoint(keys)), None)

    def _refresh(self) -> None:
        for watcher in self._watchers:
            watcher.refresh()

    def _watched_keys(self, on_trial_too: bool) -> set[int]:
        watchers = (each for each in self._watchers if on_trial_too or not each.is_untried)
        return set().union(*(each.keys for each in watchers))

    def _free_beside(self, module: nn.Module) -> list[torch.Tensor]:
        """If it is a frozen part of a model that the loop uses, that model's free parameters."""
        first = next(module.parameters(), None)
        if first is None or first.requires_grad:
            return []
        if not self._claims.has_waiting_optimizer():
            return []
        around = (m for _, m in TrainingLoop().uses(nn.Module) if id(first) in keys_in(m))
        return self._claims.free(each for model in around for each in model.parameters())

    def _runs_trained_by(self, loop: TrainingLoop) -> "list[LoopWatcher]":
        watched = (self._watcher_of(module) for _, module in loop.uses(nn.Module))
        return [each for each in watched if each and (each.is_held or each.has_begun)]

    def _may_rest(self) -> bool:
        """Whether only a new optimizer could announce another model."""
        if any(not (each.is_held and each.has_begun) for each in self._watchers):
            return False
        return (
            bool(self._watchers or self._others_watch) and not self._claims.has_waiting_optimizer()
        )

    def _wake(self) -> None:
        self._passes = 0
        self._hooks.listen()

    def _on_closed(self, watcher: "LoopWatcher") -> None:
        if watcher.has_begun:
            self._claims.optimizers.update(dict.fromkeys(self._claims.holders(watcher.keys), True))
        elif watcher.has_failed_trial:
            self._claims.pass_over(p for model in watcher.models for p in model.parameters())

    def _take_back(self, model: nn.Module) -> None:
        """Its trainer has finished."""
        self._claims.left.discard(model)
        self._others_watch = False

    def _on_idle(self) -> None:
        if self._open_runs:
            self._open_runs.end_all()
        self._wake()

    def _adopt(self, directory: str, watched: list[nn.Module]) -> oversight.Oversight | None:
        with self._session.guard(PART):
            adopted = self.runs.adopt(directory, watched)
            for model in watched:
                self.leave(model)
            return adopted
        return None

    def _end_runs(self, kind: type | None, *_: object) -> None:
        if self._open_runs:
            self._open_runs.end_all(is_interrupted=kind is not None)


def _is_programs(optimizer: Optimizer) -> bool:
    return not type(optimizer).__module__.startswith("tb_layerstats.")


def _scalers_of(loss: torch.Tensor, loop: TrainingLoop, searches: bool) -> list[GradScaler]:
    """Those that may have scaled this loss. If the loop names none, it `searches` the process."""
    if not any(node.name().startswith("Mul") for node in sources_of(loss)):
        return []
    scalers = [each for _, each in loop.uses(GradScaler)]
    scalers = scalers or (models.instances(GradScaler) if searches else [])
    return [each for each in scalers if private.loss_scale(each) is not None]
