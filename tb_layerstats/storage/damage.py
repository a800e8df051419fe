"""What a log has lost. A run that has lost anything is never called fine."""

import enum
from collections.abc import Iterable
from typing import NamedTuple


class Flaw(enum.Enum):
    """Each completes "The log ...". The gravest is first."""

    DAMAGED = "is damaged"
    CUT = "is cut short"
    NEWER = "is partly in a newer format"
    UNFINISHED = "is cut short, or is still being written"

    @property
    def cure(self) -> str:
        if self is Flaw.NEWER:
            return "Upgrade tb-layerstats."
        if self is Flaw.UNFINISHED:
            return "If training has ended, copy the log again or record the run again."
        return "Copy the log again, or record the run again."


class Damage(NamedTuple):
    flaw: Flaw
    notice: str
    """A sentence on what was lost. It is empty if that does not yet deserve a warning."""
    is_superseded: bool = False
    """A write was interrupted, and training went on in a new file. Unless steps are missing, that
    has lost nothing."""


def gravest(damage: Iterable[Damage]) -> Flaw | None:
    return min((each.flaw for each in damage), key=list(Flaw).index, default=None)
