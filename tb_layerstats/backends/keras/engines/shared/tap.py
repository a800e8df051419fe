"""The one place where training hands over its gradients.

A step that runs or is traced in `watch` gives its updates, which the host passes to `take`, and
its row of the trace, which the host passes to `note_steps`.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops

from tb_layerstats.backends.blame import SPOILT, first_fault
from tb_layerstats.backends.keras.engines.shared.forward import HostListener
from tb_layerstats.backends.keras.engines.shared.window import BudgetedWindow, Last
from tb_layerstats.backends.keras.model.arrays import on_host, widened
from tb_layerstats.backends.keras.model.intercept import Observer, model_calls, optimizer_updates
from tb_layerstats.backends.keras.model.walk import KerasWeight, ModelTree
from tb_layerstats.backends.keras.primitives import Nest, Tensor, Variable, primitives
from tb_layerstats.backends.keras.tap.base import KerasTap
from tb_layerstats.backends.keras.tap.forward import backward_order, has_nonfinite
from tb_layerstats.backends.keras.tap.inputs import input_sums
from tb_layerstats.backends.keras.tap.optimizers import (
    changes_weights,
    loss_scale,
    present_rate,
    skips_steps,
)
from tb_layerstats.backends.keras.tap.step_loss import StepLoss
from tb_layerstats.backends.steps import Part, Rows, RowSteps, Transfer
from tb_layerstats.backends.window import Arithmetic, Update
from tb_layerstats.core import tracing
from tb_layerstats.core.model import Key
from tb_layerstats.core.options import Options
from tb_layerstats.core.tap import Gradients, Mode
from tb_layerstats.core.windows import PART
from tb_layerstats.faults import Faults

Observed = tuple[Update, Update | None, dict[int, Last]]
"""The arguments of `BudgetedWindow.add`."""


class UpdateTap(KerasTap):
    """Implements `core.tap.Tap`."""

    _copies = 6
    """The sum, the last gradient and the earlier weight, each old and new."""
    _arithmetic: Arithmetic
    _listener: type[HostListener]
    _transfer: Callable[[Sequence[Tensor]], Transfer]

    def __init__(self, network: ModelTree, options: Options) -> None:
        super().__init__(network, options)
        self.forward = self._listener(network, self.check_numerics)
        self.watches_layers = self.forward.is_needed()
        self.unreached: set[int] = set()
        """The keys of the variables whose gradient is only a stand-in of zeros."""
        self.steps = RowSteps(self._transfer, self.unreached) if options.trace else None
        self._window: BudgetedWindow | None = None
        self._recorded: set[int] = set()
        self._signs: Tensor | None = None
        self._blamed: Key | None = None
        self._masks: set[Key] = set()

    def begin(self, faults: Faults, on_sight: Callable[[bool], None]) -> None:
        self.faults, self._on_sight, self._blamed = faults, on_sight, None
        if self.steps:
            self.steps.restart()
        self.set_mode(Mode.CLOSED)

    def end(self) -> None:
        self._on_sight = self.on_start = None
        self.set_mode(Mode.CLOSED)

    @property
    def is_listening(self) -> bool:
        checks = self.check_numerics and self._blamed is None
        return not self.is_disabled and (checks or self.mode != Mode.CLOSED)

    def set_mode(self, mode: Mode, restart: bool = False) -> bool:
        if self._has_to_wait(mode):
            return False
        self.mode = Mode.CLOSED if self.is_disabled else mode
        if restart or self.mode == Mode.CLOSED:
            self._window = self._signs = None
            self.forward.flowing.clear()
        if self._window is None and self.mode != Mode.CLOSED:
            plan = self.budget.plan(recorded := self.recorded())
            self._recorded = {weight.key for weight in recorded}
            self._window = BudgetedWindow(plan, self._arithmetic, self._transfer)
        return True

    def disable(self) -> None:
        self.is_disabled = True
        self.set_mode(Mode.CLOSED)

    def watch(
        self, step: Callable[[], Nest], keeps: bool, forward: bool, data: Nest = None
    ) -> tuple[Nest, list[Any], Rows | None]:
        """Returns the step's result, what `_kept` makes of each update, and its row of the trace.

        Updates are wanted only if it `keeps` them. It also watches the layers if asked for the
        `forward` pass. `data` is the step's batch.
        """
        updates = []
        parts: list[tuple[Part, list[Tensor]]] = []
        scope = primitives().scope()

        def observe(
            gradients: Sequence[Tensor], variables: Sequence[Variable], optimizer: keras.Optimizer
        ) -> None:
            if self._on_sight and not primitives().is_traced(self.network.models[""]):
                self._on_sight(False)
            if primitives().scope() != scope:
                self.note("Gradients are absent where the step updates inside a loop or a branch.")
                return
            with self.faults.guard(PART):
                if ours := self._own_gradients(gradients, variables, optimizer):
                    given = {weight: self._plain(gradient) for weight, gradient in ours.items()}
                    scale = loss_scale(optimizer)
                    squares = self._squares(list(given.values()), scale)
                    if self.steps:
                        keys = tuple(weight.key for weight in given)
                        part = Part(keys, id(optimizer), skips_steps(optimizer))
                        parts.append((part, [self._rate(optimizer), squares]))
                    if keeps:
                        update = self._update_of(given, optimizer, scale, squares)
                        updates.append(self._kept(update, given))

        self.forward.update = 0
        loss = self._step_loss() if self.steps else None
        layers = (
            model_calls(self.forward.listener(self.faults)) if forward else contextlib.nullcontext()
        )
        metrics = loss.listening() if loss else contextlib.nullcontext()
        with layers, self._listening(observe), metrics:
            result = step()
        mean = rows = None
        logs = result[0] if isinstance(result, tuple) else result  # JAX also returns the state.
        with self.faults.guard("following the loss"):
            mean = loss.mean(logs) if loss else None
        with self.faults.guard(tracing.PART):
            values = [mean] if (has_loss := mean is not None) else []
            if values := values + [array for _, arrays in parts for array in arrays]:
                sums = self._input_sums(data, values[0]) if self.sums_inputs else []
                row = self._joined(values + sums)
                rows = Rows(has_loss, tuple(part for part, _ in parts), row, bool(sums))
        return result, updates, rows

    def note_steps(self, rows: Rows | None) -> None:
        if self.steps:
            self.steps.add(rows)

    def take(self, updates: Sequence[Observed]) -> None:
        """Call it once the step has been run or dispatched."""
        if self.check_numerics:
            with self.faults.guard("check_numerics"):
                self.forward.wait()
                for place, (update, _, _) in enumerate(updates):
                    self._blamed = self._blamed or self._culprit(place, update)
            self.forward.flags.clear()
        try:
            for observed in updates:
                if self._window:
                    self._window.add(*observed)
        except Exception as error:
            self.set_mode(Mode.CLOSED)  # The sums would lack this step.
            self.faults.report(PART, error)

    def collect(self, steps: int) -> Gradients:
        found = self._without_sums(steps)
        unreached = found.disconnected = found.disconnected | self.unreached
        if steps and self._window:
            sums = self._window.collect(self._recorded)
            found.sums = {key: fetch for key, fetch in sums.items() if key not in unreached}
            found.flows = self.forward.flows()
        return found

    def first_nonfinite(self) -> Key | None:
        return self._blamed

    def _update_of(
        self,
        given: dict[KerasWeight, Tensor],
        optimizer: keras.Optimizer,
        scale: Tensor,
        squares: Tensor,
    ) -> Update:
        nonfinite = counts = changes = None
        if self.check_numerics or skips_steps(optimizer):
            nonfinite = ops.stack([has_nonfinite(gradient) for gradient in given.values()])
        if skips_steps(optimizer):
            counts = changes = ops.logical_not(ops.any(nonfinite))
        if (is_applied := changes_weights(optimizer)) is not None:
            changes = is_applied if counts is None else is_applied & counts
        return Update(
            keys=tuple(weight.key for weight in given),
            suspects=self.forward.suspects(),
            squares=squares,
            nonfinite=nonfinite if self.check_numerics else None,
            scale=scale,
            counts=counts,
            changes_weights=changes,
            gradients={},
        )

    def _squares(self, gradients: list[Tensor], scale: Tensor) -> Tensor:
        """Each ‖g‖² without the loss scale."""
        raise NotImplementedError

    def _input_sums(self, data: Nest, like: Tensor) -> list[Tensor]:
        # On several devices, a sum would be a collective.
        return [] if keras.distribution.distribution() else input_sums(data)

    def _rate(self, optimizer: keras.Optimizer) -> Tensor:
        return self._plain(ops.convert_to_tensor(present_rate(optimizer), "float32"))

    def _joined(self, values: list[Tensor]) -> Tensor:
        return ops.concatenate([ops.cast(value, "float32").reshape(-1) for value in values])

    def _step_loss(self) -> StepLoss | None:
        return StepLoss()

    def _listening(self, observe: Observer) -> contextlib.AbstractContextManager[None]:
        return optimizer_updates(observe, stateless=True)

    def _plain(self, tensor: Tensor) -> Tensor:
        """The tensor as a dense one of at least 32 bits, which leads to no gradient."""
        return widened(tensor)

    def _kept(self, update: Update, gradients: dict[KerasWeight, Tensor]) -> object:
        """Completes an update that has only its norms and flags, before the optimizer acts."""
        raise NotImplementedError

    def _culprit(self, place: int, update: Update) -> Key | None:
        """The forward pass is blamed from its start, and then the backward pass."""
        bad = on_host(update.nonfinite)
        states = {key: int(self.forward.flags.get((place, key), 0)) for key in update.suspects}
        if not bad.any():
            self._masks.update(key for key, state in states.items() if state)
            return None
        # Overflow is how the scaler finds its scale, unless scaling cannot be the cause.
        weights = [w for key in update.keys if key is not None and (w := self._weights[key])]
        may_overflow = skips_steps(self.optimizers[weights[0].key]) and update.scale > 1
        if may_overflow and not (states and states[update.suspects[-1]] >= SPOILT):
            return None
        first = next(weights[at] for at in backward_order(weights, update.suspects) if bad[at])
        return first_fault(states, self._masks) or (first.layer, first.name)
