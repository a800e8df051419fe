"""What every engine's probe does alike: find a way to run the model, and cut the examples."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Generator, Hashable, Iterator
from typing import Literal, NamedTuple

import keras

from tb_layerstats.backends.keras.model.arrays import leaves, widened
from tb_layerstats.backends.keras.model.intercept import Call, Listener, layer_calls
from tb_layerstats.backends.keras.model.variables import size_of
from tb_layerstats.backends.keras.model.walk import KerasNode, ModelTree
from tb_layerstats.backends.keras.primitives import Nest, Tensor, primitives
from tb_layerstats.backends.keras.private import seed_states
from tb_layerstats.backends.keras.probe import heads, masks
from tb_layerstats.backends.keras.probe.backward import KerasBackward
from tb_layerstats.backends.keras.probe.calls import LayerCalls
from tb_layerstats.backends.keras.probe.draws import Draws
from tb_layerstats.backends.keras.probe.examples import Batch, TensorExamples
from tb_layerstats.backends.keras.probe.scores import ProbeScores
from tb_layerstats.backends.keras.probe.subject import Findings, KerasSubject
from tb_layerstats.backends.keras.sources.calls import noting_calls
from tb_layerstats.core.activations import CHUNK_BYTES
from tb_layerstats.core.calls import Head, Output
from tb_layerstats.core.examples import default_size
from tb_layerstats.core.model import Key, WeightValues
from tb_layerstats.core.options import Options
from tb_layerstats.core.protocols import Consumer
from tb_layerstats.faults import caught
from tb_layerstats.memory import HOST
from tb_layerstats.stats.precision_recall import MAX_CLASSES
from tb_layerstats.stats.reducer import Reducer
from tb_layerstats.stats.slicing import power_of_two_within
from tb_layerstats.task.study import MOST_VALUES, Scored

BATCH_SIZE = 32
"""Stands in where nothing tells the size of training's batches."""
_SEEDS_PER_CHUNK = 4096
_FOR_EXPERIMENTS = 8
"""So many examples give each experiment some of its own."""
_FEW = 4
"""A call for fewer examples is mostly overhead, so their outputs may pass `CHUNK_BYTES`."""
_ALIVE = 128 << 20
"""The most bytes that the outputs of a chunk beyond training's batch size take together."""
_ALIVE_IN_A_BATCH = 512 << 20
"""That limit for a chunk no larger than training's batch, whose step keeps its outputs too."""
_ALIVE_ON_AN_ACCELERATOR = 2 << 30
"""On an accelerator, starting an operation costs more than its work unless chunks are large."""
_MOST_SCORES = 1 << 22
"""How many scores may wait on an accelerator for their transfer to the host."""

Scores = tuple[Tensor, Tensor | None]
"""A head's scores, and their mask."""
Run = Callable[[Batch, int, Consumer], list[Scores]]
"""Given a chunk and its index, it hands over the outputs and returns the heads' tensors."""
HandOver = Callable[[Output, Tensor], None]
Size = Literal["any", "fixed", "as given"]


class Way(NamedTuple):
    """One way to run a model. The probe takes the first that works."""

    size: Size
    engine: Literal["trace", "xla", "eager"]


class ChunkedProbe:
    """Implements `core.protocols.Probe`. Raises if the model cannot run."""

    _backward: type[KerasBackward]

    def __init__(
        self, network: ModelTree, root: KerasNode, examples: TensorExamples, options: Options
    ) -> None:
        self.root, self.options = root, options
        self.examples = examples
        """All the examples that were gathered. `chunks` gives those that are run."""
        self.outputs: list[Output] = []
        self.heads: list[heads.KerasHead] = []
        self.fixed_size: int | None = None
        """The batch size, for a model that takes no other."""
        self._network = network
        self._widths: list[int] = []
        """The values of one example in each output, whether it is selected or not."""
        self._unselected: list[Tensor] = []
        """The size of each output of the latest chunk that is not selected."""
        self._bytes: dict[Key, int] = {}
        self._shares_a_pass = False
        self._first_scores: list[Scores] | None = None
        self._draws = Draws()
        self._own_masks: list[masks.OwnMask] = []
        self.unheld: list[keras.Layer] = []
        """The layers with weights that the model calls, and that nothing observed holds."""
        self._nodes, self._kinds = network.nodes(), examples.kinds()
        self._device = _device_of(self._nodes, network.reducer)
        with caught() as errors:
            for way in self._ways():
                try:
                    self._adopt(way)
                    return
                except Exception as error:
                    errors.append(error)
            if any(not len(leaf.shape) for leaf in leaves(examples.batches[0])):
                raise ValueError("data= yields single values, not batches. Call .batch(n) on it.")
            raise errors[0]

    @functools.cached_property
    def size(self) -> int:
        """The examples that are run: a model with a fixed batch size leaves the remainder out."""
        if self._is_cut_freely:
            return self._chosen.size
        return sum(chunk.size for chunk in self.chunks())

    @property
    def example_bytes(self) -> list[int]:
        return list(self._bytes.values())

    @property
    def wants_more(self) -> bool:
        size = self._chosen.size  # Choosing settles the default size.
        return size < (self.examples.default_sizes or {}).get(self.root.name, math.inf)

    def take_up_new_examples(self) -> bool:
        """Returns False if those that have come since it was made may need another way to run."""
        for name in ("size", "_chosen"):
            vars(self).pop(name, None)
        return self._is_cut_freely and self._kinds == self.examples.kinds()

    def chunks(self) -> Iterator[Batch]:
        return self._chunks(self._chosen, self._chunk_size())

    def targets(self, head: Head | None) -> list[object]:
        return [
            head.targets(c.y) if isinstance(head, heads.KerasHead) else c.y for c in self.chunks()
        ]

    def backward(self, batch_size: int) -> KerasBackward | None:
        model = self.root.module
        if not (isinstance(model, keras.Model) and model.trainable_weights):
            return None
        size = self.fixed_size or batch_size or self.examples.batch_size or BATCH_SIZE
        return self._backward(self._network, model, self.examples, size)

    def run(
        self, consume: Consumer, values: WeightValues | None = None, all_scores: bool = False
    ) -> Generator[list[Scored], None, None]:
        """Scores on an accelerator wait for the last chunk, so that one transfer brings all."""
        scores = ProbeScores(self._network.reducer, self.size, all_scores)
        held: list[list[Callable[[], Scored]]] = []
        with self._using(values) as run:
            for index, chunk in enumerate(self.chunks()):
                pairs = zip(self._noted(run(chunk, index, consume)), self.heads, strict=False)
                held.append([scores.ask(head, chunk, *tensors) for tensors, head in pairs])
                if not 0 < scores.asked < _MOST_SCORES:
                    yield from ([fetch() for fetch in each] for each in held)
                    held, scores.asked = [], 0
        yield from ([fetch() for fetch in each] for each in held)

    def first_scores(self, values: WeightValues) -> list[Scored]:
        with contextlib.closing(self.run(lambda *_: None, values)) as chunks:
            return next(chunks, []) if self.heads else []

    def expect_round(self, number: int | None) -> None:
        self._shares_a_pass = number is not None and self._way.engine == "xla"
        self._first_scores = None

    def subject(self, number: int, values: WeightValues | None) -> KerasSubject:
        """A compiled probe gets a chunk of its usual size, so that it is not compiled again."""
        size, scores, self._first_scores = self._chunk_size(), self._first_scores, None
        if self._way.engine != "xla":
            size = min(max(size, min(self._training_size(), 2)), _FOR_EXPERIMENTS)
        count = number + 1 if scores is None else 1
        chunks = list(itertools.islice(self._chunks(self._chosen, size), count))
        chunk = max(reversed(chunks), key=lambda each: each.size)
        nodes = [self.root, *(node for node in self._nodes if node is not self.root)]
        found = self.outputs, self.heads, self._draws, self._own_masks
        known = Findings(nodes, *found, self._device is not HOST, scores)
        using = functools.partial(self._using, values)
        return KerasSubject(using, known, self.examples.batches, chunk)

    @functools.cached_property
    def _chosen(self) -> TensorExamples:
        """The examples are chosen at the first measurement, when training's batch size is known."""
        examples, sizes = self.examples, self.examples.default_sizes
        if self.options.probe_size or sizes is None:
            return examples
        by_rule = default_size(self._widths, examples.batch_size, heads.classes(self.heads))
        size = sizes.setdefault(self.root.name, by_rule)
        if size >= examples.size:
            return examples
        if self._is_cut_freely:
            return examples.subset(size)
        whole = list(self._chunks(examples, examples.size))
        places = examples.pick(math.ceil(size / whole[0].size), len(whole))
        return TensorExamples.of(whole[place] for place in places)

    @property
    def _is_cut_freely(self) -> bool:
        return self._way.size == "any" and self.examples.has_rows

    def _noted(self, scores: list[Scores]) -> list[Scores]:
        """The first chunk's scores serve as the experiments' unchanged pass, if they are few."""
        shares, self._shares_a_pass = self._shares_a_pass, False
        if shares and 0 < sum(math.prod(each.shape) for each, _ in scores) <= MOST_VALUES:
            self._first_scores = scores
        return scores

    def _using(self, values: WeightValues | None) -> contextlib.AbstractContextManager[Run]:
        raise NotImplementedError

    def _ways(self) -> list[Way]:
        return [Way(size, "eager") for size in self._sizes()]

    def _adopt(self, way: Way) -> None:
        """Finds the outputs, the heads and their sizes, or raises if the model does not run so."""
        self._way, self._bytes = way, {}
        self.fixed_size = self._own_size() if way.size == "fixed" else None
        found: dict[Output, tuple[int, int]] = {}

        def note(output: Output, value: Tensor, _examples: int) -> None:
            found[output] = math.prod(value.shape), 8 if "64" in str(value.dtype) else 4

        examples = self._try(note)
        counts = [count for output, (count, _) in found.items() if not output.is_attention]
        self._widths = [count // examples for count in (*counts, *map(int, self._unselected))]
        self._bytes = {out.same_as: math.prod(size) // examples for out, size in found.items()}

    def _try(self, consume: Consumer, most: int = 2) -> int:
        """Shows `consume` the outputs of a few examples, and returns how many those were."""
        with self._using(None) as run:
            run(chunk := self._first_chunk(most), 0, consume)
        return chunk.size

    def _chunk_size(self) -> int:
        """A chunk passes training's batch size only where no layer has positions, since attention
        and convolutions make far larger tensors than their outputs."""
        is_flat = self.outputs and all(len(output.shape) < 2 for output in self.outputs)
        most = self.examples.size if is_flat else self._training_size() or BATCH_SIZE
        return self._fitting(most, max(sum(self.example_bytes), 4 * sum(self._widths)))

    def _inputs(self, batch: Batch) -> object:
        return batch.x

    def _forward(self, x: Nest, index: Tensor, hand_over: HandOver) -> list[Scores]:
        """Runs or traces the chunk of this index. Call it in a stateless scope.

        An index of −1 or −2 is the first chunk's, with that variant of `masks.refilled`.
        """
        for state in seed_states(self.root.module):  # Each chunk gets its own random numbers.
            offset = keras.ops.convert_to_tensor([0, _SEEDS_PER_CHUNK], state.dtype)
            number = keras.ops.cast(keras.ops.maximum(index, 0), state.dtype)
            state.assign(state.value + offset * number)
        log, selection = LayerCalls(self._nodes), self._network.selection
        self._draws, self._own_masks = Draws(), []
        draws, own_masks = self._draws, self._own_masks
        is_eager = isinstance(index, int)
        handed: set[Key] = set()
        others: dict[Key, Tensor] = {}

        def listener(call: Call) -> Nest:
            masked = len(own_masks)
            with self._before_layer(log), draws.inside(log.name_of(call.owner)):
                result = log.run(call, selection)
            is_new = len(own_masks) == masked and log.is_at_top()
            if is_new and (own := masks.own_mask(call, result)):
                own_masks.append(own)
                result = masks.refilled(call, result, max(-index, 0) if is_eager else -index)
            for output, tensor in log.visit(call.owner, result):
                if output.same_as not in handed and selection.selects(*output.key):
                    handed.add(output.same_as)
                    hand_over(output, widened(primitives().values_of(tensor)))
                elif output.same_as not in handed and not output.is_attention:
                    others[output.same_as] = primitives().size_of(tensor)
            return result

        with draws.listening():
            scores = self._pass(x, log, listener)
        self.outputs = log.outputs
        self._unselected = [size for key, size in others.items() if key not in handed]
        return scores

    def _before_layer(self, log: LayerCalls) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def _pass(self, x: object, log: LayerCalls, listener: Listener) -> list[Scores]:
        """Runs the model with `listener` around each layer, and returns each head's scores."""
        model = self.root.module
        held, self.unheld = {id(node.module) for node in self._nodes}, []

        def noting(call: Call) -> Nest:
            if id(layer := call.owner) not in held and layer.trainable_weights:
                held.add(id(layer))
                self.unheld.append(layer)
            return listener(call)

        with layer_calls(noting), self._noting_lines():
            if isinstance(model, keras.Layer):
                result = model(x, training=False)
            else:
                result = listener(Call(model, "__call__", (), {}, lambda: model(x)))
        self.heads = heads.find(model, self.examples.batches[0].y, result, log, self.options.task)
        return [head.tensors(result) for head in self.heads]

    def _noting_lines(self) -> contextlib.AbstractContextManager[None]:
        """Only until a pass has gone through, as an eager probe makes many."""
        return contextlib.nullcontext() if self.outputs else noting_calls()

    def _fitting(self, most: int, alive: int) -> int:
        """A chunk's size, up to `most`, if an example's outputs take `alive` bytes at a time.

        Up to training's batch size, a chunk takes memory that the step has just given back.
        """
        alive, memory = max(alive, 1), self._network.reducer.memory
        if self._device is HOST:
            room = memory.budget(HOST, 1 / 2)  # What is free there is seldom handed back.
            in_a_batch = min(self._training_size(), _ALIVE_IN_A_BATCH // alive)
            on_the_host = self.example_bytes
        else:
            room = memory.room(self._device) // 2
            # Training may hold its outputs in half as many bits.
            in_a_batch = min(self._training_size() // 2, _ALIVE_ON_AN_ACCELERATOR // alive)
            ranked = (head for head in self.heads if head.width <= MAX_CLASSES)
            on_the_host = [self._bytes.get(head.output.same_as, 0) for head in ranked]
        together = max(in_a_batch, min(power_of_two_within(max(room, 1)), _ALIVE) // alive)
        largest = max([1, *on_the_host])
        in_cache = max(CHUNK_BYTES // largest, min(_FEW * CHUNK_BYTES // largest, _FEW))
        return max(min(most, together, in_cache), 1)

    def _sizes(self) -> list[Size]:
        """The batch sizes that may suit the model and the examples, with the best first."""
        sizes: list[Size] = ["any", "fixed", "as given"]
        return sizes[2 if not self.examples.has_rows else bool(_fixed_batch_size(self._nodes)) :]

    def _chunks(self, examples: TensorExamples, size: int) -> Iterator[Batch]:
        if self._way.size == "as given":
            return iter(examples.batches)
        chunks = examples.chunks(self.fixed_size or size)
        return (chunk for chunk in chunks if self.fixed_size in (None, chunk.size))

    def _first_chunk(self, most: int) -> Batch:
        for chunk in self._chunks(self.examples, min(self._chunk_size(), most)):
            return chunk
        size = self._own_size()
        raise ValueError(f"the model takes batches of {size}, and the probe holds fewer")

    def _own_size(self) -> int:
        return _fixed_batch_size(self._nodes) or self._training_size() or BATCH_SIZE

    def _training_size(self) -> int:
        """The examples that one device takes in a step, or 0 if that is unknown."""
        strategy = getattr(self._nodes[0].module, "distribute_strategy", None)
        return math.ceil(self.examples.batch_size / getattr(strategy, "num_replicas_in_sync", 1))


def _device_of(nodes: list[KerasNode], reducer: Reducer) -> Hashable:
    """The smallest kernel or bias tells, as reading a weight on a CPU may copy it."""
    weights = [weight for node in nodes for weight in node.weights]
    weights = [weight for weight in weights if weight.variable.trainable] or weights
    smallest = min(weights, key=lambda weight: size_of(weight.variable), default=None)
    return HOST if smallest is None else reducer.device_of(smallest.read())


def _fixed_batch_size(nodes: list[KerasNode]) -> int | None:
    for layer in (node.module for node in nodes):
        if isinstance(layer, keras.layers.RNN) and layer.stateful and layer.states:
            return int(keras.tree.flatten(layer.states)[0].shape[0])
    return None
