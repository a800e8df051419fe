"""Every private name of PyTorch that this package uses."""

from collections import OrderedDict
from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from torch import nn
from torch.utils import _pytree
from torch.utils.hooks import RemovableHandle

_WRAPPED_AS = ("_orig_mod", "_checkpoint_wrapped_module")
MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
"""The attributes that every module keeps for PyTorch's own use."""
_SHORT, _LONG = 1 << 16, 1 << 20
_DATA_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)
pytree = _pytree
LOSS_OPERATORS = torch._C._nn
"""Where `torch.nn.functional` looks up most losses at each call, however it was itself imported."""
SCRIPTING = torch.jit._recursive, "create_script_module"
DATA_PARALLEL_CALL = nn.parallel.DistributedDataParallel, "_pre_forward"


def wrapped_by(module: nn.Module) -> nn.Module | None:
    """The module inside a wrapper for compilation, checkpointing or data parallelism."""
    names = ("module",) if isinstance(module, _DATA_PARALLEL) else _WRAPPED_AS
    return next((child for name, child in module.named_children() if name in names), None)


def unwrapped(module: nn.Module) -> nn.Module:
    while (inner := wrapped_by(module)) is not None:
        module = inner
    return module


def hides_calls(wrapper: nn.Module) -> bool:
    """Whether the module in it is called only in a compiled graph, or only as replicas."""
    return "_orig_mod" in wrapper._modules or isinstance(wrapper, nn.DataParallel)


def saved_buffers(module: nn.Module) -> dict[str, torch.Tensor]:
    """The module's own buffers that belong to its checkpoints."""
    buffers = module.named_buffers(recurse=False)
    return {k: v for k, v in buffers if k not in module._non_persistent_buffers_set}


def replace_buffer(module: nn.Module, name: str, value: torch.Tensor) -> None:
    """Unlike an assignment, this runs no hook and no `__setattr__` of the user's."""
    module._buffers[name] = value


def version_of(tensor: torch.Tensor) -> int:
    """A counter that rises with each change in place."""
    return 0 if tensor.is_inference() else int(tensor._version)


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def after_backward(callback: Callable[[], None]) -> None:
    """Calls back when the backward pass under way has ended, and its gradients are reduced."""
    engine = torch.autograd.Variable._execution_engine
    # Data parallelism finishes in a callback too. One that a callback queues comes after it.
    engine.queue_callback(lambda: engine.queue_callback(callback))


def loss_scale(scaler: torch.amp.GradScaler) -> torch.Tensor | None:
    """The scale, on its device. `get_scale()` would wait for that device."""
    return scaler._scale if scaler.is_enabled() else None


def in_transform() -> bool:
    """Whether this thread is inside `vmap`, `grad` or another transform of `torch.func`."""
    return torch._C._functorch.peek_interpreter_stack() is not None


def tables_of(handle: RemovableHandle) -> list[OrderedDict]:
    """The tables of a module in which a hook has an entry."""
    tables = (table() for table in (handle.hooks_dict_ref, *handle.extra_dict_ref))
    return [table for table in tables if table is not None]


def script_as(function: Callable[..., object], operator: str) -> None:
    """Has TorchScript compile a call of the function as that operator."""
    torch.jit._builtins._register_builtin(function, f"aten::{operator}")


def is_joining(wrapper: nn.parallel.DistributedDataParallel) -> bool:
    """Whether it has been under `join()`, where ranks may run different numbers of steps."""
    return bool(wrapper._join_config.enable)


def collectives_of(wrapper: nn.parallel.DistributedDataParallel) -> int:
    """How many collectives its group has begun. A rank that has run out of data counts them too."""
    return int(wrapper.process_group._get_sequence_number_for_group())


def is_replica(module: nn.Module) -> bool:
    """`DataParallel` makes a replica for each device, with the hooks of the original."""
    return bool(getattr(module, "_is_replica", False))


def default_store() -> "torch.distributed.Store":
    return torch.distributed.distributed_c10d._get_default_store()


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's shard of a `DTensor`. Complex values become pairs of real ones."""
    local = getattr(tensor, "_local_tensor", tensor).detach()
    return torch.view_as_real(local.resolve_conj()) if local.is_complex() else local


def norms(tensors: list[torch.Tensor]) -> torch.Tensor:
    """The L2 norm of each tensor, in at least 32 bits. On a GPU they take one kernel."""
    wider = torch.float32 if tensors[0].itemsize < 4 else None
    # On a CPU `_foreach_norm` adds in one run, which is slow and errs by 5e-4 at 8 million values.
    are_long = [each.numel() > _SHORT for each in tensors] if tensors[0].is_cpu else []
    if not any(are_long):
        return torch.stack(torch._foreach_norm(tensors, 2, dtype=wider))
    short = [each for each, is_long in zip(tensors, are_long, strict=True) if not is_long]
    found = iter(torch._foreach_norm(short, 2, dtype=wider) if short else ())
    pairs = zip(tensors, are_long, strict=True)
    return torch.stack([_long_norm(each) if is_long else next(found) for each, is_long in pairs])


def _long_norm(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.reshape(-1)
    if flat.numel() > _LONG:
        return torch.linalg.vector_norm(torch.stack([*map(_long_norm, flat.split(_LONG))]))
    if flat.itemsize < 4:  # With so few digits, the errors of `dot` would not cancel.
        return flat.float().square_().sum().sqrt_()
    return torch.dot(flat, flat).sqrt_()


def flattened(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Copies the tensors into one vector, without a call from Python for each."""
    flat = torch._C._nn.flatten_dense_tensors(tensors)
    return flat.clone() if len(tensors) == 1 else flat


def copy_each(
    targets: list[torch.Tensor], sources: list[torch.Tensor], divisor: torch.Tensor | None = None
) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)
        if divisor is not None:
            torch._foreach_div_(targets, divisor)


def add_each(totals: list[torch.Tensor], terms: list[torch.Tensor]) -> None:
    if totals:
        torch._foreach_add_(totals, terms)


def has_forward(module: nn.Module) -> bool:
    """A `LightningModule` defines a `forward` that only raises, which does not count."""
    name = getattr(module.forward, "__qualname__", "")
    return name not in ("_forward_unimplemented", "LightningModule.forward")


def is_redirected(module: nn.Module) -> bool:
    """Under data parallelism, Lightning passes `training_step` off as a call of the module."""
    return getattr(module.forward, "__name__", "") == "wrapped_forward"


def without_function_modes() -> AbstractContextManager[object]:
    """A context whose operations no `TorchFunctionMode` hears, which also makes them quicker."""
    return torch._C.DisableTorchFunction()


def run_uncompiled() -> AbstractContextManager[object]:
    """A context in which compiled parts run as plain Python, so that nothing is compiled anew."""
    return torch.compiler.set_stance("force_eager")
