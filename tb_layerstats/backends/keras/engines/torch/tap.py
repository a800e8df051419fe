"""PyTorch's part of the tap. Its optimizers and layers may work in place, so tensors are copied."""

import contextlib
from collections.abc import Callable, Iterator

import keras
import torch

from tb_layerstats.backends.keras.engines.shared.forward import HostListener
from tb_layerstats.backends.keras.engines.shared.tap import UpdateTap
from tb_layerstats.backends.keras.model.intercept import (
    Call,
    Observer,
    optimizer_updates,
    show_update,
    wrapped_for_steps,
)
from tb_layerstats.backends.keras.model.walk import ModelTree, optimizers_of
from tb_layerstats.backends.keras.tap.optimizers import present_rate
from tb_layerstats.backends.keras.tap.step_loss import StepLoss, TrackedLoss
from tb_layerstats.backends.patch import Attribute
from tb_layerstats.backends.torch import private
from tb_layerstats.backends.torch.tensors import memory
from tb_layerstats.backends.torch.tensors.arithmetic import ARITHMETIC
from tb_layerstats.backends.torch.tensors.transfer import Transfer
from tb_layerstats.backends.window import COPIES, GradientWindow
from tb_layerstats.faults import Faults


class _Listener(HostListener):
    def _send(self, store: Callable[[torch.Tensor], None], tensor: torch.Tensor) -> None:
        store(tensor.detach().clone())


class _EagerLoss(StepLoss):
    def _mean(self, values: torch.Tensor) -> torch.Tensor:
        """Keras's ops would take far longer to find that there is nothing to do."""
        if type(values) is torch.Tensor and values.dtype is torch.float32 and not values.ndim:
            return values.detach()
        return super()._mean(values)


class TorchTap(UpdateTap):
    _listener, _transfer = _Listener, Transfer
    _patches_classes = True
    _crowded: frozenset[torch.device] = frozenset()

    def __init__(self, network: ModelTree, check_numerics: bool, trace: bool) -> None:
        super().__init__(network, check_numerics, trace)
        self._wrappers = contextlib.ExitStack()

    def begin(self, faults: Faults, on_sight: Callable[[bool], None]) -> None:
        super().begin(faults, on_sight)
        if self.steps and self._patches_classes:
            self._wrappers.enter_context(wrapped_for_steps())

    def end(self) -> None:
        with self._wrappers:
            super().end()

    def around_steps(self) -> contextlib.AbstractContextManager[None]:
        """All steps must run inside this, whether they are watched or not."""
        return contextlib.nullcontext()

    def _new_window(self) -> GradientWindow:
        tensors = [weight.variable.value for weight in self.recorded()]
        self._crowded = frozenset(memory.crowded_devices(tensors, COPIES))
        return GradientWindow(ARITHMETIC, Transfer)

    def _plain(self, tensor: torch.Tensor) -> torch.Tensor:
        # Each call of PyTorch's takes microseconds, even when it has nothing to do.
        if tensor.requires_grad:
            tensor = tensor.detach()
        if tensor.dtype is torch.float32 and tensor.layout is torch.strided:
            return tensor
        return tensor.to_dense().to(memory.as_float(tensor))

    def _rate(self, optimizer: keras.Optimizer) -> torch.Tensor:
        if isinstance(rate := present_rate(optimizer), keras.Variable):
            return self._plain(rate.value)
        return self._plain(keras.ops.convert_to_tensor(rate, "float32"))

    def _squares(self, gradients: list[torch.Tensor], scale: torch.Tensor) -> torch.Tensor:
        norms = private.norms(gradients)
        return (norms if scale is None else norms / scale).square()

    def _joined(self, values: list[torch.Tensor]) -> torch.Tensor:
        return torch.hstack(values).float()

    def _step_loss(self) -> StepLoss | None:
        """Of several processes, each knows only the loss of its own share."""
        return None if _has_peers() else _EagerLoss()

    def _listening(self, observe: Observer) -> contextlib.AbstractContextManager[None]:
        return optimizer_updates(observe)

    def _kept(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(memory.HOST, copy=True) if self._crowded else tensor.clone()


class CompiledTap(TorchTap):
    """For a step under `torch.compile`, which would compile anew whenever a class is patched.

    In every step, each of the model's optimizers gets the same `apply`, which breaks the graph to
    show us its arguments. Running windows eagerly instead would draw other random numbers.
    """

    _patches_classes = False

    def __init__(self, network: ModelTree, check_numerics: bool, trace: bool) -> None:
        super().__init__(network, check_numerics, trace)
        self.misses_forward, self.watches_layers = self.watches_layers, False
        self._observe: Observer | None = None
        self._applies = [(each, self._wrapped(each)) for each in optimizers_of(network.models[""])]
        self._loss = TrackedLoss(network.models[""]) if trace and not _has_peers() else None

    @contextlib.contextmanager
    def around_steps(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for optimizer, apply in self._applies:
                stack.enter_context(Attribute(optimizer, "apply", apply))
            for metric, update_state in self._loss.methods if self._loss else ():
                stack.enter_context(Attribute(metric, "update_state", update_state))
            yield

    def _step_loss(self) -> StepLoss | None:
        return self._loss

    @contextlib.contextmanager
    def _listening(self, observe: Observer) -> Iterator[None]:
        self._observe = observe
        try:
            yield
        finally:
            self._observe = None

    def _wrapped(self, optimizer: keras.Optimizer) -> Callable[..., object]:
        original = optimizer.apply

        @torch.compiler.disable
        def show(args: tuple, kwargs: dict) -> None:
            if self._observe:
                show_update(Call(optimizer, "apply", args, kwargs, original), self._observe)

        def apply(*args: object, **kwargs: object) -> object:
            show(args, kwargs)
            return original(*args, **kwargs)

        return apply


def _has_peers() -> bool:
    group = torch.distributed
    return group.is_available() and group.is_initialized() and group.get_world_size() > 1
