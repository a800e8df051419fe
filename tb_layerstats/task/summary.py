"""What a record says of the task: summaries of its data, its losses and its loop.

docs/task.md says where the numbers come from. One that is unknown is NaN.
"""

import dataclasses
import functools
import json
import math
from dataclasses import dataclass, field

import msgspec

from tb_layerstats.task import privacy
from tb_layerstats.task.outcomes import Experiments
from tb_layerstats.task.resume import Resume
from tb_layerstats.task.targets.summary import TargetSummary

FEW_CLASSES = 16
"""With more, an output's `constant_loss` may be noticeably too low, as it is from few rows."""


@dataclass(frozen=True)
class Values:
    """The range and the moments of the finite values in some arrays, rounded for privacy."""

    low: float = math.nan
    high: float = math.nan
    mean: float = math.nan
    std: float = math.nan
    nonfinite: int = 0

    @property
    def size(self) -> float:
        return math.hypot(self.mean, self.std)


@dataclass(frozen=True)
class Stream:
    """The first batches of training, or of validation."""

    examples: int = 0
    is_whole: bool = False
    """The batches stand for all of the data."""
    inputs: Values = Values()
    has_integer_inputs: bool = False
    padding: float = math.nan
    """For integer sequences, the share of entries in a run of zeros at either end."""
    targets: Values = Values()
    classes: dict[str, float] = field(default_factory=dict)
    """Each label's share, where each example has one of a few. Rare ones lose their names."""
    repeats: float = math.nan
    """How often an example has the label of the one a batch earlier, or, if that is rarer, of
    another in its own batch: 0 by chance, 1 always."""
    is_sorted: bool = False
    """Targets that are no labels only ever rise, or only ever fall."""
    is_weighted: bool = False
    """Examples count differently in training's loss."""
    distinct: int = 0
    """About how many of the examples differ from each other."""


@dataclass(frozen=True)
class Batches:
    """How training's first batches repeat each other, and those of other ranks."""

    count: int = 0
    size: int = 0
    """The examples in the largest."""
    distinct: int = 0
    """The different examples in the first, among up to 128. It is 0 if rows are a graph's nodes."""
    are_all_alike: bool = False
    """Each has the examples of the first, in whatever order."""
    times_in_a_row: int = 0
    """How often the data's source supplies each batch before the next."""
    ranks: int = 0
    """The ranks that were compared, the first included."""
    compared: int = 0
    """The batches of each of them that were compared."""
    alike_ranks: int = 0
    """The other ranks that have the first one's batches."""
    is_data_parallel: bool = False
    """A wrapper averages the gradients of those ranks."""


@dataclass(frozen=True)
class Overlap:
    """How many of validation's examples are among those of training that were hashed."""

    examples: int = 0
    distinct: int = 0
    shared: int = 0
    shared_distinct: int = 0
    shared_once: int = 0
    """Those that either side has just once."""
    training_distinct: int = 0
    chance: float = math.nan
    """The share of examples that would differ from one of training's in just one feature. It
    bounds the share that is equal by chance."""
    coverage: float = math.nan
    """The share of training's examples that was hashed."""
    is_coverage_exact: bool = False
    """If not, the length of an epoch is unknown, and the true share may be higher."""
    least_share: float = math.nan
    """The lowest `share` of any other pass of evaluation."""
    obstacle: str = ""
    """Why no validation was compared. It was "unnamed", or one of too "many" passes. Its "inputs"
    are of another kind, its "rows" are no examples, it is one "batch" of training, it is a "blend"
    of the training set and another, it only scores the "training" set, it was trained on "later",
    or it has other "targets"."""
    may_have_time_first: bool = False
    commonest: int = 0
    """How often validation has the shared example that it has most often."""

    @property
    def share(self) -> float:
        return self.shared / self.examples if self.examples else math.nan


@dataclass(frozen=True)
class ScoredWeights:
    """The weights that validation has scored after some step, against the trained ones."""

    step: int = 0
    lag: float = math.nan
    """Their distance from the trained weights, as a share of how far training has moved those."""
    is_copy: bool = False
    """They are a second model's. If not, they were swapped into the model."""
    loss: float = math.nan
    """That second model's."""


@dataclass(frozen=True)
class BadInputs:
    """Where training's inputs hold NaN or Inf."""

    step: int = 0
    """The first step that was seen to have any."""
    examples: int = 0
    """Where the data is arrays: their examples that have any, the first of those, and all."""
    first_example: int = 0
    among: int = 0


@dataclass(frozen=True)
class DataAudit:
    """What has been seen of the data on its way through training."""

    is_seen: bool = False
    batches: Batches = Batches()
    overlap: Overlap = Overlap()
    scored_weights: ScoredWeights = ScoredWeights()
    bad_inputs: BadInputs = BadInputs()


@dataclass(frozen=True)
class NeglectedClass:
    """Of the classes that many examples have, the one that is predicted least for its size."""

    among: int = 0
    label: int = 0
    examples: int = 0
    predictions: int = 0


@dataclass(frozen=True)
class OutputSummary:
    """How one output, its targets and its loss go together."""

    layer: str = ""
    loss_name: str = ""
    expects: str = ""
    """What the loss takes, to judge by its behaviour: "values", "probability", "probabilities",
    "log_probabilities", "sigmoid_logits", "softmax_logits", "several_units", or unknown."""
    gives: str = ""
    """The activation that the output has, by declaration or by its values."""
    is_forgiven: bool = False
    """The framework hands the loss what went into that activation."""
    output_shape: tuple[int, ...] = ()
    """For one example, with the classes last, as `target_shape` is."""
    target_shape: tuple[int, ...] = ()
    outputs: Values = Values()
    targets: Values = Values()
    target_sums: Values = Values()
    """Each example's targets summed over the classes, where there is a target for each."""
    broadcasts: bool = False
    """The loss compares each output with targets that are not its own."""
    is_weighted: bool = False
    """The loop weighs or masks what the loss returns, or the targets carry rewards."""
    goes_negative: bool = False
    loss: float = math.nan
    loss_is_nonfinite: bool = False
    constant_loss: float = math.nan
    """The loss of the best prediction that is the same for every example, such as the mean."""
    reachable_loss: float = math.nan
    """The loss of the targets themselves, clipped to the activation's range."""
    out_of_reach: float = math.nan
    """Under a loss of no known kind, see `losses.out_of_reach`."""
    inference_loss: float = math.nan
    training_mode_loss: float = math.nan
    neglected: NeglectedClass = NeglectedClass()


@dataclass(frozen=True)
class HalfWeights:
    """A layer whose float16 weights are trained by an optimizer that divides by √v + ε."""

    layer: str = ""
    epsilon: float = math.nan


@dataclass(frozen=True)
class ScaledChange:
    """The loop has changed gradients in place while they held the loss scale."""

    layer: str = ""
    """One of the layers that they belong to."""
    scale: float = math.nan
    before: float = math.nan
    after: float = math.nan
    """Their norm before and after the change, with the scale in it."""


@dataclass(frozen=True)
class Brightness:
    """A layer that adds a random number to each image in training."""

    layer: str = ""
    shift: float = math.nan
    """The largest that it adds."""


@dataclass(frozen=True)
class Loop:
    """What a hand-written loop has been seen to do."""

    is_seen: bool = False
    unoptimized: tuple[str, ...] = ()
    """The layers whose parameters get gradients, and which no optimizer holds."""
    unregistered: tuple[str, ...] = ()
    """The unoptimized layers that the model keeps in a plain list or dict. In Keras, fresh
    layers that it calls and does not hold."""
    idle_backwards: int = 0
    """The backward passes so far, if no weight has changed since the first."""
    stale_updates: int = 0
    """Updates after which the gradients were added to, without ever having been cleared."""
    stale_layers: tuple[str, ...] = ()
    """Some of the layers for which that holds, if the gradients of others were cleared."""
    scaled_change: ScaledChange = ScaledChange()
    half_weights: HalfWeights = HalfWeights()
    brightness: Brightness = Brightness()
    target_layer: str = ""
    """A trained layer that gets a gradient through the loss's target."""
    never_trained: bool = False
    """Watching has ended. An optimizer holds the model, which was neither trained nor evaluated."""
    eval_since: int = 0
    """The first step that ran in inference mode."""
    eval_steps: int = 0
    eval_layer: str = ""
    """A layer that would have worked differently in training mode."""
    ranks: int = 1
    ranks_apart: float = math.nan
    """The largest distance of another rank's weights from the first's, as a share of their norm."""
    losses_a_pass: int = 0
    """The most calls of the loss before one backward pass."""
    has_rollouts: bool = False
    """The model acts between its updates, and so has a say in the examples that it trains on."""


@dataclass(frozen=True)
class Recipe:
    """How the run is trained, as far as advice has to know it."""

    trainer: str = ""
    """"transformers" or "lightning", under their callbacks."""
    is_known: bool = False
    """Whether it was seen if the run `clips`."""
    clips: bool = False
    """Gradients are clipped. In a PyTorch loop, any write to them before the update counts."""
    decays_weights: bool = False
    weighs_classes: bool = False
    """A PyTorch loss has a weight for each class. For Keras, see `Stream.is_weighted`."""


@dataclass(frozen=True)
class Task:
    training: Stream = Stream()
    validation: Stream = Stream()
    fits: tuple[OutputSummary, ...] = ()
    loop: Loop = Loop()
    masks: bool = False
    """Some layer knows which entries are padding."""
    layers_left_out: int = 0
    """The layers whose matrix or output `include=` or `exclude=` keeps from being measured."""
    resume: Resume = field(default_factory=Resume)
    recipe: Recipe = Recipe()
    data: DataAudit = DataAudit()
    experiments: Experiments = field(default_factory=Experiments)
    targets: TargetSummary = field(default_factory=TargetSummary)

    def encoded(self) -> str:
        streams = self.training, self.validation
        names = privacy.label_names(
            [{label: share * s.distinct for label, share in s.classes.items()} for s in streams]
        )
        training, validation = (
            dataclasses.replace(s, classes={names[k]: share for k, share in s.classes.items()})
            for s in streams
        )
        task = dataclasses.replace(self, training=training, validation=validation)
        return json.dumps(dataclasses.asdict(task, dict_factory=_known), separators=(",", ":"))


@functools.lru_cache(maxsize=64)
def decoded(text: str) -> Task:
    """Fields of a later release are passed over."""
    return msgspec.convert(json.loads(text or "{}"), Task, strict=False)


def _known(fields: list[tuple[str, object]]) -> dict[str, object]:
    """Rounds to six digits, and leaves out what is unknown, false or empty."""
    return {
        name: float(f"{value:.6g}") if isinstance(value, float) else value
        for name, value in fields
        if (not math.isnan(value) if isinstance(value, float) else value)
    }
