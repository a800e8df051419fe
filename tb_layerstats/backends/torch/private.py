"""Every private name of PyTorch that this package uses."""

import contextlib
import functools
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from importlib import import_module
from types import FrameType
from typing import Any, TypeAlias, TypeVar

import torch
from torch import nn
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.hooks import RemovableHandle

from tb_layerstats.backends.patch import SharedPatch

_WRAPPED_AS = ("_orig_mod", "_checkpoint_wrapped_module")
MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
"""The attributes that every module keeps for PyTorch's own use."""
_SHORT, _LONG = 1 << 16, 1 << 20
_DATA_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)
_PACKED = "_packed_params", "_packed_weight", "param"
pytree = _pytree
EXPORT = "torch.export._trace"
"""PyTorch imports this module at the first export. That takes 0.3 s and 20 MB."""
SCRIPTING = {"torch.jit._recursive": "create_script_module", EXPORT: "_export_to_torch_ir"}
"""Where TorchScript, and a strict export, begin to compile a module with its hooks."""
DATA_PARALLEL_CALL = nn.parallel.DistributedDataParallel, "_pre_forward"
REPLICAS_CALL = import_module("torch.nn.parallel.data_parallel"), "parallel_apply"
"""Where `DataParallel`, its subclasses and the function `data_parallel` run the replicas."""
CLIPPING = import_module("torch.nn.utils.clip_grad"), "_clip_grads_with_norm_"
"""`clip_grad_norm_` calls it, under whatever name the program has imported that."""
SCHEDULER_STEP = import_module("torch.optim.lr_scheduler")._enable_get_lr_call, "__exit__"
"""A scheduler's `step` calls it. A wrapper around `step` would get the blame for its warnings."""
INITIALIZERS = "_no_grad_fill_", "_no_grad_zero_", "_no_grad_normal_", "_no_grad_uniform_"
"""The functions of `nn.init` call these. A model may hold a public one, and if that had been
replaced, the model could not be pickled."""
Operator: TypeAlias = torch._ops.OpOverload
HOOK_TABLES = frozenset(name for name in MODULE_ATTRIBUTES if "_hooks" in name)
BUFFERS = "_buffers"
MEMBER_TABLES = ("_parameters", BUFFERS, "_modules")
MODULE_CALL = "_call_impl"
"""The method of `nn.Module` through which every call goes, and which runs the hooks."""
COMPILER = "torch._dynamo"
LIGHTNING_EVENTS = [
    (f"{package}.trainer.call", "_call_callback_hooks")
    for package in ("lightning.pytorch", "pytorch_lightning")
]
TRANSFORMERS_EVENTS = "transformers.trainer_callback", "CallbackHandler", "call_event"
"""Where the trainers call their callbacks: a module, and the path of attributes in it."""
LIGHTNING_TUNERS = "lightning.pytorch.tuner.", "pytorch_lightning.tuner."
_OUTER_CALL = nn.Module._wrapped_call_impl.__code__
_FRAMES = torch._C._dynamo.eval_frame
_Function = TypeVar("_Function", bound=Callable[..., Any])
_COMPOSITE = torch._C.DispatchKey.CompositeExplicitAutograd


class DispatchMode(TorchDispatchMode):
    """A mode for use inside `run_uncompiled`."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Else each operation would turn the compiler off, which takes longer than a small one."""
        return False


def wrapped_by(module: nn.Module) -> nn.Module | None:
    """The module inside a wrapper for compilation, checkpointing or data parallelism."""
    for name in ("module",) if isinstance(module, _DATA_PARALLEL) else _WRAPPED_AS:
        if name in module._modules:
            return module._modules[name]
    return None


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """`named_parameters(recurse=False)`, ten times as fast. One with two names has both."""
    return {name: each for name, each in module._parameters.items() if each is not None}


def own_modules(module: nn.Module) -> dict[str, nn.Module]:
    children = vars(module).get("_modules", {}).items()
    return {name: each for name, each in children if each is not None}


def without_fabric(module: nn.Module) -> nn.Module:
    """The module that Lightning's Fabric calls, if this is its wrapper."""
    is_wrapper = type(module).__name__ == "_FabricModule"
    return module._modules.get("_forward_module", module) if is_wrapper else module


def own_buffers(module: nn.Module) -> dict[str, torch.Tensor]:
    return {name: each for name, each in module._buffers.items() if each is not None}


def outline(modules: Iterable[nn.Module]) -> list[object]:
    """It changes if one of these modules gains, loses or exchanges a module or a parameter."""
    found: list[object] = []  # It is flat, as a tuple for each would keep the collector busy.
    for module in modules:
        found.append(None)
        for name_and_child in module._modules.items():
            found += name_and_child
        found += map(id, module._parameters.values())
    return found


def unwrapped(module: nn.Module) -> nn.Module:
    while (inner := wrapped_by(module)) is not None:
        module = inner
    return module


def hides_calls(wrapper: nn.Module) -> bool:
    """Whether the module in it is called only in a compiled graph."""
    return "_orig_mod" in wrapper._modules


def saved_buffers(module: nn.Module) -> dict[str, torch.Tensor]:
    """The module's own buffers that belong to its checkpoints."""
    buffers = own_buffers(module).items()
    return {k: v for k, v in buffers if k not in module._non_persistent_buffers_set}


def version_of(tensor: torch.Tensor) -> int:
    """A counter that rises with each change in place."""
    return 0 if tensor.is_inference() else int(tensor._version)


def versions_of(tensors: Collection[torch.Tensor]) -> list[int]:
    try:
        return [each._version for each in tensors]
    except RuntimeError:
        return [*map(version_of, tensors)]


set_grad_enabled = torch._C._set_grad_enabled
"""`torch.no_grad` takes seven calls in Python."""


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    """Calls back when the backward pass under way has ended, and its gradients are reduced."""
    engine = torch.autograd.Variable._execution_engine
    # Data parallelism finishes in a callback too. One that a callback queues comes after it.
    engine.queue_callback(lambda: engine.queue_callback(callback))


def loss_scale(scaler: torch.amp.GradScaler) -> torch.Tensor | None:
    """The scale, on its device. `get_scale()` would wait for that device."""
    return scaler._scale if scaler.is_enabled() else None


def in_trace() -> bool:
    """Whether `torch.jit.trace` records this thread's operations, or a transform changes them."""
    return torch._C._is_tracing() or torch._C._functorch.peek_interpreter_stack() is not None


def tables_of(handle: RemovableHandle) -> list[OrderedDict]:
    """The tables of a module in which a hook has an entry."""
    tables = (table() for table in (handle.hooks_dict_ref, *handle.extra_dict_ref))
    return [table for table in tables if table is not None]


def owner_of_loss(operator: str) -> object:
    """Where `torch.nn.functional` looks the operator up at each call, however it was imported."""
    return torch._C._nn if hasattr(torch._C._nn, operator) else torch


def script_as(function: Callable[..., object], operator: str) -> None:
    """Has TorchScript compile a call of the function as that operator."""
    torch.jit._builtins._register_builtin(function, f"aten::{operator}")


def is_joining(wrapper: nn.parallel.DistributedDataParallel) -> bool:
    """Whether it has been under `join()`, where ranks may run different numbers of steps."""
    return bool(wrapper._join_config.enable)


def has_been_called(wrapper: nn.Module) -> bool:
    """Whether it is a `DistributedDataParallel` that has begun a forward pass."""
    return bool(vars(wrapper).get("_lazy_init_ran"))


def collectives_of(wrapper: nn.parallel.DistributedDataParallel) -> int:
    """How many collectives its group has begun. A rank that has run out of data counts them too."""
    return int(wrapper.process_group._get_sequence_number_for_group())


def is_replica(module: nn.Module) -> bool:
    """`DataParallel` makes a replica for each device, with the hooks of the original."""
    return bool(vars(module).get("_is_replica"))


def default_store() -> "torch.distributed.Store":
    return torch.distributed.distributed_c10d._get_default_store()


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's shard of a `DTensor`. Complex values become pairs of real ones."""
    local = getattr(tensor, "_local_tensor", tensor).detach()
    if type(local) is not torch.Tensor and _is_wrapper(local):
        inner = _only_part(local)
        local = _decoded(local) if inner is None else inner.detach()
    return torch.view_as_real(local.resolve_conj()) if local.is_complex() else local


def is_encoded(tensor: torch.Tensor) -> bool:
    """Whether it computes its values from other tensors, as torchao's do from codes and scales."""
    local = getattr(tensor, "_local_tensor", tensor)
    return _is_wrapper(local) and _only_part(local) is None


def _is_wrapper(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def _only_part(wrapper: torch.Tensor) -> torch.Tensor | None:
    """The tensor in a wrapper that holds no more than the values themselves."""
    names = wrapper.__tensor_flatten__()[0] if hasattr(wrapper, "__tensor_flatten__") else []
    part = getattr(wrapper, names[0]) if len(names) == 1 else None
    is_alike = part is not None and (part.shape, part.dtype) == (wrapper.shape, wrapper.dtype)
    return part if is_alike else None


def _decoded(wrapper: torch.Tensor) -> torch.Tensor:
    return torch.empty(wrapper.shape, dtype=wrapper.dtype, device=wrapper.device).copy_(wrapper)


def tensors_in(modules: Iterable[nn.Module]) -> Iterator[tuple[str, Any]]:
    """The parameters and buffers that these modules hold themselves, with their names."""
    tables = (table for module in modules for table in (module._parameters, module._buffers))
    return (pair for table in tables for pair in table.items() if pair[1] is not None)


def has_packed_weights(module: nn.Module) -> bool:
    """The quantised modules of `torch.ao` keep their weights in an object, and not in a tensor."""
    return any(is_packed_weight(vars(module)[name]) for name in _PACKED if name in vars(module))


def is_packed_weight(value: Any) -> bool:
    """Such an object never changes."""
    is_opaque = isinstance(value, torch.ScriptObject)
    return is_opaque and ".classes.quantized." in value._type().qualified_name()


def is_placed_by_accelerate(module: nn.Module) -> bool:
    return "_hf_hook" in vars(module)


def norms(tensors: list[torch.Tensor]) -> torch.Tensor:
    """The L2 norm of each tensor, in at least 32 bits. On a GPU they take one kernel."""
    wider = torch.float32 if tensors[0].itemsize < 4 else None
    # On a CPU `_foreach_norm` adds in one run, which is slow and errs by 5e-4 at 8 million values.
    if not tensors[0].is_cpu or max(map(torch.Tensor.numel, tensors)) <= _SHORT:
        return torch.stack(torch._foreach_norm(tensors, 2, dtype=wider))
    are_long = [each.numel() > _SHORT for each in tensors]
    short = [each for each, is_long in zip(tensors, are_long, strict=True) if not is_long]
    found = iter(torch._foreach_norm(short, 2, dtype=wider) if short else ())
    pairs = zip(tensors, are_long, strict=True)
    # With a copy of its own for each piece, the results would keep the heap from using it again.
    longest = min(max(map(torch.Tensor.numel, tensors)), _LONG)
    wide = torch.empty(longest, dtype=wider, device="cpu") if wider else None
    return torch.stack([_long_norm(t, wide) if is_long else next(found) for t, is_long in pairs])


def _long_norm(tensor: torch.Tensor, wide: torch.Tensor | None) -> torch.Tensor:
    flat = tensor.reshape(-1)
    if flat.numel() > _LONG:
        return torch.linalg.vector_norm(
            torch.stack([_long_norm(p, wide) for p in flat.split(_LONG)])
        )
    if wide is not None:  # With so few digits, the errors of `dot` would not cancel.
        return wide[: len(flat)].copy_(flat).square_().sum().sqrt_()
    return torch.dot(flat, flat).sqrt_()


def flattened(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Copies the tensors into one vector, without a call from Python for each."""
    flat = torch._C._nn.flatten_dense_tensors(tensors)
    return flat.clone() if len(tensors) == 1 else flat


def unflattened(flat: torch.Tensor, likes: list[torch.Tensor]) -> Sequence[torch.Tensor]:
    """Undoes `flattened` with views."""
    return torch._C._nn.unflatten_dense_tensors(flat, likes)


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


@contextlib.contextmanager
def without_dispatch_modes(*packages: str) -> Iterator[None]:
    """The innermost modes hear nothing meanwhile, as far as these packages define them."""
    paused = []
    while count := torch._C._len_torch_dispatch_stack():
        if not type(torch._C._get_dispatch_stack_at(count - 1)).__module__.startswith(packages):
            break
        paused.append(torch._C._pop_torch_dispatch_stack(None))
    try:
        yield
    finally:
        while paused:
            torch._C._push_on_torch_dispatch_stack(paused.pop())


@contextlib.contextmanager
def on_this_thread(mode: DispatchMode) -> Iterator[None]:
    """`with mode` would also set flags for the whole process, which keep others from compiling."""
    torch._C._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        torch._C._pop_torch_dispatch_stack(None)


class _Stance:
    """Stands in for the compiler's stance, of which there is only one for all threads."""

    thread = threading.local()

    def __init__(self, original: object) -> None:
        self._original = original

    def __getattr__(self, name: str) -> object:
        is_eager = name == "stance" and getattr(self.thread, "is_eager", False)
        return "force_eager" if is_eager else getattr(self._original, name)


_STANCE = SharedPatch(lambda: [(import_module("torch._dynamo.eval_frame"), "_stance", _Stance)])


@contextlib.contextmanager
def run_uncompiled() -> Iterator[None]:
    """On this thread compiled parts run as plain Python, so that nothing is compiled anew."""
    outer, _Stance.thread.is_eager = getattr(_Stance.thread, "is_eager", False), True
    try:
        with _STANCE.applied():
            yield
    finally:
        _Stance.thread.is_eager = outer


@functools.cache
def argument_names(operator: Operator) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


def written_arguments(operator: Operator) -> set[str]:
    arguments = operator._schema.arguments
    return {each.name for each in arguments if each.alias_info and each.alias_info.is_write}


def is_made_of_others(operator: Operator) -> bool:
    """As `randn` is of `empty` and `normal_`."""
    return bool(operator.has_kernel_for_dispatch_key(_COMPOSITE))


def call_its_parts(operator: Operator, args: tuple, kwargs: dict[str, object]) -> object:
    """Unlike a plain call, this lets the present dispatch mode hear the inner operations."""
    return operator._op_dk(_COMPOSITE, *args, **kwargs)


def has_storage(tensor: torch.Tensor) -> bool:
    """A tensor inside `torch.func` has none of its own."""
    return not torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def batches_from(iterator: Any) -> int:
    """How many batches the iterator of a `DataLoader` has given."""
    return int(getattr(iterator, "_num_yielded", 0))


def storage_id(storage: torch.UntypedStorage) -> int:
    return int(storage._cdata)


def view_of_storage(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    """Another storage for the same memory, which it keeps alive."""
    return storage[0 : storage.nbytes()]


def copy_of_storage(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    empty = torch.empty(0, dtype=torch.uint8, device=storage.device)
    return empty.set_(storage, 0, (storage.nbytes(),), (1,)).clone().untyped_storage()


def give_own_memory(view: torch.UntypedStorage) -> bool:
    """Moves a storage, and so all of its tensors, to a copy. Older versions of PyTorch cannot."""
    if can := hasattr(torch._C.StorageBase, "_swap_data_ptr_"):
        view._swap_data_ptr_(copy_of_storage(view))
    return can


def as_kind_of(original: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """A leaf of the original's class. No constructor of the user's runs."""
    learns = original.requires_grad and original.is_leaf
    if type(values) is type(original):
        return values.requires_grad_(learns)
    return torch.Tensor._make_subclass(type(original), values, learns)


def own_state(module: nn.Module) -> dict[str, Any]:
    """Its attributes, without the compiled call that `module.compile()` leaves."""
    state = dict(vars(module))
    state.pop("_compiled_call_impl", None)
    return state


def compiled_from(function: Callable[..., object]) -> object | None:
    """What `torch.compile` was given, if it made this very function and not one inside it."""
    is_wrapper = getattr(function, "_torchdynamo_wrapper_id", None) == id(function)
    return getattr(function, "_torchdynamo_orig_callable", None) if is_wrapper else None


def is_compiled_in_place(module: nn.Module) -> bool:
    return vars(module).get("_compiled_call_impl") is not None


set_compiler = _FRAMES.set_eval_frame
"""Sets what compiles this thread's frames, or None, and returns what did so before."""


def never_compiled(function: _Function) -> _Function:
    """The compiler passes over its frames, and need not be imported for that."""
    if hasattr(_FRAMES, "set_code_exec_strategy"):
        strategy = _FRAMES._FrameExecStrategy(
            _FRAMES._FrameAction.SKIP, _FRAMES._FrameAction.DEFAULT
        )
        _FRAMES.set_code_exec_strategy(function.__code__, strategy)
    else:  # PyTorch 2.6
        _FRAMES.skip_code(function.__code__)
    return function


def scheduler_of(step: Any) -> Any:
    """From the instance of `SCHEDULER_STEP`."""
    return step.o


def set_call_notice(notice: object) -> None:
    """Sets the class attribute that each call of a module reads first, and expects to be None.

    Once anything has been compiled it stays as it is, since a graph may depend on it.
    """
    if not getattr(sys.modules.get(f"{COMPILER}.convert_frame"), "FRAME_COUNTER", 0):
        nn.Module._compiled_call_impl = notice


def is_outermost_call(frame: FrameType) -> bool:
    """Whether the frame begins the call of a module, and no other module is being called."""
    outer = frame.f_back
    while outer and outer.f_code is not _OUTER_CALL:
        outer = outer.f_back
    return frame.f_code is _OUTER_CALL and outer is None


def global_forward_hooks() -> list[object]:
    tables = nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks
    return [hook for table in tables for hook in table.values()]


def call_without_global_hooks(module: nn.Module, args: tuple, kwargs: dict[str, object]) -> object:
    """Calls `forward` between the module's own forward hooks."""
    for key, hook in list(module._forward_pre_hooks.items()):
        if key in module._forward_pre_hooks_with_kwargs:
            args, kwargs = hook(module, args, kwargs) or (args, kwargs)
        elif (changed := hook(module, args)) is not None:
            args = changed if isinstance(changed, tuple) else (changed,)
    result = module.forward(*args, **kwargs)
    for key, hook in list(module._forward_hooks.items()):
        more = (kwargs,) if key in module._forward_hooks_with_kwargs else ()
        if (changed := hook(module, args, *more, result)) is not None:
            result = changed
    return result
