"""A record in memory."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tb_layerstats.task.summary import Task, decoded
from tb_layerstats.words import labelled


class Layer(NamedTuple):
    name: str
    kind: str = ""
    """The class name, such as "Dense"."""
    activation: str = ""
    """The function applied last, such as "relu"; empty if there is none or it is unknown."""
    family: str = ""
    """Set where a rule treats the layer specially: "batch_norm", "gated_cell" (of an LSTM or
    GRU), "simple_rnn", or "query_or_key" (the projections of attention)."""
    is_own: bool = False
    """It runs the user's own code."""

    @property
    def label(self) -> str:
        return labelled(self.name, self.kind)


class Tensor(NamedTuple):
    """What one row of statistics describes."""

    layer: str
    name: str
    role: str
    """"weight", "activation", or "run" for the row that describes the whole model."""
    shape: tuple[int, ...] = ()
    """For an activation it leaves out the batch axis, and has -1 where a size varies."""
    trainable: bool = False
    disconnected: bool = False
    """The optimizer was handed this variable, but never with a gradient."""
    is_output: bool = False
    """The model returns this activation."""
    purpose: str = ""
    """For a variable: "matrix", "bias", "scale", "embedding", "recurrent" or "state", if known."""
    is_main: bool = False
    """This is the matrix that people mean by the layer's weights."""
    unit_axis: int = -1
    """The axis of `shape` along which the layer's units lie."""
    origin: str = ""
    """At step 0, "fresh" or "trained" for a variable that shows which of them the model is."""

    @property
    def key(self) -> tuple[str, str]:
        """What identifies the tensor in every record of a run. The other fields can change."""
        return self.layer, self.name

    @property
    def units(self) -> int:
        return self.shape[self.unit_axis % len(self.shape)] if self.shape else 1

    @property
    def is_kernel(self) -> bool:
        """Whether it is a variable with several axes that is no bias, scale or state."""
        plain = self.purpose not in ("bias", "scale", "state")
        return self.role == "weight" and len(self.shape) > 1 and plain

    @property
    def is_stack(self) -> bool:
        """Whether it is a kernel with several matrices along its first axis."""
        return self.is_kernel and len(self.shape) == 3 and self.shape[0] > 1 and self.unit_axis != 0


RUN = Tensor("", "", "run")
FROM_PROBE = "probe"
"""Activations are those of fixed examples at inference. In PyTorch, a shadow runs them."""
FROM_TRAINING = "training"
"""Activations are those of training's own forward pass in the measured step."""
LEFT_OUT = "There was no room in memory to reduce the activations of "
"""The start of the note that names the layers which a record lacks for this reason."""
STOPPED = "Training was stopped here by --steps, so what takes longer to show was not checked."
"""The note on the last record of a run that would have gone on."""


@dataclass(frozen=True)
class Moment:
    """When and how a measurement was taken. A count that is unknown is 0."""

    step: int
    epoch: int = 0
    """Epochs completed."""
    epoch_step: int = 0
    """Steps since the last completed epoch."""
    epoch_length: int = 0
    population: int = 0
    """The batches that the gradient window was drawn from without replacement."""
    batch_size: int = 0
    estimator: str = ""
    """The information estimator with its settings."""
    fixed_weights: bool = False
    """Gradients come from batches at fixed weights, not from training."""
    notes: tuple[str, ...] = ()
    """Sentences for the reader on what is absent, and which setting brings it back."""
    optimizer_steps: int = 0
    fingerprint: int = 0
    """With `optimizer_steps`, lets a restored model find its place in the run."""
    framework: str = ""
    """"keras" or "torch"."""
    own_statistics: tuple[str, ...] = ()
    """The statistics that are the user's, also where a built-in has the same name."""
    optimizer: str = ""
    """The class name, such as "Adam"; those of several are joined by " + "."""
    task: str = ""
    """An encoded `task.Task`."""
    activation_source: str = ""
    """`FROM_PROBE` or `FROM_TRAINING`. If it is empty, any activations are from the probe."""


@dataclass(frozen=True, eq=False)
class Layout:
    """Layers and their tensors, in forward order."""

    layers: tuple[Layer, ...]
    tensors: tuple[Tensor, ...]
    sources: str = ""
    """An encoded `task.sources.Sources`."""


class Column(NamedTuple):
    rows: np.ndarray
    """Rising indices into the layout's tensors."""
    values: np.ndarray


@dataclass(frozen=True)
class Record:
    moment: Moment
    layout: Layout
    columns: Mapping[str, Column]

    @functools.cached_property
    def task(self) -> Task:
        return decoded(self.moment.task)

    @classmethod
    def build(
        cls,
        moment: Moment,
        layers: Iterable[Layer],
        rows: Mapping[Tensor, Mapping[str, float]],
        sources: str = "",
    ) -> "Record":
        """Makes a record from each tensor's statistics."""
        cells: dict[str, dict[int, float]] = defaultdict(dict)
        for index, statistics in enumerate(rows.values()):
            for statistic, value in statistics.items():
                cells[statistic][index] = value
        columns = {
            statistic: Column(np.array(list(column)), np.array(list(column.values()), np.float64))
            for statistic, column in cells.items()
        }
        return cls(moment, Layout(tuple(layers), tuple(rows), sources), columns)
