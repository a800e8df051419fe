"""The user's choice of layers and tensors."""

import fnmatch
from collections.abc import Iterable, Sequence
from typing import NamedTuple

Patterns = str | Iterable[str] | None


class Selection(NamedTuple):
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()

    def selects(self, layer: str, tensor: str) -> bool:
        if self.include and not any(matches(p, layer, tensor) for p in self.include):
            return False
        return not (self.exclude and any(matches(p, layer, tensor) for p in self.exclude))


EVERYTHING = Selection()


def as_patterns(argument: str, value: Patterns, example: str = "block1/*") -> tuple[str, ...]:
    """Checks one pattern or several. `argument` is what the user wrote before them: "include="."""
    if value is None:
        return ()
    given = (value,) if isinstance(value, str) or not isinstance(value, Iterable) else tuple(value)
    if not all(isinstance(pattern, str) for pattern in given):
        raise TypeError(
            f'{argument} takes a glob pattern such as "{example}", or a list of them. '
            f"Received: {argument}{value!r:.100}"
        )
    return given


def matches(pattern: str, layer: str, tensor: str) -> bool:
    """A pattern for a layer also covers the layers inside it, and its later calls."""
    parts = layer.split("/")
    names = ["/".join(parts[: depth + 1]) for depth in range(len(parts))]
    first_call = layer.rpartition("#")[0] or layer
    names += [first_call, f"{layer}/{tensor}", f"{first_call}/{tensor}"]
    return pattern in names or any(fnmatch.fnmatchcase(name, pattern) for name in names)
