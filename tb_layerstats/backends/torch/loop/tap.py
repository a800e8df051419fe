"""Takes each gradient as the backward pass leaves it, and counts it once an update uses it.

By the time of the update a gradient may have been clipped, so it has to be copied earlier. Which
backward pass is a step's last cannot be known, so each one replaces the copy.
"""

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.optim import LBFGS, Optimizer
from torch.utils.hooks import RemovableHandle

from tb_layerstats.backends.torch import private
from tb_layerstats.backends.torch.loop.adam import OptimizerStates
from tb_layerstats.backends.torch.loop.numerics import NumericsCheck
from tb_layerstats.backends.torch.loop.steps import TorchSteps
from tb_layerstats.backends.torch.loop.window import COPIES, Gradient, GradientWindow, copied
from tb_layerstats.backends.torch.model.hooks import is_capturing
from tb_layerstats.backends.torch.model.walk import TorchWeight
from tb_layerstats.backends.torch.ranks import store
from tb_layerstats.backends.torch.ranks.steps import RankSteps
from tb_layerstats.backends.torch.tensors import memory
from tb_layerstats.backends.torch.tensors.norms import Norms, norms_of
from tb_layerstats.backends.torch.tensors.transfer import numbers
from tb_layerstats.core import tracing
from tb_layerstats.core.calls import Key
from tb_layerstats.core.timeline import Mode
from tb_layerstats.core.variables import Gradients
from tb_layerstats.core.windows import PART
from tb_layerstats.faults import Faults

if TYPE_CHECKING:
    from tb_layerstats.backends.torch.network import TorchNetwork

_MOST_OPTIMIZERS = 1024
"""Some loops make one for every step."""
_SMALL = 1 << 16
"""A table with sparse gradients is copied on a guess only up to this size."""


class _Pending(NamedTuple):
    gradient: Gradient
    source: "weakref.ref[torch.Tensor]"
    """The `.grad` that it was copied from."""


class HookTap:
    """Implements `core.protocols.LoopTap`."""

    observed = True

    def __init__(self, network: "TorchNetwork", check_numerics: bool, trace: bool) -> None:
        self.mode = Mode.CLOSED
        self.steps: TorchSteps | None = None
        if trace:
            self.steps = RankSteps(network) if store.world_size() > 1 else TorchSteps()
        self.scaler: Any = None
        self.notes: dict[str, str] = {}
        """What is absent and why, by topic."""
        self.withheld = False
        """The gradients at hand are not the true ones, so none is recorded."""
        self.always_listens = True
        """Whether backward passes are heard outside a window too."""
        self.keeps_every_step = False
        """Any step may be a window's last, so the weights before each are kept."""
        self.may_have_missed = False
        """The window has opened within a step, whose backward pass may be over."""
        self.on_backward: Callable[[], None] = lambda: None
        self.count_steps: Callable[[], int] = lambda: 0
        self._network, self._faults = network, Faults()
        self._numerics = NumericsCheck() if check_numerics else None
        self._on_sight: Callable[[bool], None] = lambda _: None
        self._weights: dict[int, TorchWeight] = {}
        self._homes: dict[int, torch.device] = {}
        self._handles: dict[int, RemovableHandle] = {}
        self._reached: set[int] = set()
        self._pending: dict[int, _Pending] = {}
        self._before: dict[int, torch.Tensor] = {}
        self._window = GradientWindow()
        self._first_only = False
        self._has_begun = self._is_tentative = False
        self._optimizers: set[int] = set()
        self._rates: dict[int, list[tuple[list[torch.Tensor], Any]]] = {}
        self._names: set[str] = set()
        self._states = OptimizerStates()
        self._unreached: set[int] = set()
        self._trained: set[int] = set()

    def begin(self, faults: Faults, on_sight: Callable[[bool], None]) -> None:
        """It may be called again before the first update, when the start turns out to be later."""
        self._faults, self._on_sight = faults, on_sight
        if self._numerics and not self._has_begun:
            self._numerics.begin(self._network.nodes(), faults)
        self._has_begun, self.mode = True, Mode.CLOSED
        self._is_tentative = True  # Until the first update, any step may turn out to be this one.
        self.find_parameters()

    def find_parameters(self) -> None:
        """Modules may be lazy, or be given new parameters or another device."""
        self._weights = {w.key: w for w in self._network.weights() if w.is_parameter}
        if self.steps:
            self.steps.keys = tuple(self._weights)
        selects = self._network.selection.selects
        chosen = {k: w.tensor for k, w in self._weights.items() if selects(w.layer, w.name)}
        crowded = memory.crowded_devices((t for t in chosen.values() if t.requires_grad), COPIES)
        self._homes = {
            key: memory.HOST if tensor.device in crowded else tensor.device
            for key, tensor in chosen.items()
        }
        self._listen()

    def set_mode(self, mode: Mode, restart: bool = False) -> bool:
        opens = mode != Mode.CLOSED and (restart or self.mode == Mode.CLOSED)
        self.may_have_missed |= opens and self.mode == Mode.CLOSED
        self.mode = mode
        if opens or mode == Mode.CLOSED:
            self._window, self._optimizers = GradientWindow(), set()
        if opens:
            self.find_parameters()
        elif mode == Mode.CLOSED and not self._pending:  # Otherwise a step is under way.
            self._listen()
        return True

    def begin_update(self, optimizer: Optimizer, has_closure: bool) -> None:
        self._on_sight(False)
        self._is_tentative = False
        self._before, self._first_only = {}, has_closure and isinstance(optimizer, LBFGS)
        parameters = self._parameters_of(optimizer)
        if self.steps and not self.withheld:
            with self._faults.guard(tracing.PART), torch.no_grad():
                self.steps.begin_update(optimizer, parameters, has_closure, self._first_only)
        if self.mode == Mode.CLOSED or self.withheld:
            return
        self._optimizers.add(id(optimizer))
        self._states.note(optimizer)
        if self._first_only:
            self._pending = {}
        elif not has_closure:
            self._take_assigned(optimizer, parameters)
        if self.mode >= Mode.KEEP or self.keeps_every_step or len(self._optimizers) > 1:
            copies = list(filter(self._needs_a_copy, parameters))
            is_certain = not (has_closure or hasattr(optimizer, "found_inf"))
            self._before = self._window.weights_before(copies, self._homes, is_certain)

    def end_update(self, optimizer: Optimizer) -> None:
        before, self._before, self._first_only = self._before, {}, False
        self.note_rates(optimizer)
        parameters = self._parameters_of(optimizer)
        if self.steps:
            with self._faults.guard(tracing.PART):
                self.steps.end_update(optimizer, parameters, self.withheld)
        for parameter in parameters:
            if parameter.grad is not None:
                self._trained.add(id(parameter))
            elif parameter.requires_grad:
                self._unreached.add(id(parameter))
        waiting = parameters if self._pending else ()
        pending = [(p, self._pending.pop(id(p))) for p in waiting if id(p) in self._pending]
        self._trained.update(id(parameter) for parameter, _ in pending)
        self.may_have_missed = False
        if self.mode == Mode.CLOSED:
            self._pending = {}
            self._listen()
        # A fused optimizer is called even for a step that the scaler skips.
        elif not self.withheld and not getattr(optimizer, "found_inf", False):
            try:
                self._window.add([(p, each.gradient) for p, each in pending], before)
            except Exception:
                self._window = GradientWindow()  # Half of a step would spoil its sums.
                raise

    def note_rates(self, optimizer: Optimizer) -> None:
        """A scheduler may have changed them by the time of the measurement."""
        self._names.add(type(optimizer).__name__)
        self._rates.pop(id(optimizer), None)  # The latest optimizer of a parameter comes last.
        if len(self._rates) >= _MOST_OPTIMIZERS:
            del self._rates[next(iter(self._rates))]
        self._rates[id(optimizer)] = [
            (group["params"], rate.clone() if isinstance(rate, torch.Tensor) else rate)
            for group in optimizer.param_groups
            if (rate := group.get("lr")) is not None
        ]

    def collect(self, steps: int) -> Gradients:
        self._states.forget_counts()
        return Gradients(
            steps,
            self._window.collect() if steps and not self.withheld else {},
            self._unreached - self._trained,
            one_loss=len(self._optimizers) <= 1,
            notes=list(self.notes.values()),
            adam=self._states.state_of,
        )

    def learning_rates(self) -> dict[int, float]:
        rates: dict[int, float] = {}
        groups = [group for each in self._rates.values() for group in each]
        for (parameters, _), rate in zip(groups, numbers([r for _, r in groups]), strict=True):
            rates |= dict.fromkeys(self._weights.keys() & map(id, parameters), rate)
        return rates

    def optimizer_steps(self) -> int:
        return self.count_steps()

    def optimizer_names(self) -> set[str]:
        return self._names

    def first_nonfinite(self) -> Key | None:
        return self._numerics.blamed if self._numerics and not self.withheld else None

    def observe(self, gradients: object, variables: object, optimizer: object) -> None:
        raise TypeError("watch() sees the gradients by itself. Leave the call of observe() out.")

    def refuse_tracing(self, method: str) -> None:
        """Nothing is refused: `torch.compile` runs what it cannot trace as plain Python."""

    def end(self) -> None:
        self._weights, self._pending, self._before, self._rates = {}, {}, {}, {}
        self._window = GradientWindow()
        self._listen()
        if self._numerics:
            self._numerics.end()

    def _parameters_of(self, optimizer: Optimizer) -> list[torch.Tensor]:
        groups = optimizer.param_groups
        return [p for group in groups for p in group["params"] if id(p) in self._weights]

    def _needs_a_copy(self, parameter: torch.Tensor) -> bool:
        sparse = parameter.grad is not None and parameter.grad.is_sparse
        costly = sparse and parameter.numel() > _SMALL and self.mode != Mode.LAST
        learns = parameter.requires_grad or parameter.grad is not None
        return id(parameter) in self._homes and learns and not costly

    def _listen(self) -> None:
        listens = self.mode != Mode.CLOSED or self.always_listens or self._numerics
        wanted = self._weights if listens else {}
        for key in self._handles.keys() - wanted.keys():
            self._handles.pop(key).remove()
        for key in wanted.keys() - self._handles.keys():
            parameter = wanted[key].tensor
            # A frozen parameter takes no hook, but keeps one for when it is unfrozen.
            learns = parameter.requires_grad
            try:
                parameter.requires_grad_(True)
                self._handles[key] = parameter.register_post_accumulate_grad_hook(self._reach)
            finally:
                parameter.requires_grad_(learns)

    def _reach(self, parameter: torch.Tensor) -> None:
        # A second visit shows that an exception has ended the earlier pass.
        if not self._reached or id(parameter) in self._reached:
            if is_capturing():
                return
            with self._faults.guard(PART):
                private.after_backward(self._end_backward)
        self._reached.add(id(parameter))

    def _end_backward(self) -> None:
        reached, self._reached = self._reached, set()
        if not reached:
            return
        with self._faults.guard(PART), torch.no_grad():
            self.on_backward()
            # Other ranks may have used a parameter that this one has not.
            shared = store.world_size() > 1
            grads = {
                key: grad
                for key, weight in self._weights.items()
                if (shared or key in reached) and (grad := weight.tensor.grad) is not None
            }
            scale = self.scaler and private.loss_scale(self.scaler)
            if self._numerics and not self.withheld:
                self._numerics.check([self._weights[key] for key in grads], scale)
            found = None
            if self.steps and not self.withheld:
                with self._faults.guard(tracing.PART):
                    self.steps.note_gradients(grads, found := norms_of(grads, scale))
            if (self.mode != Mode.CLOSED or self._is_tentative) and not self.withheld:
                self._copy(grads, scale, found)
            else:
                self._pending = {}

    def _copy(
        self,
        grads: dict[int, torch.Tensor],
        scale: torch.Tensor | None,
        found: list[Norms] | None = None,
    ) -> None:
        if self._first_only:
            grads, found = {k: v for k, v in grads.items() if k not in self._pending}, None
        for key in grads:
            self._pending.pop(key, None)
        try:
            for norms in found or norms_of(grads, scale):
                for key, gradient in copied(grads, norms, self._homes).items():
                    self._pending[key] = _Pending(gradient, weakref.ref(grads[key]))
        except Exception:
            self.withheld = True  # Most likely memory has run out, which training needs more.
            self._pending, self._window = {}, GradientWindow()
            self.notes["copying"] = "Gradient statistics are absent: copying a gradient failed."
            raise

    def _take_assigned(self, optimizer: Optimizer, parameters: list[torch.Tensor]) -> None:
        """For a `.grad` that the loop has set itself, and one that it has cleared since."""
        assigned = {}
        for parameter in parameters:
            pending = self._pending.get(id(parameter))
            if parameter.grad is None:
                self._pending.pop(id(parameter), None)
            elif pending.source() is not parameter.grad if pending else not self.may_have_missed:
                assigned[id(parameter)] = parameter.grad
        with torch.no_grad():
            self._copy(assigned, getattr(optimizer, "grad_scale", None))
