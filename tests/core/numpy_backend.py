"""A whole back end in NumPy: a small classifier with a tap, a probe and a loop.

It shows what a framework has to supply, and lets the core be tested without one.
"""

import contextlib
from dataclasses import dataclass, field

import numpy as np

from tb_layerstats.backends.steps import Part, Rows, RowSteps
from tb_layerstats.backends.window import Arithmetic, GradientWindow, Update
from tb_layerstats.core.calls import CallLog, Head
from tb_layerstats.core.examples import Examples
from tb_layerstats.core.instrument import Instrument
from tb_layerstats.core.options import Options
from tb_layerstats.core.resume import TrainingState
from tb_layerstats.core.tap import Gradients, Mode
from tb_layerstats.core.training import LoopTraits, TrainingRun
from tb_layerstats.faults import Faults
from tb_layerstats.stats.reducer import Reducer
from tb_layerstats.storage.event_writer import EventWriter
from tb_layerstats.storage.record import Layer, Tensor
from tb_layerstats.task.experiments.subject import Pass
from tb_layerstats.task.sources import SourceNotes
from tb_layerstats.task.study import Objective, Scored, TaskStudy
from tb_layerstats.task.summary import Loop, Recipe

FEATURES, UNITS, CLASSES, BATCH = 4, 16, 3, 16


def batch(seed, size=BATCH):
    """The class is the largest of the first features."""
    x = np.random.default_rng(seed).normal(size=(size, FEATURES))
    return x, x[:, :CLASSES].argmax(axis=1)


def log_softmax(logits):
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def cross_entropy(logits, labels):
    return float(-log_softmax(logits)[np.arange(len(labels)), labels].mean())


class Model:
    """A layer of ReLUs and a linear one, trained by plain SGD. Step n trains on `batch(n)`."""

    def __init__(self, seed=0, rate=0.1):
        rng = np.random.default_rng(seed)
        self.rate, self.updates = rate, 0
        self.weights = {
            ("hidden", "kernel"): rng.normal(0, 0.5, (FEATURES, UNITS)),
            ("hidden", "bias"): np.zeros(UNITS),
            ("out", "kernel"): rng.normal(0, 0.3, (UNITS, CLASSES)),
        }

    def forward(self, x, weights=None):
        first, bias, second = weights or self.weights.values()
        hidden = np.maximum(x @ first + bias, 0)
        return hidden, hidden @ second

    def loss_and_gradients(self, x, y):
        hidden, logits = self.forward(x)
        error = (np.exp(log_softmax(logits)) - np.eye(CLASSES)[y]) / len(y)
        back = error @ self.weights["out", "kernel"].T * (hidden > 0)
        return cross_entropy(logits, y), [x.T @ back, back.sum(axis=0), hidden.T @ error]

    def step(self, tap=None):
        self.updates += 1
        loss, gradients = self.loss_and_gradients(*batch(self.updates))
        if tap:
            tap.observe(loss, gradients)
        for weight, gradient in zip(self.weights.values(), gradients, strict=True):
            weight -= self.rate * gradient
        return loss, gradients


@dataclass
class Weight:
    model: Model
    layer: str
    name: str
    key: int

    def describe(self):
        purpose = "bias" if self.name == "bias" else "matrix"
        return Tensor(self.layer, self.name, "weight", self.read().shape, True, purpose=purpose)

    def read(self, values=None):
        return self.model.weights[self.layer, self.name] if values is None else values[self.key]

    def keep(self):
        return self.read().copy()

    def origin(self, moments, values):
        return ""


@dataclass
class Node:
    name: str
    parent: "Node | None" = None
    activation: str = ""
    looped = False

    def describe(self):
        return Layer(self.name, "Dense" if self.parent else "Model", self.activation)

    def unit_axis(self, rank):
        return -1


class ArrayExamples(Examples):
    def __init__(self, data, wanted, memory):
        super().__init__(wanted, memory)
        count = self.admit(len(data[0]), data[0].nbytes)
        self.x, self.y = (array[:count] for array in data)

    def count_in(self, sample):
        sample.add_inputs([self.x])
        sample.add_targets(self.y)


class Probe:
    wants_more = True

    def __init__(self, model, layers, examples):
        self._model, self._examples, self.size = model, examples, examples.size
        log, results = CallLog(), model.forward(examples.x)
        for node, result in zip(layers, results, strict=True):
            log.add(node, [("output", result)], is_container=False)
        log.mark_results(results[-1:])
        self.outputs = log.outputs
        self.heads = [Head(log.outputs[-1], "multiclass", True, None, False)]

    def targets(self, head):
        return [self._examples.y]

    def run(self, consume, values=None):
        results = self._model.forward(self._examples.x, values and values.values())
        for output, result in zip(self.outputs, results, strict=True):
            consume(output, result, self.size)
        yield [Scored(self._examples.y, results[-1], None)]

    def first_scores(self, values):
        return next(self.run(lambda *_: None, values))

    def backward(self, batch_size):
        return None

    def expect_round(self, number):
        pass

    def subject(self, number, values):
        return Subject(self._model, self._examples.x[:BATCH], values and list(values.values()))


class Subject:
    targets = next_positions = shapes = ()
    batch_axes, layers = [0], 2
    is_weighted = is_told_to_train = refills = False

    def __init__(self, model, x, weights):
        self.inputs, self._model, self._weights = [x], model, weights

    def run(self, edits=(), refill=0, observe=None):
        x = self.inputs[0].copy()
        for edit in edits:
            x[edit.row] = edit.values
        results = self._model.forward(x, self._weights)
        for place, name in enumerate(("hidden", "out") if observe else ()):
            observe(place, name, results[place])
        return Pass(results[-1], "out")

    def constants(self):
        return []

    def draws_noise(self):
        return False


class Task:
    copy = read = staticmethod(np.array)

    def objectives(self, probe, scored, step):
        return [Objective("out", "cross_entropy", cross_entropy, "", each, 0) for each in scored]

    def target_batches(self, *_):
        return [], False

    def has_modes(self):
        return False

    def loop(self, step):
        return Loop()

    def masks(self):
        return False


class Network:
    framework = "numpy"
    own_random_streams = contextlib.nullcontext
    read_examples = ArrayExamples
    writer = EventWriter
    task = Task

    def __init__(self, model, selection):
        self.reducer, self.selection, self._model = Reducer(), selection, model
        self.sources, root = SourceNotes(), Node("model")
        self._nodes = [root, Node("hidden", root, "relu"), Node("out", root)]

    def nodes(self):
        return self._nodes

    def weights(self):
        return [Weight(self._model, *name, key) for key, name in enumerate(self._model.weights)]

    def notes(self):
        return []

    def is_built(self):
        return True

    def is_chief(self):
        return True

    def probe_roots(self):
        return self._nodes[:1]

    def probe(self, root, examples, options):
        return Probe(self._model, self._nodes[1:], examples)


class Arrived:
    """A transfer of arrays that were on the host all along."""

    def __init__(self, arrays):
        self._arrays = arrays

    def is_done(self):
        return True

    def result(self):
        return list(self._arrays)


_ARITHMETIC = Arithmetic(
    unscaled=None,
    copied=lambda arrays: [array.copy() for array in arrays],
    added=lambda totals, arrays: [a + b for a, b in zip(totals, arrays, strict=True)],
    chosen=None,
    unstacked=None,
)


class Tap:
    def __init__(self, model, trace):
        self.mode, self.steps = Mode.CLOSED, RowSteps(Arrived) if trace else None
        self.open_steps = 0
        """How many steps had a window open."""
        self._model, self._keys = model, tuple(range(len(model.weights)))
        self._window = self._blamed = None

    def observe(self, loss, gradients):
        squares = np.array([np.sum(gradient**2) for gradient in gradients])
        if self.steps:
            row = np.r_[loss, self._model.rate, squares]
            self.steps.add(Rows(True, (Part(self._keys, 0, False),), row))
        if not np.isfinite(squares).all():
            self._blamed = self._blamed or list(self._model.weights)[np.isfinite(squares).argmin()]
        if self.mode != Mode.CLOSED:
            self.open_steps += 1
            before = {(k,): w.copy() for k, w in enumerate(self._model.weights.values())}
            kept = {(key,): gradient for key, gradient in enumerate(gradients)}
            self._window.add(Update(self._keys, squares, kept, before))

    def begin(self, faults, on_sight):
        self.mode = Mode.CLOSED

    def set_mode(self, mode, restart=False):
        if restart or self.mode == Mode.CLOSED:
            self._window = GradientWindow(_ARITHMETIC, Arrived)
        self.mode = mode
        return True

    def collect(self, steps):
        return Gradients(steps, self._window.collect() if steps else {})

    def learning_rates(self):
        return dict.fromkeys(self._keys, self._model.rate)

    def optimizer_steps(self):
        return self._model.updates

    def optimizer_names(self):
        return {"SGD"}

    def recipe(self):
        return Recipe()

    def first_nonfinite(self):
        return self._blamed

    def end(self):
        self._window = None


class Observed:
    """A model with a `TrainingRun`, for tests that send the events themselves."""

    def __init__(self, model, log_dir, traits=None, told=None, data=None, limit=None, **options):
        options, faults = Options(**options), Faults()
        network = Network(model, options.selection)
        instrument = Instrument(network, options, faults)
        if data:
            instrument.probes.read(data, BATCH)
        self.model, self.tap = model, Tap(model, options.trace)
        self.writer = network.writer(str(log_dir), faults)
        study = TaskStudy(network.task())
        for x, y in map(batch, range(1, 9)):
            study.training.add_inputs([x])
            study.training.add_targets(y)
        self.run = TrainingRun(
            instrument, self.tap, study, self.writer, str(log_dir), traits, told, limit
        )
        self.run.batch_size = BATCH

    def steps(self, count):
        for _ in range(count):
            loss, _ = self.model.step(self.tap)
            self.run.on_steps_end(1, {"loss": loss})

    def close(self, interrupted=False):
        self.run.on_train_end(interrupted)
        self.writer.close()
        self.run.report()


@dataclass
class Trainer:
    """A loop like Keras's: it tells of beginnings, runs steps in groups, and has callbacks."""

    announces_lengths: bool = True
    after_step: dict = field(default_factory=dict)
    """Functions of the model, by the step that they follow."""
    after_epoch: object = None

    def fit(self, model, log_dir, lengths, state=None, **options):
        traits = LoopTraits(tells_of_beginnings=True, has_callbacks=True)
        observed = Observed(model, log_dir, traits, **options)
        run, length = observed.run, lengths[0] * self.announces_lengths
        run.on_train_begin(state or TrainingState(epoch_length=length, epochs_left=len(lengths)))
        for epoch, left in enumerate(lengths):
            if epoch:
                run.on_epoch_begin()
            while left:
                count = min(run.on_steps_begin(), left, 8)
                for _ in range(count):
                    loss, _ = model.step(observed.tap)
                    self.after_step.get(model.updates, lambda _: None)(model)
                run.on_steps_end(count, {"loss": loss})
                left -= count
            run.on_data_end()
            if self.after_epoch:
                self.after_epoch(model)
            run.on_epoch_end({"epoch": epoch})
        observed.close()
        return observed
