"""Decides what the model is, given one of its layers or parameters, and what to call it.

A parameter does not know its module, nor a module its parent, so the process's modules are listed
through the garbage collector when a model begins.
"""

import gc
import inspect
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from tb_layerstats.attach.torch.loop import TrainingLoop, variables_on_stack
from tb_layerstats.backends.torch import private

_Kind = TypeVar("_Kind")
_VAGUE_NAMES = ("self", "module", "cls")
_MOST_ENTRIES = 256
_LOSS_FUNCTIONS = frozenset(
    name for name in vars(nn.functional) if name.endswith(("_loss", "kl_div")) or "entropy" in name
)


class Modules:
    """All the modules of the process, for one decision. It must not be kept."""

    def __init__(self, loop: TrainingLoop, trained: Collection[int]) -> None:
        """`trained` has the ids of the parameters that seem to be trained."""
        self._trained = trained
        self._used = {id(module): name for name, module in loop.uses(nn.Module)}
        # The collector does not list what `gc.freeze()` has seen.
        seen = [m for _, used in loop.uses(nn.Module) if _is_made(used) for m in used.modules()]
        self._owners: dict[int, nn.Module] = {}
        self._parents: dict[int, list[nn.Module]] = defaultdict(list)
        for module in {id(each): each for each in (*seen, *instances(nn.Module))}.values():
            if _is_made(module) and private.without_fabric(module) is module:
                for parameter in private.own_parameters(module).values():
                    self._owners.setdefault(id(parameter), module)
                for child in private.own_modules(module).values():
                    self._parents[id(child)].append(module)

    def model_around(self, module: nn.Module, is_called: bool) -> nn.Module:
        """The least module with the most trained weights, or what the loop uses around that.

        A holder that only adds a copy, such as a target network or a moving average, is no model.
        """
        around = [each for each in self._ancestors(module) if not private.wrapped_by(each)]
        options = sorted([module, *around], key=_size)
        base = max(options, key=lambda each: len(keys_in(each).intersection(self._trained)))
        own = keys_in(base)

        def is_model(holder: nn.Module) -> bool:
            if extra := _form(holder, without=own):
                return extra != _form(base)
            return not is_called or self._used.get(id(holder)) == "self"

        holders = [each for each in self._ancestors(base) if any(each is a for a in around)]
        holders = [*filter(is_model, holders)]
        used = [each for each in holders if self._is_used(each)]
        if not (used or is_called or self._is_used(base)):
            used = holders
        model = max([base, *used], key=_size)
        # The loop may have called the wrapper's `forward` directly.
        is_inside = any(map(private.has_been_called, self._parents[id(model)]))
        return model if is_called and model is module and not is_inside else self._wrapped(model)

    def models_with(self, parameters: Iterable[torch.Tensor]) -> list[nn.Module]:
        models: list[nn.Module] = []
        covered: set[int] = set()
        for key in map(id, parameters):
            if key not in covered and (owner := self._owners.get(key)) is not None:
                models.append(self.model_around(owner, is_called=False))
                covered |= keys_in(models[-1])
        return models

    def is_used(self, model: nn.Module) -> bool:
        """Whether the loop names it, or a module in it."""
        return any(id(each) in self._used for each in model.modules())

    def has_loose(self, parameters: Iterable[torch.Tensor]) -> bool:
        """Whether one belongs to no module, as an image does that is being optimized."""
        return any(id(each) not in self._owners for each in parameters)

    def named(self, models: Sequence[nn.Module]) -> nn.Module | dict[str, nn.Module]:
        """What to give `watch`. Each of several has its variable's name, or else its class's."""
        if len(models) == 1:
            return models[0]
        on_stack = list(variables_on_stack())
        variables = [*self._used.items(), *((id(value), name) for name, value in on_stack)]
        entries = [each for name, value in on_stack for each in _entries_of(name, value)]
        # If some have no variable, another's may be that of a loop over all of them.
        all_have_one = set(map(id, models)) <= {key for key, name in variables if _is_telling(name)}
        variables = variables + entries if all_have_one else entries + variables
        named: dict[str, nn.Module] = {}
        for model in models:
            layers = {id(model), id(private.unwrapped(model))}
            names = [n for key, n in variables if key in layers and _is_telling(n)]
            kind = type(private.unwrapped(model)).__name__.removeprefix("FSDP")
            names += [kind, f"{kind}_{len(named) + 1}"]
            named[next(name for name in names if name not in named)] = model
        return named

    def _is_used(self, module: nn.Module) -> bool:
        return id(module) in self._used or id(self._wrapped(module)) in self._used

    def _wrapped(self, module: nn.Module) -> nn.Module:
        """With the wrappers for compilation and data parallelism that are around it."""
        wrappers = [p for p in self._parents[id(module)] if private.wrapped_by(p) is module]
        wrappers.sort(key=lambda each: id(each) not in self._used)
        return self._wrapped(wrappers[0]) if wrappers else module

    def _ancestors(self, module: nn.Module) -> list[nn.Module]:
        found, waiting = {id(module): module}, [module]
        for each in waiting:
            new = {id(p): p for p in self._parents[id(each)] if id(p) not in found}
            found |= new
            waiting += new.values()
        return waiting[1:]


def instances(kind: type[_Kind]) -> list[_Kind]:
    """It takes some 50 ms in a large program."""
    objects = gc.get_objects()
    kinds = {each for each in set(map(type, objects)) if issubclass(each, kind)}
    return [each for each in objects if type(each) in kinds]


def keys_in(model: nn.Module) -> set[int]:
    return set(map(id, model.parameters()))


def learning_keys(model: nn.Module) -> set[int]:
    return {id(each) for each in model.parameters() if each.requires_grad}


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def are_alike(one: nn.Module, other: nn.Module) -> bool:
    """Whether one may be a copy of the other, or its rival in a comparison."""
    one, other = private.unwrapped(one), private.unwrapped(other)
    return type(one) is type(other) and _form(one) == _form(other)


def is_of_keras(model: nn.Module) -> bool:
    """On its PyTorch back end, Keras's layers are modules."""
    return any(str(base.__module__).startswith("keras.") for base in type(model).__mro__)


def unregistered_in(model: nn.Module) -> Iterator[torch.Tensor]:
    """The parameters of layers that it keeps in plain lists or dicts."""
    for module in model.modules():
        for name, held in vars(module).items():
            if name not in private.MODULE_ATTRIBUTES and isinstance(held, list | tuple | dict):
                for each in held.values() if isinstance(held, dict) else held:
                    if not isinstance(each, nn.Module):
                        break
                    yield from each.parameters()


def own_loss(loop: TrainingLoop) -> nn.Module | None:
    """The loop's only loss, if that is a module of the user's which takes outputs and targets."""
    losses = [module for name, module in loop.uses(nn.Module) if _is_loss(name, module)]
    if len(losses) != 1 or not _LOSS_FUNCTIONS.isdisjoint(loop.names - _variables_among(loop)):
        return None
    [loss] = losses
    if type(loss).__module__.startswith("torch.") or not private.has_forward(loss):
        return None
    arguments = inspect.signature(loss.forward).parameters.values()
    return loss if sum(each.default is each.empty for each in arguments) == 2 else None


def _variables_among(loop: TrainingLoop) -> set[str]:
    return {name for name, _ in loop.uses(nn.Module)}


def _is_loss(name: str, module: nn.Module) -> bool:
    words = " ".join([name, *(base.__name__ for base in type(module).__mro__)]).lower()
    is_named = "loss" in words or "criterion" in words or name == "crit"
    return is_named and _is_made(module) and not any(p.requires_grad for p in module.parameters())


def _entries_of(name: str, value: Any) -> list[tuple[int, str]]:
    """The ids of what a plain container holds, with a name for each."""
    if type(value) not in (list, tuple, dict) or len(value) > _MOST_ENTRIES:
        return []
    if type(value) is dict:
        return [(id(each), key) for key, each in list(value.items()) if type(key) is str]
    return [(id(each), f"{name}_{place}") for place, each in enumerate(value)]


def _is_telling(name: str) -> bool:
    return name not in _VAGUE_NAMES and name[:1].isalpha()


def _is_made(module: nn.Module) -> bool:
    """Its constructor may have failed, or it is what remains of a shadow."""
    return all(table in vars(module) for table in private.MEMBER_TABLES)


def _size(module: nn.Module) -> int:
    return sum(1 for _ in module.modules())


def _form(model: nn.Module, without: Collection[int] = ()) -> set[tuple]:
    return {
        (type(module), name, None if nn.parameter.is_lazy(parameter) else parameter.shape)
        for module in model.modules()
        for name, parameter in private.own_parameters(module).items()
        if id(parameter) not in without
    }
