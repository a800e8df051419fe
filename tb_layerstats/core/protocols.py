"""What the core asks of a back end. Implementing these is all that a new framework takes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

if TYPE_CHECKING:
    import numpy as np

    from tb_layerstats.core.calls import Key, Output
    from tb_layerstats.core.examples import Examples
    from tb_layerstats.core.options import Options
    from tb_layerstats.core.precision_recall import Head, Scored
    from tb_layerstats.core.timeline import Mode
    from tb_layerstats.core.tracing import Steps
    from tb_layerstats.core.variables import Gradients
    from tb_layerstats.faults import Faults
    from tb_layerstats.selection import Selection
    from tb_layerstats.stats.moments import Moments
    from tb_layerstats.stats.reducer import Reducer
    from tb_layerstats.storage.record import Layer, Record, Tensor
    from tb_layerstats.storage.summaries import Value
    from tb_layerstats.task.study import Objective
    from tb_layerstats.task.summary import Loop

Array: TypeAlias = Any
"""A back end's own kind of array. The core only passes it to the network's `Reducer`."""
WeightValues: TypeAlias = dict[int, Array]
"""Values from `Weight.keep` to use in place of the present ones, by the weights' keys."""
Consumer: TypeAlias = "Callable[[Output, Array, int], None]"
"""Takes an output, its values and their number of examples. It may be called concurrently."""


class Weight(Protocol):
    layer: str
    name: str
    key: int
    """Identifies the variable for as long as it exists."""

    def describe(self) -> Tensor: ...

    def read(self, values: WeightValues | None = None) -> Array:
        """The present value, or the one in `values`."""

    def keep(self) -> Array | None:
        """A copy that training will not change, or None if there is no value yet."""

    def origin(self, moments: Moments) -> str:
        """Whether these values show the model to be "fresh" or "trained"; "" if neither."""


class Node(Protocol):
    """A layer, in its place in the model's tree."""

    name: str
    module: Any
    looped: bool
    """Its parent calls it for each time step, so the parent's output stands for its own."""

    @property
    def parent(self) -> Node | None: ...

    def describe(self) -> Layer: ...

    def unit_axis(self, rank: int) -> int | None:
        """The axis of units in one example's output; None if it is that of the layer's input."""


class Probe(Protocol):
    """Runs fixed examples through a model, and leaves the model as it was."""

    chunk_bytes: int
    """The most that one output should take for the examples that are run together."""

    @property
    def size(self) -> int: ...

    @property
    def outputs(self) -> Sequence[Output]:
        """In forward order, whether they are selected or not."""

    @property
    def heads(self) -> Sequence[Head]: ...

    @property
    def example_bytes(self) -> Sequence[int]:
        """What one example takes in each of the outputs that `run` hands over."""

    def targets(self, head: Head | None) -> list[object]:
        """Each chunk's targets for that head, or all of its targets, as NumPy arrays."""

    def run(self, consume: Consumer, values: WeightValues | None = None) -> Iterator[list[Scored]]:
        """Hands over a chunk's selected outputs, and then yields its scores for each head."""

    def backward(self, batch_size: int) -> Backward | None:
        """None for a model that has no gradients to give."""


class Backward(Protocol):
    """Computes gradients on the probe's examples, for a model that is not training."""

    batch_size: int
    uses_loss: bool
    """False where a random projection of the outputs stands in for a loss."""
    way_to_a_loss: str
    """What the user can do about that, as a clause."""

    def gradients(self, most_batches: int | None) -> Gradients: ...


class StepSource(Protocol):
    """Notes every step's loss, gradient norms and learning rate on the device, for the trace."""

    def end_steps(self, count: int, loss: object) -> None:
        """So many more have run. `loss` is what `Recorder.log` was given during the last one."""

    def fetch(self, wait: bool, is_last: bool) -> list[Steps]:
        """Each ended step once, in order. Without `wait`, those that take waiting may come later.

        With `is_last`, none may be left, so it may also wait for other processes.
        """

    def agree(self, step: int, has_leapt: bool) -> bool:
        """Whether to measure for a leap. All processes ask at the same steps, and hear the same."""


class Tap(Protocol):
    """Sums training's own gradients while a window is open."""

    mode: Mode

    @property
    def steps(self) -> StepSource | None:
        """None under `trace=False`, or where it cannot see every step."""

    def begin(self, faults: Faults, on_sight: Callable[[bool], None]) -> None:
        """Starts closed. Before any update it calls `on_sight`, which copies weights that were
        built late, with whether the forward pass has yet to change their state."""

    def set_mode(self, mode: Mode, restart: bool = False) -> bool:
        """Applies to the next steps. Returns False if it has to stay closed for them."""

    def collect(self, steps: int) -> Gradients:
        """The window's sums so far, which outlive a restart. With no `steps` there are none."""

    def learning_rates(self) -> dict[int, float]:
        """By the weights' keys."""

    def optimizer_steps(self) -> int: ...

    def optimizer_names(self) -> set[str]:
        """The class names of those seen so far."""

    def first_nonfinite(self) -> Key | None:
        """Under `check_numerics`, the place to blame once a gradient has not been finite."""

    def end(self) -> None:
        """Frees all that it holds on a device."""


class LoopTap(Tap, Protocol):
    """The tap of a `Recorder`, to which the user's loop hands its gradients."""

    observed: bool

    def observe(self, gradients: Any, variables: Any, optimizer: Any) -> None: ...

    def refuse_tracing(self, method: str) -> None:
        """Raises if the caller is being compiled, and so would run only once."""


class TaskSource(Protocol):
    """Shows the losses, the modes and the loop to the study of the task."""

    def copy(self, array: Array) -> Array:
        """A copy on the same device, which nothing waits for."""

    def read(self, array: Array) -> np.ndarray: ...

    def objectives(self, probe: Any, scored: list[list[Scored]], step: int) -> Iterable[Objective]:
        """`scored` holds the batches of each head of the first probe, if there is one."""

    def has_modes(self) -> bool:
        """Whether some layer trains on a batch's statistics, and infers on stored ones."""

    def in_training_mode(self, probe: Any) -> Iterator[list[Scored]]:
        """As `Probe.run`, with those layers in training mode."""

    def loop(self, step: int) -> Loop: ...

    def masks(self) -> bool: ...


class Writer(Protocol):
    directory: str

    def open_or_explain(self) -> None:
        """Raises if the directory cannot be written. No other method raises."""

    def write(self, step: int, values: Sequence[Value]) -> None: ...

    def close(self) -> None: ...


class Snapshots(Protocol):
    def check(self) -> None:
        """Raises if the directory holds the snapshots of another model."""

    def save(
        self, record: Record, examples: Mapping[str, Any], weights: WeightValues | None
    ) -> None: ...


class Network(Protocol):
    """One model, or several under names. It also makes the back end's other parts."""

    framework: str
    reducer: Reducer
    selection: Selection

    def nodes(self) -> Sequence[Node]:
        """Parents come before children. Models build themselves late, so the list may grow."""

    def weights(self) -> Sequence[Weight]:
        """Every variable once, whether it is selected or not."""

    def is_built(self) -> bool: ...

    def is_chief(self) -> bool:
        """Whether this process is the one that writes."""

    def own_random_streams(self) -> AbstractContextManager[object]:
        """Keeps the user's functions from drawing on the generators that training uses."""

    def obstacle_to_probing(self) -> str:
        """Why it cannot run examples at all, as a clause; empty if it can."""

    def read_examples(self, data: object, wanted: int) -> Examples: ...

    def probe_roots(self) -> Sequence[Node]:
        """The models that can be run on examples. A parent's probe covers its children."""

    def probe(self, root: Any, examples: Any, options: Options) -> Probe | None:
        """None while it is too early. Raises if `root` cannot run on the examples."""

    def tap(self, check_numerics: bool, trace: bool) -> LoopTap: ...

    def task(self) -> TaskSource: ...

    def writer(self, directory: str, faults: Faults) -> Writer: ...

    def snapshots(self, log_dir: str, faults: Faults, expected: int) -> Snapshots: ...
