"""Notices what a training loop leaves out: clearing gradients, updating, leaving `eval()`."""

import math
import operator
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from tb_layerstats.backends.torch import making, private
from tb_layerstats.backends.torch.distributed import world_size
from tb_layerstats.backends.torch.loop.by_hand import is_held, sample_of, values_of
from tb_layerstats.backends.torch.loop.clearing import GradientClearing
from tb_layerstats.backends.torch.loop.events import BackwardPass, Listener, Update
from tb_layerstats.backends.torch.loop.rollouts import Rollouts
from tb_layerstats.backends.torch.loop.scaled import ScaledGradients
from tb_layerstats.backends.torch.loop.target_gradients import TargetGradients
from tb_layerstats.backends.torch.model.lines import line_of_models
from tb_layerstats.backends.torch.model.tree import ModuleTree
from tb_layerstats.backends.torch.ranks.store import Ranks
from tb_layerstats.backends.torch.tensors.transfer import Transfer
from tb_layerstats.task.sources import Site
from tb_layerstats.task.summary import HalfWeights, Loop

_SECONDS = 5.0
_MOST_VALUES = 2048
"""The size of the sample of its weights that a rank sends."""
_IS_TRAINING = operator.attrgetter("training")
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)


class LoopAudit(Listener):
    part = "checking the loop"

    def __init__(self, tree: ModuleTree, ranks: Ranks, rollouts: Rollouts) -> None:
        self._tree, self._ranks, self._rollouts = tree, ranks, rollouts
        self._steps_done = 0
        self._roots = [private.unwrapped(root) for root in tree.models.values()]
        self._held: set[int] = set()
        """The parameters of all optimizers that have updated the model."""
        self._backwards = self._updates = self._most_calls = 0
        self._first_sample: Transfer | None = None
        self._clearing, self._scaled = GradientClearing(tree), ScaledGradients(tree)
        self._targets = TargetGradients(tree)
        self.helpers = self._clearing, self._scaled, self._targets
        """Its parts that are listeners too, and have to be added to the events."""
        self._half_weights = HalfWeights()
        self._never_trained = self._has_evaluated = False
        self._eval_steps: list[int] = []
        """The first and the latest step in inference mode, and their number."""
        self._eval_layer = ""
        self._is_in_eval: bool | None = None
        """The mode at the step's latest backward pass, as earlier ones may only make adversarial
        inputs. It is None in a step that has had no pass."""

    def on_pass(self, backward: BackwardPass) -> None:
        if backward.reached and backward.results:
            # A function that is only a part of the loss counts as one of several.
            is_part = self._tree.loss is None and not backward.is_one_call
            self._most_calls = max(self._most_calls, len(backward.results), 2 * is_part)

    def on_step_begin(self, steps_done: int) -> None:
        self._steps_done, self._is_in_eval = steps_done, None

    def before_call(self) -> None:
        self._has_evaluated |= self._all_are_in_eval()

    def on_bare_loss(self, name: str, arguments: tuple, value: torch.Tensor) -> None:
        self._has_evaluated = True

    def on_backward(self) -> None:
        if not self._backwards:
            self.ignore(Listener.before_call, Listener.on_bare_loss)
            self._first_sample = self._sample()
        self._backwards += 1
        self._is_in_eval = self._all_are_in_eval()

    def on_optimizer(self, optimizer: Optimizer) -> None:
        self._held |= {id(p) for group in optimizer.param_groups for p in group["params"]}
        self._find_half_weights(optimizer)

    def on_update(self, update: Update) -> None:
        self._updates += 1
        if self._all_are_in_eval() if self._is_in_eval is None else self._is_in_eval:
            step = self._steps_done + 1
            first, latest, count = self._eval_steps or (step, 0, 0)
            self._eval_steps = [first, step, count + (step != latest)]
            if not count:
                self._eval_layer = next(self._layers_with_modes(), "")
                self._tree.sources.note(Site.EVAL, line_of_models(self._tree, Site.EVAL))

    def note_end(self, was_held: bool) -> None:
        """The program has ended with the first weights. It may only have meant to score them.

        `was_held` says that an optimizer is known to have held them, which may be gone by now.
        """
        if not (self._backwards or self._updates or self._has_evaluated):
            learning = [w.tensor for w in self._tree.weights() if w.tensor.requires_grad]
            self._never_trained = was_held or is_held(learning)

    def first_faults(self) -> Loop:
        """The part of `describe` that more steps cannot take back. It waits for no device."""
        stale = self._clearing.describe() if self._clearing.is_settled else (0, ())
        first, _, count = self._eval_steps or (0, 0, 0)
        return Loop(
            is_seen=True,
            stale_updates=stale[0],
            stale_layers=stale[1],
            eval_since=first,
            eval_steps=count,
            eval_layer=self._eval_layer,
        )

    def describe(self, step: int) -> Loop:
        unoptimized, unregistered = self._unoptimized() if step and self._updates else ((), ())
        first_sample = None if self._updates else self._first_sample
        is_idle = first_sample and np.array_equal(
            values_of(first_sample), values_of(self._sample())
        )
        stale_updates, stale_layers = self._clearing.describe()
        first, _, count = self._eval_steps or (0, 0, 0)
        return Loop(
            is_seen=True,
            unoptimized=unoptimized,
            unregistered=unregistered,
            idle_backwards=self._backwards if is_idle else 0,
            stale_updates=stale_updates,
            stale_layers=stale_layers,
            scaled_change=self._scaled.describe(),
            half_weights=self._half_weights,
            target_layer=self._targets.layer_among(self._held),
            never_trained=self._never_trained,
            eval_since=first,
            eval_steps=count,
            eval_layer=self._eval_layer,
            ranks=world_size(),
            ranks_apart=self._compare_ranks(step) if step else math.nan,
            losses_a_pass=self._most_calls,
            has_rollouts=self._rollouts.are_seen,
        )

    def _all_are_in_eval(self) -> bool:
        """Of several models, one that only passes gradients on may well be in inference mode."""
        return not any(map(_IS_TRAINING, self._roots))

    def _find_half_weights(self, optimizer: Optimizer) -> None:
        for group in optimizer.param_groups:
            keys = {id(p) for p in group["params"] if p.dtype == torch.float16 and p.requires_grad}
            if keys and isinstance(epsilon := group.get("eps"), int | float):
                for weight in self._tree.weights():
                    if weight.key in keys and not self._half_weights.epsilon <= epsilon:
                        self._half_weights = HalfWeights(weight.layer, float(epsilon))

    def _unoptimized(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        def is_left_out(parameter: torch.Tensor) -> bool:
            has_gradient = parameter.requires_grad and parameter.grad is not None
            return has_gradient and id(parameter) not in self._held

        weights = self._tree.weights()
        known = {weight.key for weight in weights}
        hidden = []
        for name, module in self._in_plain_containers():
            if any(is_left_out(p) and id(p) not in known for p in module.parameters()):
                hidden.append(name)
                self._tree.sources.note(Site.MADE, making.line_at(Site.MADE, module), name)
        layers = [w.layer for w in weights if w.is_parameter and is_left_out(w.tensor)]
        return tuple(dict.fromkeys([*hidden, *layers]))[:16], tuple(hidden[:16])

    def _in_plain_containers(self) -> Iterator[tuple[str, nn.Module]]:
        for node in self._tree.nodes():
            for name, held in vars(node.module).items():
                if name in private.MODULE_ATTRIBUTES or not isinstance(held, list | tuple | dict):
                    continue
                path = f"{node.name}/{name}" if node.parent else name
                for key, each in held.items() if isinstance(held, Mapping) else enumerate(held):
                    if not isinstance(each, nn.Module):
                        break
                    yield f"{path}/{key}", each

    def _layers_with_modes(self) -> Iterator[str]:
        """Dropout in a frozen base is often switched off on purpose."""
        in_base = not all(p.requires_grad for root in self._roots for p in root.parameters())
        for node in self._tree.nodes():
            module = node.module
            learns = any(p.requires_grad for p in module.parameters(recurse=False))
            in_base &= not learns
            drops = isinstance(module, _DROPOUTS) and module.p > 0 and not in_base
            normalizes = getattr(module, "track_running_stats", False) and learns
            if (drops or normalizes) and not module.training:
                yield node.name

    def _sample(self) -> Transfer:
        return sample_of([w.tensor for w in self._tree.weights() if w.tensor.requires_grad])

    def _compare_ranks(self, step: int) -> float:
        is_out_of_reach = self._ranks.may_be_out_of_step or self._tree.is_sharded()
        # Ranks that never synchronise may be far apart, so none asks whether all are watching yet.
        if is_out_of_reach or not self._ranks.is_connected:
            return math.nan
        own, topic = values_of(self._sample()), ("weights", step)
        own = own[:: len(own) // _MOST_VALUES + 1]
        if self._ranks.rank:
            self._ranks.send(topic, own)
            return math.nan
        others = [
            each for each in self._ranks.receive(topic, _SECONDS) or () if len(each) == len(own)
        ]
        gaps = [np.linalg.norm(each - own) / np.linalg.norm(own) for each in others]
        return float(max(gaps, default=math.nan))
