"""Looks into traces, to tell whether they can be replaced and what running them takes."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import TypeAlias

import tensorflow as tf

from tb_layerstats.backends.keras.primitives.tensorflow import SCOPE
from tb_layerstats.backends.keras.private import tf_functions
from tb_layerstats.backends.keras.tf_interop.private import traces_of

Trace: TypeAlias = tf.types.experimental.ConcreteFunction
_WRITES = ("Assign", "ResourceApply", "ResourceSparseApply", "ResourceScatter")
_LASTING = re.compile(r"(Eager)?PyFunc$|Iterator|Queue|WriteFile|LookupTable(Insert|Remove|Import)")
_OPAQUE = ("While", "If", "Case", "PartitionedCall")


def traces(function: Callable) -> list[Trace]:
    return [trace for inner in tf_functions(function) for trace in traces_of(inner)]


def has_seeded_stream(trace: Trace) -> bool:
    """Such an op keeps its place in its stream inside the trace, so a new trace starts over."""
    return any(
        "seed2" in node.attr
        and (node.attr["seed"].i or node.attr["seed2"].i)
        and not ("dropout" in node.attr and node.attr["dropout"].f == 0)  # This is cuDNN's RNN.
        for node in _nodes(trace.graph)
    )


def writes_summaries(function: Callable) -> bool:
    nodes = (node for trace in traces(function) for node in _nodes(trace.graph))
    return any(node.op.startswith("Write") and node.op.endswith("Summary") for node in nodes)


def calls_python(trace: Trace) -> bool:
    return any("PyFunc" in node.op for node in _nodes(trace.graph))


def lasting_effect(graph: tf.Graph) -> str | None:
    """An op that changes something which cannot be put back as a variable can."""
    return next((node.op for node in _nodes(graph) if _LASTING.match(node.op)), None)


def largest_per_example(trace: Trace, longest: int) -> int | None:
    """Estimates the bytes of the largest tensor, such as attention's scores, for one example.

    An axis of unknown size counts as `longest`. It is None if a loop or a call hides tensors.
    """
    largest = 1
    for op in trace.graph.get_operations():
        if op.type.endswith(_OPAQUE):
            return None
        for tensor in (each for each in op.outputs if each.dtype.is_floating):
            if tensor.shape.rank is None:
                return None
            if None in (shape := tensor.shape.as_list()):
                shape.remove(None)
                values = math.prod(longest if size is None else size for size in shape)
                largest = max(largest, tensor.dtype.size * values)
    return largest


def obstacle_to_retracing(function: Callable, make_plain: Callable[[], Callable]) -> str | None:
    """Why a new trace would not train as `function` does; None if it would."""
    old = traces(function)
    if any(map(has_seeded_stream, old)):
        return "a new trace would restart the streams of its seeded tf.random ops"
    steps = tf_functions(function, "one_step_on_data")
    if not steps or not traces_of(steps[0]):
        return None
    trace = traces_of(steps[0])[-1]
    args, kwargs = trace.structured_input_signature
    plain = tf_functions(make_plain(), "one_step_on_data")[0]
    (old_writes, old_numbers), (writes, numbers) = map(
        _outline, (trace, plain.get_concrete_function(*args, **kwargs))
    )
    if writes != old_writes or not numbers <= old_numbers:
        return "it has been changed since, in a way that only a new trace would take up"
    return None


def _outline(trace: Trace) -> tuple[Counter[str], set[float | bytes]]:
    """The writes to variables and the constants: what freezing, a new rate or a draw changes."""
    nodes = list(_nodes(trace.graph))
    constants = [node.attr["value"].tensor for node in nodes if node.op == "Const"]
    numbers = {value for tensor in constants for value in tensor.float_val if value == value}
    numbers |= {tensor.tensor_content for tensor in constants}
    return Counter(node.op for node in nodes if node.op.startswith(_WRITES)), numbers


def _nodes(graph: tf.Graph) -> Iterator[tf.compat.v1.NodeDef]:
    """All ops but the tap's, also those in branches and loops."""
    graph = graph.as_graph_def()
    bodies = (f.node_def for f in graph.library.function if SCOPE not in f.signature.name)
    return (node for body in (graph.node, *bodies) for node in body if SCOPE not in node.name)
