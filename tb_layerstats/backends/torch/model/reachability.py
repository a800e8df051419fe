"""Finds out whether the program can still reach a model, which our hooks keep alive in any case.

Those hooks are held by PyTorch's C++ side, where Python's garbage collector cannot follow. So this
does what the collector does: an object with more references than its neighbours account for is
held from outside, and so is everything that it leads to.
"""

import gc
import sys
import types
from collections import Counter

_MOST_OBJECTS = 500_000
"""The search ends here. Whatever lies beyond counts as held by the program."""
_PACKAGE = __name__.partition(".")[0] + "."


def is_abandoned(parameters: set[int], holder: object) -> bool:
    """Whether a parameter with one of these ids is held only by `holder` and our other objects."""
    objects, edges = _graph(holder)
    known = Counter(target for targets in edges.values() for target in targets)
    objects[0] = object()  # It shows how many references the counting itself takes.
    counts = {key: sys.getrefcount(objects[key]) - known[key] for key in objects}
    reached = {key for key, count in counts.items() if count > counts[0]}
    waiting = list(reached)
    while waiting:
        if not _is_ours(objects[key := waiting.pop()]):
            waiting += (new := set(edges.get(key, ())) - reached)
            reached |= new
    return bool(parameters & objects.keys() - reached)


def _graph(start: object) -> tuple[dict[int, object], dict[int, list[int]]]:
    """The objects that `start` leads to, and what each refers to, all by their ids."""
    objects, edges, queue = {id(start): start}, {}, [start]
    for each in queue:
        if len(queue) > _MOST_OBJECTS:
            break
        is_function = type(each) is types.FunctionType  # Its globals lead to the whole program.
        found = [getattr(each, "__closure__", None)] if is_function else gc.get_referents(each)
        found = [x for x in found if gc.is_tracked(x) and not _is_shared(x)]
        edges[id(each)] = [*map(id, found)]
        new = {id(x): x for x in found if id(x) not in objects}
        objects |= new
        queue += new.values()
    return objects, edges


def _is_shared(each: object) -> bool:
    return issubclass(type(each), type | types.ModuleType | types.FrameType)


def _is_ours(each: object) -> bool:
    owner = each if type(each) is types.FunctionType else type(each)
    return str(owner.__module__).startswith(_PACKAGE)
