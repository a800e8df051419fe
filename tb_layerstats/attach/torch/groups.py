"""Decides which models train together, and so share a run."""

import torch
from torch import nn
from torch.optim import Optimizer

from tb_layerstats.attach.torch.claims import Claims
from tb_layerstats.attach.torch.loop import TrainingLoop
from tb_layerstats.attach.torch.models import (
    Modules,
    are_alike,
    is_of_keras,
    keys_in,
    learning_keys,
    parameters_of,
)
from tb_layerstats.backends.torch.probe.graph import is_in_series


def group_of(
    seeds: list[nn.Module], loop: TrainingLoop, modules: Modules, claims: Claims
) -> list[nn.Module]:
    """With the models that share an optimizer, and those that the same loop is to train.

    They come in the order of the optimizers' parameters, which is usually that of their calls.
    """
    left = claims.left_keys()

    def is_ours(model: nn.Module) -> bool:
        return (
            bool(keys := learning_keys(model)) and keys.isdisjoint(left) and not is_of_keras(model)
        )

    group = [*filter(is_ours, seeds)]
    keys: set[int] = set().union(*map(keys_in, group))
    for model in filter(is_ours, _partners(group, keys, loop, modules, claims) if group else []):
        if not (own := keys_in(model)) <= keys:
            group = [each for each in group if not keys_in(each) <= own] + [model]
            keys |= own
    order = [id(each) for optimizer in claims.optimizers for each in parameters_of(optimizer)]
    places = {key: place for place, key in reversed(list(enumerate(order)))}
    return sorted(group, key=lambda model: min(places.get(key, -1) for key in learning_keys(model)))


def is_joined_by(
    model: nn.Module, earlier: list[nn.Module], loop: TrainingLoop, modules: Modules, claims: Claims
) -> bool:
    """Whether the loop trains a new model together with all of those of a run that has begun."""
    if not loop.is_loop or "backward" not in loop.names:
        return False
    if any(are_alike(model, each) or keys_in(model) & keys_in(each) for each in earlier):
        return False
    used = _optimizers_in(loop)
    return all(
        modules.is_used(each) and any(one in used for one in claims.holders(keys_in(each)))
        for each in (model, *earlier)
    )


def without_helpers(
    models: list[nn.Module], held: set[int], loss: torch.Tensor, guessed: list[nn.Module]
) -> list[nn.Module]:
    """Those with a parameter in `held`, or else the `guessed` ones, and their parts.

    A part seems meant to learn though it has no optimizer, unlike a teacher or a target network.
    """
    trained = [each for each in models if not keys_in(each).isdisjoint(held)] or guessed
    keys: set[int] = set().union(*map(keys_in, trained))

    def is_part(model: nn.Module) -> bool:
        is_copy = any(are_alike(model, each) for each in trained)
        return model.training and not is_copy and is_in_series(loss, keys_in(model), keys)

    return [each for each in models if each in trained or is_part(each)]


def _partners(
    seeds: list[nn.Module], keys: set[int], loop: TrainingLoop, modules: Modules, claims: Claims
) -> list[nn.Module]:
    """`keys` has the seeds' parameters."""
    own = claims.holders(keys)
    used = _optimizers_in(loop)
    for later in loop.later_loops() if len(own) < len(claims.optimizers) else ():
        if any(each in own for each in _optimizers_in(later)):  # The present loop is a warm-up.
            used += _optimizers_in(later)
    sharing: list[nn.Module] = []
    beside: list[nn.Module] = []
    for optimizer, has_served in list(claims.optimizers.items()):
        parameters = parameters_of(optimizer)
        if optimizer in own:
            is_earlier = has_served or not claims.watched(False).isdisjoint(map(id, parameters))
            if optimizer in used or not is_earlier:
                sharing += modules.models_with(p for p in parameters if id(p) not in keys)
        elif claims.are_unclaimed(parameters, or_on_trial=True):
            others = modules.models_with(parameters)
            is_named = any(map(modules.is_used, others)) and not has_served
            if is_named or (own and optimizer in used):
                beside += others
    # Models of one design, with an optimizer each, are being compared.
    are_rivals = all(any(are_alike(each, seed) for seed in seeds) for each in beside)
    return sharing if are_rivals else sharing + beside


def _optimizers_in(loop: TrainingLoop) -> list[object]:
    """With those that a library has wrapped."""
    used = [each for _, each in loop.uses(Optimizer)]
    return [*used, *(vars(each).get("optimizer") for each in used)]
