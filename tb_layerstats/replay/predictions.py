"""One output of a model, read as probabilities and as each example's loss."""

import functools
from collections.abc import Callable, Mapping

import keras
import numpy as np

from tb_layerstats.backends.keras.engines.choice import engine
from tb_layerstats.backends.keras.model.arrays import on_host
from tb_layerstats.backends.keras.probe.chunked import ChunkedProbe
from tb_layerstats.backends.keras.probe.examples import Batch
from tb_layerstats.backends.keras.probe.heads import KerasHead
from tb_layerstats.replay.stage import Stage, Unfit, output_name, quoted
from tb_layerstats.stats import Array
from tb_layerstats.stats.labels import are_yes_or_no, is_hinge, row_classes, yes_or_no
from tb_layerstats.task.study import Scored

_TINY = 1e-30


class Predictions:
    def __init__(self, stage: Stage, probe: ChunkedProbe, head: KerasHead) -> None:
        self.probe, self.head, self._stage = probe, head, stage
        batches = self._batches()
        scores = np.concatenate([batch.scores.ravel() for batch in batches])
        self.task = head.task_for(batches[0])
        self.width = batches[0].scores.shape[-1] if batches[0].scores.ndim > 1 else 1
        unbounded = bool((scores < 0).any() or (scores > 1).any())
        self._logits = unbounded if head.logits is None else head.logits
        self._independent = self.task != "multiclass" or self.width == 1
        soft = self._hinge = False
        if self._independent and self.task != "regression":
            targets = np.concatenate([batch.targets.ravel() for batch in batches])
            soft, self._hinge = not are_yes_or_no(targets), is_hinge(targets)
        classes = 2 if self._independent else self.width
        self.classes = 0 if self.task == "regression" or soft else classes
        """The number of classes: 2 for independent labels, and 0 if the targets are not classes."""
        self.labels: np.ndarray | None = None
        """Each example's class, or -1 if unknown. It is None unless each has a single one."""
        if self.classes and (self.width == 1 or not self._independent):
            labels = np.concatenate([self._truth(batch) for batch in batches])
            self.labels = labels if len(labels) == probe.size else None

    def probabilities(self, scores: np.ndarray) -> np.ndarray:
        """Returns a row for each prediction, and a column for each class."""
        rows = scores.reshape(-1, 1 if self._independent else self.width).astype(np.float64)
        if self._independent:
            pair = (np.zeros_like(rows), rows) if self._logits else (1 - rows, rows)
            rows = np.hstack(pair)
        if self._logits:
            rows = np.exp(rows - rows.max(axis=1, keepdims=True))
            rows /= rows.sum(axis=1, keepdims=True)
        return rows

    def classified(self, column: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Returns each prediction's true class, and the probability of that or of `column`."""
        labels, shares = [], []
        for batch in self._batches():
            truth, rows = self._truth(batch), self.probabilities(batch.scores)
            labels.append(truth)
            shares.append(rows[np.arange(len(rows)), truth if column is None else column])
        return np.concatenate(labels), np.concatenate(shares)

    def targets(self) -> np.ndarray | None:
        """Returns a regression's targets, if each example has just one."""
        parts = [np.asarray(self.head.targets(chunk.y)) for chunk in self.probe.chunks()]
        single = all(part.size == len(part) and part.dtype.kind in "biuf" for part in parts)
        return np.concatenate([part.ravel() for part in parts]) if single else None

    @property
    def loss_name(self) -> str:
        if self._compiled_loss() is not None:
            return "Loss"
        return "Cross-entropy" if self.classes else "Squared error"

    def example_losses(self) -> np.ndarray:
        """Returns the losses without sample weights, regularisation or masked positions."""
        batches = self._batches()
        if self._compiled_loss() is None:
            values = [self._usual_loss(batch) for batch in batches]
        else:
            probe, weights = self.probe, self._stage.network.weights()
            arguments = probe.root.module, weights, probe.examples.batches, probe.fixed_size
            make = functools.partial(engine().stateless, self._loss, *arguments)
            with self._stage.shared(self, make, is_trace=True).using() as call:
                values = [on_host(call(chunk)) for chunk in self.probe.chunks()]
        return np.concatenate([self._mean(*pair) for pair in zip(values, batches, strict=True)])

    def _batches(self) -> list[Scored]:
        # A probe without a trace makes its heads anew in every pass.
        index = [head.index for head in self.probe.heads].index(self.head.index)
        return [batches[index] for batches in self.probe.run(lambda *_: None, all_scores=True)]

    def _truth(self, batch: Scored) -> np.ndarray:
        """Returns the class of each row of `probabilities`, or -1 where the row does not count."""
        targets = batch.targets
        if self._independent:
            truth = yes_or_no(targets.ravel(), self._hinge).astype(np.intp)
        elif targets.size == batch.scores.size:
            truth = row_classes(targets.reshape(-1, self.width))
        else:
            truth = targets.ravel().astype(np.intp)
        kept = (truth >= 0) & (truth < self.classes) & (truth != self.head.ignored_class)
        if batch.keep is not None and len(truth) % batch.keep.size == 0:
            kept &= np.repeat(batch.keep.ravel(), len(truth) // batch.keep.size)
        return np.where(kept, truth, -1)

    def _compiled_loss(self) -> Callable[[Array, Array], Array] | None:
        model = self.probe.root.module
        loss = getattr(model, "loss", None)
        if isinstance(loss, Mapping):
            names = [self.head.output.layer.name.rpartition("/")[2]]
            if isinstance(y := self.probe.examples.batches[0].y, Mapping):
                names.append(keras.tree.flatten_with_path(y)[self.head.target_index][0][0])
            if found := [loss[name] for name in names if name in loss]:
                return keras.losses.get(found[-1])
        leaves = keras.tree.flatten(loss)
        return keras.losses.get(leaves[self.head.index if self.head.index < len(leaves) else 0])

    def _loss(self, batch: Batch, _weights: object) -> Array:
        result = self.probe.root.module(batch.x, training=False)
        scores, _ = self.head.tensors(result)
        targets = keras.ops.cast(self.head.targets(batch.y), scores.dtype)
        if len(scores.shape) == 1:  # The loss would take its mean over the examples.
            scores, targets = scores[:, None], keras.ops.reshape(targets, (-1, 1))
        elif len(targets.shape) < len(scores.shape) and scores.shape[-1] == 1:
            targets = targets[..., None]
        loss = self._compiled_loss()
        assert loss is not None
        return (loss.call if isinstance(loss, keras.losses.Loss) else loss)(targets, scores)

    def _usual_loss(self, batch: Scored) -> np.ndarray:
        if not self.classes:
            return (batch.scores - batch.targets.reshape(batch.scores.shape)) ** 2
        truth = self._truth(batch).clip(0)
        shares = self.probabilities(batch.scores)[np.arange(len(truth)), truth]
        return -np.log(np.maximum(shares, _TINY)).reshape(len(batch.scores), -1)

    def _mean(self, values: np.ndarray, batch: Scored) -> np.ndarray:
        """Averages each example's values. One that is masked altogether gets NaN."""
        count = len(batch.scores)
        if values.shape[:1] != (count,):
            raise Unfit("the loss gives one number for a whole batch, not one for each example")
        values = values.reshape(count, -1).astype(np.float64)
        kept = self._truth(batch) >= 0 if self.classes else batch.keep
        if kept is None or values.size % kept.size:
            return values.mean(axis=1)
        kept = np.repeat(kept.ravel(), values.size // kept.size).reshape(values.shape)
        return np.asarray(np.where(kept, values, 0).sum(axis=1) / kept.sum(axis=1))


def all_predictions(stage: Stage) -> list[Predictions]:
    """Returns those of every output that has targets, with the classifiers first."""
    heads = [(probe, head) for probe in stage.required_probes() for head in probe.heads]
    found = stage.shared(Predictions, lambda: [Predictions(stage, *pair) for pair in heads])
    return sorted(found, key=lambda each: not each.classes)


def named_predictions(stage: Stage, name: str) -> list[Predictions]:
    """Returns those of the output layer or model called `name`, or all if it is empty."""
    if not (found := all_predictions(stage)):
        raise Unfit("it needs targets for an output of the model. Pass them as data=(x, y)")
    named = [e for e in found if name in ("", e.probe.root.name, output_name(e.head.output))]
    if not named:
        names = quoted(output_name(each.head.output) for each in found)
        raise Unfit(f"no output with targets is called {name!r}. There are: {names}")
    return named
