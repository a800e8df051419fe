"""What the core asks of a back end in order to measure, besides the protocols of `tap`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, runtime_checkable

from tb_layerstats.core.calls import Head, Output
from tb_layerstats.core.examples import Examples
from tb_layerstats.core.model import Node, Weight, WeightValues
from tb_layerstats.core.options import Options
from tb_layerstats.core.tap import Gradients
from tb_layerstats.faults import Faults
from tb_layerstats.memory import Memory
from tb_layerstats.selection import Selection
from tb_layerstats.stats import Array
from tb_layerstats.stats.reducer import Reducer
from tb_layerstats.storage.record import Record
from tb_layerstats.storage.summaries import Value
from tb_layerstats.task.experiments.subject import Subject
from tb_layerstats.task.sources import SourceNotes
from tb_layerstats.task.study import Scored, TaskSource

Consumer = Callable[[Output, Array, int], None]
"""Takes an output, its values and their number of examples. It may be called concurrently."""


class CannotProbe(Exception):
    """A probe of this model could change training, or be wrong. The message is a clause on why."""


class CannotProbeNow(Exception):
    """The probe cannot serve this measurement, but may serve others. The message is the note."""


class Probe(Protocol):
    """Runs fixed examples through a model, and leaves the model as it was."""

    @property
    def size(self) -> int: ...

    @property
    def wants_more(self) -> bool:
        """Whether it would run more examples if it had them."""

    @property
    def outputs(self) -> Sequence[Output]:
        """In forward order, whether they are selected or not."""

    @property
    def heads(self) -> Sequence[Head]: ...

    def targets(self, head: Head | None) -> list[object]:
        """Each chunk's targets for that head, or all of its targets, as NumPy arrays."""

    def run(self, consume: Consumer, values: WeightValues | None = None) -> Iterator[list[Scored]]:
        """Hands over a chunk's selected outputs, and then yields its scores for each head."""

    def first_scores(self, values: WeightValues) -> list[Scored]:
        """The first chunk's scores for each head, or none where training's own calls of the loss
        show them. It reduces nothing, and raises if `run` would have no room."""

    def backward(self, batch_size: int) -> Backward | None:
        """None for a model that has no gradients to give."""

    def expect_round(self, number: int | None) -> None:
        """Before `run`, says which round of experiments follows, if any. They may share a pass."""

    def subject(self, number: int, values: WeightValues | None) -> Subject:
        """The model with one batch, for the round of experiments of that number."""


@runtime_checkable
class NanTracer(Protocol):
    """A probe that can follow single operations."""

    def trace_nan(self, values: WeightValues | None) -> None:
        """Runs the examples again, and notes the line at which their outputs' NaN arises."""


class Backward(Protocol):
    """Computes gradients on the probe's examples, for a model that is not training."""

    batch_size: int
    uses_loss: bool
    """False where a random projection of the outputs stands in for a loss."""
    way_to_a_loss: str
    """A clause that tells the user how to get the gradients of the real loss."""

    def gradients(self, most_batches: int | None) -> Gradients: ...


class Writer(Protocol):
    directory: str

    def open_or_explain(self) -> None:
        """Raises if the directory cannot be written. A failed write later is a warning."""

    def hold_if_used(self) -> bool:
        """Says whether the directory is used. If so, nothing reaches it until `release`."""

    def set_aside(self, log_dir: str) -> str:
        """Gives the directory's run a folder of its own, and returns that. Raises if it cannot."""

    def release(self) -> None: ...

    def write(self, step: int, values: Sequence[Value]) -> None: ...

    def write_steps(self, events: Iterable[tuple[int, Sequence[Value]]]) -> None: ...

    def close(self) -> None: ...

    def write_after_closing(self, step: int, values: Sequence[Value]) -> None:
        """For the verdict, which is that of the finished log."""


class Snapshots(Protocol):
    def check(self) -> None:
        """Raises if the directory holds the snapshots of another model."""

    def save(
        self, record: Record, examples: Mapping[str, Any], weights: WeightValues | None
    ) -> None:
        """`examples` holds the back end's own kind of `Examples`, by the name of each model."""


class Network(Protocol):
    """One model, or several under names. It also makes the back end's other parts."""

    framework: str
    reducer: Reducer
    selection: Selection

    @property
    def sources(self) -> SourceNotes:
        """The back end notes the user's lines here, and each record stores those known by then."""

    def nodes(self) -> Sequence[Node]:
        """Parents come before children. Models build themselves late, so the list may grow."""

    def weights(self) -> Sequence[Weight]:
        """Every variable once, whether it is selected or not."""

    def is_built(self) -> bool: ...

    def notes(self) -> Sequence[str]:
        """Sentences for each record, about variables that `weights` has to leave out."""

    def is_chief(self) -> bool:
        """Whether this process is the one that writes."""

    def own_random_streams(self) -> AbstractContextManager[object]:
        """Keeps the user's functions from drawing on the generators that training uses."""

    def obstacle_to_probing(self) -> str:
        """Why it cannot run examples at all, as a clause; empty if it can."""

    def read_examples(self, data: object, wanted: int, memory: Memory | None) -> Examples: ...

    def probe_roots(self) -> Sequence[Node]:
        """The models that can be run on examples. A parent's probe covers its children."""

    def probe(self, root: Any, examples: Any, options: Options) -> Probe | None:
        """Takes one of its own nodes and its own kind of examples.

        Returns None while the model is not built. Raises if it cannot run on the examples.
        """

    def task(self) -> TaskSource: ...

    def writer(self, directory: str, faults: Faults) -> Writer: ...

    def snapshots(self, log_dir: str, faults: Faults, expected: int) -> Snapshots: ...
