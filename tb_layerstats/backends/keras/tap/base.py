"""What the taps of all engines know of the variables and optimizers that they have seen."""

from collections.abc import Callable, Hashable, Sequence
from types import FrameType

import keras

from tb_layerstats.backends.keras.model.variables import key_of, steps_of
from tb_layerstats.backends.keras.model.walk import KerasWeight, ModelTree
from tb_layerstats.backends.keras.primitives import Tensor, Variable, primitives
from tb_layerstats.backends.keras.private import unscaled
from tb_layerstats.backends.keras.tap.budget import WindowBudget
from tb_layerstats.backends.keras.tap.optimizers import OptimizerStates, present_rate, recipe_of
from tb_layerstats.core.options import Options
from tb_layerstats.core.tap import Gradients, Mode
from tb_layerstats.faults import Faults
from tb_layerstats.task.summary import Recipe


class KerasTap:
    """Implements the part of `core.tap.Tap` that needs no tensors."""

    is_disabled = False
    """No step can be shown to it, so its window stays closed."""
    _copies: int
    """How many copies of a variable its exact window holds at a time."""

    sums_inputs: bool | None = None
    """Whether each step's row of the trace has the sums of its inputs. The first `fit()` decides,
    as a later one may use its traced step."""

    def __init__(self, network: ModelTree, options: Options) -> None:
        self.network, self.check_numerics = network, options.check_numerics
        self.budget = WindowBudget(network, self._device_of, self._copies, bool(options.statistics))
        self.faults = Faults()
        self.mode = Mode.CLOSED
        self.optimizer: keras.Optimizer | None = None
        """The one that the model was compiled with, if any."""
        self.on_start: Callable[[bool], None] | None = None
        """See `core.tap.LoopTap`."""
        self.on_observe: Callable[[FrameType, object], None] = lambda frame, optimizer: None
        """In a hand-written loop, it is given the caller of `observe` and the optimizer."""
        self._on_sight: Callable[[bool], None] | None = None
        self.optimizers: dict[int, keras.Optimizer] = {}
        """The optimizer of each variable that has had a gradient, by the variable's key."""
        self._offered: set[int] = set()
        self._notes: dict[str, None] = {}
        self._weights: dict[int, KerasWeight | None] = {}

    def note(self, sentence: str) -> None:
        self._notes[sentence] = None
        self.faults.warn(sentence)

    def learning_rates(self) -> dict[int, float]:
        optimizers = self.optimizers if self._offered else {0: self.optimizer}
        rates = {id(each): _on_host(present_rate(each)) for each in set(optimizers.values())}
        return {key: rates[id(each)] for key, each in optimizers.items() if each}

    def optimizer_steps(self) -> int:
        return steps_of(self.optimizer)

    def optimizer_names(self) -> set[str]:
        return {type(unscaled(each)).__name__ for each in self._seen_optimizers()}

    def recipe(self) -> Recipe:
        return recipe_of(self._seen_optimizers())

    def recorded(self) -> list[KerasWeight]:
        """The variables whose gradients a window keeps."""
        selects = self.network.selection.selects
        weights = self.network.weights()
        return [w for w in weights if w.variable.trainable and selects(w.layer, w.name)]

    def _seen_optimizers(self) -> set[keras.Optimizer]:
        return set(filter(None, self.optimizers.values() if self._offered else [self.optimizer]))

    def _device_of(self, weight: KerasWeight) -> Hashable:
        raise NotImplementedError

    def _has_to_wait(self, mode: Mode) -> bool:
        """An accelerator has no room before the first update, so its first window opens after
        that. If that very step is measured, it has only its norms."""
        if self.network.reducer.memory.has_updated or mode in (Mode.CLOSED, Mode.LAST):
            return False
        return primitives().is_on_accelerator(keras.ops.zeros(()))

    def _without_sums(self, steps: int) -> Gradients:
        found = Gradients(steps, disconnected=self._offered - set(self.optimizers))
        found.adam = OptimizerStates(self.optimizers.values()).state_of
        found.one_loss = len(set(map(id, self.optimizers.values()))) <= 1
        found.notes = list(self._notes)
        return found

    def _own_gradients(
        self, gradients: Sequence[Tensor], variables: Sequence[Variable], optimizer: keras.Optimizer
    ) -> dict[KerasWeight, Tensor]:
        """The gradient of each of the model's variables that has one."""
        given = {}
        for gradient, weight in zip(gradients, self._weights_of(variables), strict=True):
            # Float8 training passes new scales off as gradients.
            if weight and not getattr(weight.variable, "overwrite_with_gradient", False):
                self._offered.add(weight.key)
                if gradient is not None:
                    self.optimizers[weight.key] = optimizer
                    given[weight] = gradient
        return given

    def _weights_of(self, variables: Sequence[Variable]) -> list[KerasWeight | None]:
        """None stands for a variable of another model."""
        keys = [*map(key_of, variables)]
        if new := [key for key in keys if key not in self._weights]:
            self._weights |= dict.fromkeys(new)
            self._weights |= {weight.key: weight for weight in self.network.weights()}
        return [self._weights[key] for key in keys]


def _on_host(rate: Tensor) -> float:
    return rate if isinstance(rate, float) else float(keras.ops.convert_to_numpy(rate))
