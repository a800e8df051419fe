"""Keeps the lines that belong to Keras's objects beside them, so that the objects gain nothing."""

import weakref
from collections.abc import Mapping

from tb_layerstats.lines import Line
from tb_layerstats.task.sources import Site

Notes = dict[Site, Line | None]
"""None says that it has happened, at no one line of the user's."""


class _Registry:
    """It goes by identity, as two of Keras's objects may be equal."""

    def __init__(self) -> None:
        self.version = 0
        """It grows with each change."""
        self._entries: dict[int, tuple[weakref.ref, Notes]] = {}

    def of(self, owner: object) -> Mapping[Site, Line | None]:
        entry = self._entries.get(id(owner))
        return entry[1] if entry else {}

    def replace(self, owner: object, site: Site, line: Line | None) -> None:
        entries, key = self._entries, id(owner)
        if key not in entries:
            entries[key] = weakref.ref(owner, lambda _: entries.pop(key, None)), {}
        if entries[key][1].get(site, ...) != line:
            entries[key][1][site] = line
            self.version += 1

    def add(self, owner: object, site: Site, line: Line | None) -> None:
        """What is seen at two of the user's lines has neither."""
        if line:
            self.replace(owner, site, line if self.of(owner).get(site, line) == line else None)


NOTES = _Registry()
