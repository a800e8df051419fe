"""What a finding's advice can be about, and the sites that give each of those a line.

Each lists the place to change first, and then those that use what is made there. Where the advice
leaves open which of several things is at fault, a rule blames `NOTHING`.
"""

from dataclasses import dataclass
from typing import NamedTuple

from tb_layerstats.task.sources import Site, Source, Sources


class _Place(NamedTuple):
    site: Site
    subject: str | None = None
    """None stands for the finding's layer."""
    is_around: bool = False
    """It is the site of the nearest layer around the subject that has one."""


@dataclass(frozen=True)
class Blame:
    words: str
    """They follow "Its line is where" on the pages in docs/rules/."""
    places: tuple[_Place, ...]

    def of(self, subject: str) -> "Blame":
        """The same for a layer other than the finding's, or for a loss or activation by name."""
        return Blame(self.words, tuple(each._replace(subject=subject) for each in self.places))

    def __or__(self, other: "Blame") -> "Blame":
        """The other counts where this one has no line."""
        return Blame(self.words, self.places + other.places)

    def source(self, sources: Sources, layer: str) -> Source | None:
        for site, subject, is_around in self.places:
            name = layer if subject is None else subject
            first_call = name.partition("#")[0]
            names = around(name) if is_around else [name, first_call, ""]
            if found := next(filter(None, (sources.get(site, each) for each in names)), None):
                return found
        return None


def around(layer: str) -> list[str]:
    """The layers that hold this one, from the innermost."""
    parts = layer.split("/")
    return ["/".join(parts[:depth]) for depth in range(len(parts) - 1, 0, -1)]


def _at(words: str, *sites: Site | _Place) -> Blame:
    return Blame(words, tuple(_Place(each) if isinstance(each, Site) else each for each in sites))


_CALLED_AROUND = _Place(Site.CALLED, is_around=True)

NOTHING = _at("")
LAYER = _at("the layer is made", Site.MADE, Site.CALLED, _CALLED_AROUND)
CALL_ALONE = _at("the layer is called", Site.CALLED, _CALLED_AROUND)
CALL = CALL_ALONE | _at("", Site.MADE)
HANDED_OUT = _at("the block that ends in the layer is called", Site.HANDED_OUT)
FUNCTION = _at("the layer is called", Site.CALLED, Site.MADE)
ACTIVATION = _at("the output gets its activation", Site.ACTIVATION)
INITIALIZER = _at("the weights are initialized", Site.WEIGHTS)
BIAS = _at("the bias is initialized", Site.BIAS)
FREEZING = _at("the layer is frozen", Site.FROZEN)
PRECISION = _at("the weights get their type", Site.PRECISION)
ATTENTION = _at("attention is computed", Site.ATTENTION)
RESHAPE = _at("a reshape mixes positions with heads", Site.RESHAPE)
MIXING = _at("an operation runs along the batch's axis", Site.MIXING)
CUT = _at("the gradient is stopped", Site.CUT)
NAN = _at("the first NaN arises", Site.NAN)
UNSAFE = _at("the program's only log, root or exp is taken", Site.UNSAFE)
STEEP = _at("the only root, norm or power is taken", Site.STEEP)
DROPOUT = _at("the dropout is applied", Site.DROPOUT)

LOSS = _at("the loss is taken", Site.LOSS)
LOSS_SETTINGS = _at("the loss is made", Site.LOSS_MADE, Site.LOSS)
OPTIMIZER_SETTINGS = _at("the optimizer is made", Site.OPTIMIZER, Site.SETTINGS, Site.UPDATE)
OPTIMIZER = _at("the rate is set", Site.RATE) | OPTIMIZER_SETTINGS
LOW_RATE = _at("the rate is set", Site.LOWERED) | OPTIMIZER
IDLE_OPTIMIZER = _at("an optimizer is made for other weights", Site.IDLE_OPTIMIZER)
SCHEDULE = _at("the schedule is made", Site.SCHEDULE, Site.SETTINGS)
SCHEDULE_STEP = _at("the schedule is advanced at each step", Site.SCHEDULE_STEP)
BACKWARD = _at("the backward pass is made", Site.BACKWARD)
IDLE_BACKWARD = _at("a backward pass reaches no weight", Site.IDLE_BACKWARD)
CLEARING = _at("the gradients are cleared too early", Site.CLEARING)
CLIPPING = _at("the gradients are clipped", Site.CLIPPING)
EVAL = _at("`eval()` is called", Site.EVAL)
LOADING = _at("the checkpoint is loaded", Site.LOADED)

INPUTS = _at("the model is given its inputs", Site.INPUTS, Site.DATA)
TARGETS = _at("the loss is given its targets", Site.TARGETS, Site.LOSS, Site.DATA)
DATA = _at("training's loader is made", Site.DATA)
VALIDATION = _at("validation's data is loaded or used", Site.VALIDATION)
AVERAGE = _at("the other weights are scored", Site.AVERAGE)
