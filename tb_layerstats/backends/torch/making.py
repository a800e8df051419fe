"""Notes the lines at which a program makes and sets up its layers, optimizers and loaders.

The notes are kept beside the objects, so a model is copied and saved as it would be without us.

The initializers that count are the constant, normal, uniform and Xavier ones of `nn.init`, and only
`Module.requires_grad_()` counts as freezing.
"""

import contextlib
import functools
import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader
from torch.utils.weak import WeakIdKeyDictionary

from tb_layerstats.backends.patch import Place, SharedPatch, after_import
from tb_layerstats.backends.torch import private
from tb_layerstats.lines import Line, line_of, user_line
from tb_layerstats.task.sources import Site

_ARGUMENTS = "transformers.training_args"
_MOST_TENSORS = 1 << 16
NARROW = (torch.float16, torch.bfloat16)

_lines: defaultdict[Site, WeakIdKeyDictionary] = defaultdict(WeakIdKeyDictionary)
_initialized: dict[tuple, tuple[Line, int, object]] = {}
"""Each tensor's line, version and last value. A weak reference would keep PyTorch from swapping a
parameter."""
_first_rates = WeakIdKeyDictionary()
_passes = WeakIdKeyDictionary()


class LoaderPass(NamedTuple):
    """One iteration over a `DataLoader`."""

    loader: int
    """The loader's id."""
    line: Line | None
    """Where the loader was made, or if that was not seen, where the iteration began."""
    batches: int = 0


@contextlib.contextmanager
def noting_lines() -> Iterator[None]:
    """What is made inside can be blamed by its line."""
    with _PATCH.applied(afresh=True), after_import(_ARGUMENTS, _PATCH.renew):
        yield


def line_at(site: Site, owner: object) -> Line | None:
    """`Site.MADE` is noted for modules, optimizers, loaders and `TrainingArguments` alike."""
    return _lines[site].get(owner)


def initializer_of(parameter: torch.Tensor) -> Line | None:
    """Where the user's code has called `nn.init` on it, unless it has been changed since."""
    for key in _keys(parameter) if _initialized else ():
        line, version, value = _initialized.get(key, (None, 0, None))
        if line and (key[0] == "memory" or version == private.version_of(parameter)):
            now = _last_value(parameter)  # A change by way of `.data` leaves the version as it is.
            return line if None in (value, now) or value == now else None
    return None


def first_rates(optimizer: Optimizer) -> list[object]:
    """The rates that its groups were made with. It is empty if the making was not seen."""
    return _first_rates.get(optimizer, [])


def loader_passes() -> dict[int, LoaderPass]:
    """Those that are alive, by the ids of their iterators."""
    alive = list(_passes.items())
    return {id(each): seen._replace(batches=private.batches_from(each)) for each, seen in alive}


def heard_by(hear: Callable[..., None]) -> Callable[[Callable], Callable]:
    """Wraps a function, so that `hear` gets its result and then its arguments."""

    def wrap(original: Callable) -> Callable:
        @functools.wraps(original)
        @private.never_compiled
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if not torch.compiler.is_dynamo_compiling():
                compiler = private.set_compiler(None)
                try:
                    hear(result, *args, **kwargs)
                except Exception:  # A line that is not noted is only absent.
                    pass
                finally:
                    private.set_compiler(compiler)
            return result

        vars(wrapper)["__signature__"] = inspect.signature(original)  # For `getfullargspec`.
        return wrapper

    return wrap


def _made(result: None, made: object, /, *_: object, **__: object) -> None:
    _lines[Site.MADE][made] = user_line(making=made)


def _optimizer_made(result: None, optimizer: Optimizer, /, *_: object, **__: object) -> None:
    _made(result, optimizer)
    _first_rates[optimizer] = [group.get("lr") for group in optimizer.param_groups]


def _scheduled(result: None, scheduler: LRScheduler, /, *_: object, **__: object) -> None:
    """Of several schedules for one optimizer, none is blamed."""
    line, known = user_line(making=scheduler), _lines[Site.SCHEDULE]
    known[scheduler.optimizer] = line if known.get(scheduler.optimizer, line) == line else None


def _note(site: Site, result: object, module: nn.Module, /, *_: object, **__: object) -> None:
    _lines[site][module] = user_line()


def _moved(result: object, module: nn.Module, /, *args: object, **kwargs: object) -> None:
    if any(each is dtype for each in (*args, *kwargs.values()) for dtype in NARROW):
        _note(Site.PRECISION, result, module)


def _frozen(result: object, module: nn.Module, /, requires_grad: bool = True) -> None:
    _lines[Site.FROZEN][module] = None if requires_grad else user_line()


def _drawn(tensor: torch.Tensor, /, *_: object, **__: object) -> None:
    """A layer's own defaults are not the user's doing, and void what was known of that address."""
    frame = sys._getframe(2)
    while frame.f_globals is vars(nn.init) and frame.f_back:
        frame = frame.f_back
    with private.without_function_modes():
        keys = _keys(tensor)
        for key in keys:
            _initialized.pop(key, None)
        if keys and (line := line_of(frame)):
            _initialized[keys[0]] = line, private.version_of(tensor), _last_value(tensor)
    if len(_initialized) > _MOST_TENSORS:
        del _initialized[next(iter(_initialized))]


@functools.cache
def _heard_initializer(original: Callable) -> Callable:
    """TorchScript knows such a function by its id, so the wrapper is kept alive."""
    private.script_as(wrapper := heard_by(_drawn)(original), original.__name__)
    return wrapper


def _last_value(tensor: torch.Tensor) -> object:
    """It is None where reading it would wait for a device."""
    if not (_has_memory(tensor) and tensor.is_cpu and tensor.untyped_storage().nbytes()):
        return None
    return tensor.detach()[(-1,) * tensor.ndim].item() if tensor.numel() else None


def _has_memory(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, nn.Parameter) and private.has_storage(tensor)


def _keys(tensor: torch.Tensor) -> list[tuple]:
    """A parameter's `.data` is another object, which only its memory ties to the parameter."""
    keys = [("object", id(tensor), tensor.shape)] if isinstance(tensor, nn.Parameter) else []
    if _has_memory(tensor):
        keys.append(("memory", private.storage_id(tensor.untyped_storage()), tensor.shape))
    return keys


def _iterated(iterator: object, loader: DataLoader, /) -> None:
    _passes[iterator] = LoaderPass(id(loader), line_at(Site.MADE, loader) or user_line())


def _places() -> list[Place]:
    hearers: list[tuple[object, str, Callable[..., None]]] = [
        *((kind, "__init__", _made) for kind in (nn.Module, DataLoader)),
        (Optimizer, "__init__", _optimizer_made),
        (LRScheduler, "__init__", _scheduled),
        (DataLoader, "__iter__", _iterated),
        (nn.Module, "eval", functools.partial(_note, Site.EVAL)),
        (nn.Module, "load_state_dict", functools.partial(_note, Site.LOADED)),
        (nn.Module, "half", functools.partial(_note, Site.PRECISION)),
        (nn.Module, "bfloat16", functools.partial(_note, Site.PRECISION)),
        (nn.Module, "to", _moved),
        (nn.Module, "requires_grad_", _frozen),
    ]
    if arguments := getattr(sys.modules.get(_ARGUMENTS), "TrainingArguments", None):
        hearers.append((arguments, "__post_init__", _made))
    places: list[Place] = [(nn.init, name, _heard_initializer) for name in private.INITIALIZERS]
    return places + [(owner, name, heard_by(_while_noting(hear))) for owner, name, hear in hearers]


def _while_noting(hear: Callable[..., None]) -> Callable[..., None]:
    """`torch.compile` wraps `Module.__init__` for good, and our wrapper of it with that."""
    return lambda *args, **kwargs: hear(*args, **kwargs) if _PATCH.is_applied else None


_PATCH = SharedPatch(_places)
