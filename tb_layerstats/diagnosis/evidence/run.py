"""A run, or one model's share of it, in the form that the rules ask about."""

import functools
from collections.abc import Iterable, Sequence

import numpy as np

from tb_layerstats.diagnosis.evidence.numbers import known, largest, number
from tb_layerstats.diagnosis.evidence.progress import Progress
from tb_layerstats.storage.history import History
from tb_layerstats.storage.record import STOPPED, Layer
from tb_layerstats.task.sources import Sources, decoded

LASTING = 3  # Trouble in training counts once so many measurements in a row show it.
LOSS_STANDS = 0.9  # A loss that keeps more of its first value than this has not really fallen.
SETTLING_STEPS = 100  # Until then, updates and gradients tell of the start more than of training.
RECTIFIERS = ("relu", "relu6")


class RunView:
    """`activations`, `weights`, `kernels` and `biases` are rows of the history, in forward order.

    Only trainable variables are among them. Most rules look at the kernels alone, because biases
    and scales often start at 0 or get no gradient by symmetry.
    """

    def __init__(self, history: History, is_live: bool = False, rows: Sequence[int] = ()) -> None:
        """`rows` are those of one model. Without them, this is the whole run."""
        self.history, self.is_stopped = history, STOPPED in history.notes
        self.is_live = is_live = is_live or self.is_stopped
        """More steps would follow, also if `--steps` has stopped it, so it may yet come right."""
        self.tensors = tensors = history.tensors
        self.is_whole = not rows
        rows = rows or range(len(tensors))
        self.steps = history.steps
        self.length = int(self.steps[-1] - self.steps[0])
        self.layers = {layer.name: layer for layer in history.layers}
        self.activations = [i for i in rows if tensors[i].role == "activation"]
        self.outputs = [i for i in self.activations if tensors[i].is_output]
        self.weights = [i for i in rows if tensors[i].role == "weight" and tensors[i].trainable]
        self.kernels = [i for i in self.weights if tensors[i].is_kernel]
        self.biases = [i for i in self.weights if tensors[i].purpose == "bias"]
        self.untrained = self.steps[-1] == 0 and not is_live

    @property
    def sources(self) -> Sources:
        return decoded(self.history.records[-1].layout.sources)

    @functools.cached_property
    def models(self) -> list["RunView"]:
        """Where a run has several, its layers are named "key/layer", and the first new key after
        a model's output starts the next model."""
        groups: list[list[int]] = [[]]
        key, ended = "", False
        keyed = all("/" in tensor.layer for tensor in self.tensors if tensor.role == "weight")
        for row, tensor in enumerate(self.tensors):
            if tensor.role == "run":
                continue
            own = tensor.layer.partition("/")[0]
            if keyed and ended and own != key:
                groups.append([])
                ended = False
            groups[-1].append(row)
            key, ended = own, ended or tensor.is_output
        if len(groups) == 1:
            return [self]
        return [RunView(self.history, self.is_live, rows) for rows in groups]

    @functools.cached_property
    def progress(self) -> Progress:
        return Progress(self.history, self.overall("logs/loss"), self.from_scratch, self.is_live)

    def values(self, statistic: str, rows: int | list[int] | slice = slice(None)) -> np.ndarray:
        """Rules read numbers only here, so that none takes a user's statistic for a built-in."""
        return self.history.built_in(statistic)[rows]

    def overall(self, statistic: str) -> np.ndarray:
        """The values of a statistic that describes the whole run, such as the loss."""
        rows = [i for i, tensor in enumerate(self.tensors) if tensor.role == "run"]
        return largest(self.values(statistic, rows))

    def name(self, row: int) -> str:
        return self.tensors[row].layer

    def label(self, layer: int | str) -> str:
        """What evidence and advice call the layer of this row or name: "7 (Softmax)"."""
        name = layer if isinstance(layer, str) else self.name(layer)
        return self.layers.get(name, Layer(name)).label

    def layer(self, row: int) -> Layer:
        return self.layers.get(self.name(row)) or Layer(self.name(row))

    def row_of(self, layer: str) -> int | None:
        """The row of the layer's kernel, or else of another of its variables."""
        return next((row for row in self.kernels + self.weights if self.name(row) == layer), None)

    def output_of(self, layer: str) -> int | None:
        return next((row for row in self.activations if self.name(row) == layer), None)

    def is_inside(self, inner: int, outer: int) -> bool:
        """A layer is listed before those inside it, although its output comes after theirs."""
        return self.name(inner).startswith(f"{self.name(outer)}/")

    def follows_a_kernel(self, row: int) -> bool:
        """Whether any layer up to this output learns."""
        return any(row > kernel or self.is_inside(kernel, row) for kernel in self.kernels[:1])

    @property
    def dense_kernels(self) -> list[int]:
        """All but embedding tables, whose unused rows distort any statistic of the whole."""
        return [row for row in self.kernels if self.tensors[row].purpose != "embedding"]

    @functools.cached_property
    def attention(self) -> list[int]:
        """The outputs of the layers whose attention was measured."""
        has_logits = ~np.isnan(self.values("attention_max_logit")).all(axis=1)
        return [row for row in self.activations if has_logits[row]]

    def first_sizes(self, rows: int | list[int]) -> np.ndarray:
        """The root mean square of these outputs in the first measurement."""
        mean, std = (self.values(f"activation_{s}", rows)[..., 0] for s in ("mean", "std"))
        return np.hypot(mean, std)

    def signal(self) -> tuple[list[int], np.ndarray]:
        """The outputs between a fresh model's first and last kernel, and their starting size."""
        rows = [i for i in self.activations if self.follows_a_kernel(i) and i < self.kernels[-1]]
        if not self.from_scratch or self.has_batch_norm:
            rows = []
        return rows, self.first_sizes(rows)

    def pull(self, rows: list[int]) -> np.ndarray:
        """‖g‖·‖W‖, which bounds the change in loss for a relative change of W.

        Unlike ‖g‖, it stays the same if one layer is scaled up and the next one down.
        """
        return self.values("grad_norm", rows) * self.values("weight_norm", rows)

    @property
    def starts_switched_off(self) -> bool:
        """Whether some kernel, scale or gate is all zeros in the first measurement."""
        rows = list(set(self.weights) - set(self.biases))
        return bool((self.values("weight_norm", rows)[:, 0] == 0).any())

    @property
    def is_still_switched_off(self) -> bool:
        """A kernel or scale of zeros holds back all gradient before it, until the first step."""
        return bool(self.untrained and self.starts_switched_off)

    @functools.cached_property
    def has_batch_norm(self) -> bool:
        """The probe runs such a layer on its moving statistics, which lag behind early on."""
        return any(self.layer(row).family == "batch_norm" for row in self.activations)

    @functools.cached_property
    def from_scratch(self) -> bool:
        """Whether the run starts at step 0, and most variables that state an origin are fresh."""
        # A layer that is built only after the first measurement is new too.
        stated = {self.tensors[row].key: "fresh" for row in self.biases}
        stated |= {tensor.key: tensor.origin for tensor in self.history.records[0].layout.tensors}
        origins = [stated.get(self.tensors[row].key) for row in self.weights]
        return bool(self.steps[0] == 0 and origins.count("trained") < (origins.count("fresh") or 1))

    def not_in_an_optimizer(self, origin: str) -> list[int]:
        """The layers that get gradients but stand still, and were "fresh" or "trained" at first."""
        trained = {t.layer for t in self.history.records[0].layout.tensors if t.origin == "trained"}
        names = [
            n for n in self.progress.task.loop.unoptimized if (n in trained) == (origin != "fresh")
        ]
        rows = [row for row in map(self.row_of, names) if row is not None]
        return [row for row in rows if len(set(known(self.values("weight_norm", row))[-2:])) == 1]

    def since(self, holds: np.ndarray, values: np.ndarray) -> int | None:
        """The record from which a condition holds to the end, if that is long enough.

        Records in which `values` is absent neither count nor interrupt. Before training there is
        only one record, and it is enough. Two do if they span a third of a finished run.
        """
        measured = np.flatnonzero(~np.isnan(values))
        breaks = np.flatnonzero(~holds[measured])
        streak = measured[breaks[-1] + 1 :] if len(breaks) else measured
        is_long = len(streak) and np.ptp(self.steps[streak]) >= max(SETTLING_STEPS, self.length / 3)
        is_lasting = is_long and not self.is_live
        is_lasting = is_lasting or len(streak) >= (1 if self.untrained else LASTING)
        return int(streak[0]) if is_lasting else None

    def step_after_measurement_before(self, step: int) -> int:
        """What a measurement is the first to show may have begun as early as this."""
        return int(self.steps[self.steps < step].max(initial=-1)) + 1

    @functools.cached_property
    def loss_left(self) -> float:
        """The last logged loss as a share of the first. It is NaN if a loss can be negative, or
        stands on data that changes, where that shows nothing."""
        loss = known(self.overall("logs/loss"))
        left = float(loss[-1] / loss[0]) if len(loss) > 1 and loss.min() >= 0 else np.nan
        return np.nan if left > LOSS_STANDS and self.progress.data_moves else left

    def learning_rates(self, row: int) -> np.ndarray:
        own = self.values("learning_rate", row)
        return np.where(np.isnan(own), self.overall("learning_rate"), own)

    def is_warming_up(self, row: int) -> bool:
        rates = known(self.learning_rates(row))
        return bool(len(rates) > 1 and rates[-1] > rates[-2])

    @functools.cached_property
    def rates(self) -> np.ndarray:
        """The learning rate of each step, or without a trace that of each measurement."""
        traced = known(self.history.trace.rows["learning_rate"].astype(np.float64))
        return traced if len(traced) else known(largest(self.values("learning_rate")))

    def words(self, *, keras: str, torch: str, transformers: str = "", lightning: str = "") -> str:
        """Of a piece of advice that is written for each framework, the one for this run. A trainer
        for which none is written gets that for `torch`."""
        if self.history.framework != "torch":
            return keras
        trainers = {"transformers": transformers, "lightning": lightning}
        return trainers.get(self.progress.task.recipe.trainer) or torch

    def highest_rate(self, row: int | None = None) -> float:
        return float(np.fmax.reduce(self._rates_of(row), initial=np.nan))

    def _rates_of(self, row: int | None) -> np.ndarray:
        has_own = row is not None and len(known(self.values("learning_rate", row)))
        return known(self.learning_rates(row or 0)) if has_own else self.rates

    def the_rate(self, row: int | None = None) -> str:
        """Words for the learning rate, where it is set, and the value that the user has set: under
        a schedule that is the highest. With a `row`, it is that variable's."""
        words = self.words(
            keras="the learning rate",
            torch="the learning rate",
            transformers="learning_rate= in TrainingArguments",
            lightning="the learning rate in configure_optimizers()",
        )
        if not len(rates := self._rates_of(row)):
            return words
        return f"{words} ({'now' if np.ptp(rates) == 0 else 'at most'} {number(rates.max())})"

    @functools.cached_property
    def has_epochs(self) -> bool:
        """Until a second one begins, a batch's number is that of its step."""
        return bool(self.history.trace.rows["epoch"].any() or self.history.epochs[-1] > 1)

    def batch_of(self, step: int) -> str:
        """Words for the batch that a step has trained on."""
        rows = self.history.trace.rows[self.history.trace.steps == step]
        if not (len(rows) and self.has_epochs):
            return f"the batch of step {step:,}"
        return f"batch {rows['batch'][0]:,} of epoch {rows['epoch'][0] + 1:,}"

    def step_with_batch(self, step: int) -> str:
        """Words for a step, with its place in its epoch if the run has epochs."""
        is_placed = self.has_epochs and step in self.history.trace.steps
        return f"step {step:,}" + f" ({self.batch_of(step)})" * is_placed

    def likewise(self, row: int, others: Iterable[int]) -> str:
        """A sentence on the further layers that show the same as `row`."""
        names = [n for n in dict.fromkeys(map(self.label, others)) if n != self.label(row)]
        if len(names) > 3:
            names[2:] = [f"{len(names) - 2} more layers"]
        listed = " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
        return f" The same holds for {listed}." if names else ""
