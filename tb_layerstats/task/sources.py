"""The lines of the user's code at which a run's parts are made and used, as a record keeps them."""

import contextlib
import enum
import functools
import json
import os
from typing import NamedTuple

import msgspec

from tb_layerstats.lines import Line, name_of


class Site(enum.Enum):
    """What happens at a line. A back end notes those that it can see."""

    # The subject of each of these is a layer's name.
    MADE = "made"
    CALLED = "called"
    """The user's own code calls it, and no container or block of a library's."""
    HANDED_OUT = "handed_out"
    """The outermost call that returns its output, with no other layer's weights applied to it."""
    WEIGHTS = "weights"
    """Its kernel gets its first values. In Keras, that is where the layer is made."""
    BIAS = "bias"
    """Likewise for its bias."""
    FROZEN = "frozen"
    PRECISION = "precision"
    """Its weights get their 16-bit type."""
    ATTENTION = "attention"
    """Attention is computed in it, or just before it."""
    RESHAPE = "reshape"
    """A reshape splits or joins that attention's heads without a transpose."""
    MIXING = "mixing"
    """An operation in it, or just before it, runs along the batch's axis."""
    CUT = "cut"
    """An operation after it stops its gradient."""
    NAN = "nan"
    """The NaN in its output arises."""
    DROPOUT = "dropout"
    """Dropout acts in it at inference."""

    ACTIVATION = "activation"
    """The model's output gets the activation whose name is the subject."""

    # These need no subject. With several, a loss has its name and an optimizer each of its layers.
    LOSS = "loss"
    """The loss is taken. In Keras, it is given to `compile()`."""
    LOSS_MADE = "loss_made"
    UNSAFE = "unsafe"
    """The one place in the user's model and loss that takes a log, a root, an exp or the like."""
    STEEP = "steep"
    """The one that takes a root, a norm or a power, in the loss or outside the weighted layers.
    In PyTorch its subject is a layer, and it is the one between that and the next with weights."""
    OPTIMIZER = "optimizer"
    """It is made."""
    UPDATE = "update"
    """The optimizer makes its update. In Keras, it is given to `compile()`."""
    IDLE_OPTIMIZER = "idle_optimizer"
    """An optimizer is made, or else called, whose parameters get no gradients."""
    RATE = "rate"
    """The learning rate gets its value, where that is not as the optimizer is made."""
    LOWERED = "lowered"
    """From the start, the rate is held far below the one that the optimizer was made with."""
    SCHEDULE = "schedule"
    """The learning rate's schedule is made."""
    SCHEDULE_STEP = "schedule_step"
    """It is advanced after every step."""
    SETTINGS = "settings"
    """A trainer is told how to optimize."""
    BACKWARD = "backward"
    IDLE_BACKWARD = "idle_backward"
    """A backward pass reaches none of the model's weights, and none has before."""
    CLEARING = "clearing"
    """Gradients are cleared between the backward pass and the update."""
    CLIPPING = "clipping"
    EVAL = "eval"
    """The model is put into the inference mode in which it then trains."""
    LOADED = "loaded"
    """A checkpoint's weights are loaded."""
    INPUTS = "inputs"
    """The model is given training's inputs."""
    TARGETS = "targets"
    """Training is given its targets, where that is not by a call of the loss."""
    DATA = "data"
    """Training's batches are drawn: its loader is made, or given to a trainer or to `fit()`."""
    VALIDATION = "validation"
    """Likewise for validation's, or else the model is called on them."""
    AVERAGE = "average"
    """Other weights than the trained ones are asked for, or scored."""


class Source(NamedTuple):
    """A line as it is stored."""

    file: str
    number: int
    checksum: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


class Sources(msgspec.Struct):
    """Many layers share a line, so each line is stored once."""

    lines: list[Source] = []
    sites: dict[str, dict[str, int]] = {}
    """For each site and subject, an index into `lines`."""

    def get(self, site: Site, subject: str = "") -> Source | None:
        index = self.sites.get(site.value, {}).get(subject, -1)
        return self.lines[index] if 0 <= index < len(self.lines) else None


@functools.lru_cache(maxsize=8)
def decoded(text: str) -> Sources:
    """Sites of a later release are passed over."""
    return msgspec.convert(json.loads(text or "{}"), Sources)


class SourceNotes:
    """Gathers a run's lines. They are named relative to the folder in which it was set up."""

    def __init__(self) -> None:
        self._folder = os.sep
        with contextlib.suppress(OSError):  # The working directory may have been deleted.
            self._folder = os.getcwd()
        self._lines: dict[tuple[Site, str], Line | None] = {}
        self._encoded: str | None = None

    def note(self, site: Site, line: Line | None, subject: str = "") -> None:
        """What is seen at two lines, or also at an unknown one, has no line from then on."""
        earlier = self._lines.get((site, subject), line)
        is_same = earlier and line and earlier[:2] == line[:2]
        self.replace(site, earlier if is_same else None, subject)

    def replace(self, site: Site, line: Line | None, subject: str = "") -> None:
        """For a site at which only the latest line counts."""
        if self._lines.get((site, subject)) != line:
            self._encoded = None
        self._lines[site, subject] = line

    def clear(self) -> None:
        self._lines, self._encoded = {}, None

    def encoded(self) -> str:
        if self._encoded is None:
            indices: dict[Line, int] = {}
            sites: dict[str, dict[str, int]] = {}
            for (site, subject), line in list(self._lines.items()):
                if line:
                    index = indices.setdefault(line, len(indices))
                    sites.setdefault(site.value, {})[subject] = index
            names = {path: name_of(path, self._folder) for path in {each.path for each in indices}}
            stored = {"lines": [(names[path], *rest) for path, *rest in indices], "sites": sites}
            self._encoded = json.dumps(stored, separators=(",", ":")) if sites else ""
        return self._encoded
