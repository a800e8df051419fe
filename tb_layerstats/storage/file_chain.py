"""Finds what is missing from a run's event files, whole files included.

Each of our files names the one before it, and `OWNER_FILE` names the writer of the last.
"""

from collections.abc import Collection, Sequence

from tb_layerstats.storage import files
from tb_layerstats.storage.damage import Damage, Flaw
from tb_layerstats.storage.event_file import EventFile, Link

OWN_NAME = ".layerstats."
"""It is in the name of each event file that we write. What follows it is unique."""
OWNER_FILE = ".layerstats-writer"
"""This file names a directory's newest writer. It is no lock, so a dead writer blocks nobody."""


def key_of(name: str) -> str:
    """The part of a file's name by which the next file knows it."""
    return name.rpartition(OWN_NAME)[2]


def newest_writer(folder: str, names: Collection[str]) -> str:
    """The identity that ends the names of that writer's files. A sole writer leaves none."""
    try:
        owner = files.read(files.join(folder, OWNER_FILE)) if OWNER_FILE in names else b""
    except OSError:
        return ""
    return owner.decode(errors="replace")


def damage_to(chain: Sequence[EventFile], writer: str = "") -> list[Damage]:
    """Takes the files of one folder in the order written, once they have been read."""
    damage, by_key = [], {key_of(file.name): file for file in chain}
    links = {file.follows for file in chain}
    has_own = any(OWN_NAME in file.name for file in chain)
    for file in chain:
        # A file that starts from step 0 replaces all before it.
        if file.follows and file.first_step != 0:
            before = by_key.get(file.follows.key)
            if before is None:
                damage.append(Damage(Flaw.CUT, f"The event file before {file.name} is missing."))
            elif before.size < file.follows.size and before.is_read and not before.torn_bytes:
                damage.append(Damage(Flaw.CUT, f"{before.name} is cut short."))
        if file.skipped_bytes:
            notice = f"Skipped {file.skipped_bytes:,} damaged bytes of {file.name}."
            damage.append(Damage(Flaw.DAMAGED, notice))
        # Another writer's file in the same folder often ends in mid-event, and loses us nothing.
        is_others = has_own and OWN_NAME not in file.name and file.first_step is None
        if file.torn_bytes and not is_others:
            is_last = file is chain[-1] or (
                OWN_NAME in file.name and OWN_NAME not in chain[-1].name
            )
            flaw = Flaw.UNFINISHED if is_last else Flaw.CUT
            notice = f"{file.name} ends inside a record, so it {flaw.value}."
            damage.append(Damage(flaw, notice, Link(key_of(file.name), file.size) in links))
    has_run = any(file.first_step is not None for file in chain)
    if has_run and writer and not any(writer in key for key in by_key):
        damage.append(Damage(Flaw.CUT, "The newest event file is missing."))
    return damage
