"""Moves a run that a new one displaces to a folder of its own, such as `earlier-1`."""

import os
import re
from collections.abc import Iterator

from tb_layerstats.storage import files
from tb_layerstats.storage.event_file import EventFile

MARK = ".layerstats-earlier"
"""This file tells such a folder from one of the user's."""
SNAPSHOTS = "snapshots"
_NAME = re.compile(r"earlier-(\d+)")


def set_aside(log_dir: str, folders: list[str]) -> str:
    """Moves the snapshots, and our event files in `folders`. Returns where they now are."""
    number = max((number for number, _ in _numbered(log_dir)), default=0) + 1
    target = files.join(log_dir, f"earlier-{number}")
    files.make_folder(target)
    files.write(files.join(target, MARK), b"")
    for folder in folders:
        within = target + folder[len(log_dir.rstrip("/")) :]
        for name, size in files.sizes_in(folder).items():
            path = files.join(folder, name)
            # The earliest logs do not have our name in theirs.
            if size and "tfevents" in name and (".layerstats" in name or any(EventFile(path))):
                files.move(path, files.join(within, name))
                files.write(path, b"")  # A running TensorBoard never gets past a file that is gone.
    snapshots = files.join(log_dir, SNAPSHOTS)
    for name in files.sizes_in(snapshots) if has_snapshots(log_dir) else ():
        files.move(files.join(snapshots, name), files.join(target, SNAPSHOTS, name))
    return target


def has_snapshots(log_dir: str) -> bool:
    """A folder of that name may also hold the user's own checkpoints."""
    names = files.names_in(files.join(log_dir, SNAPSHOTS))
    return any(re.fullmatch(r"step-\d{9,}\.json", name) for name in names)


def moved_to(folder: str, name: str) -> str | None:
    """The folder to which the event file of this name has been set aside, if it has been."""
    parent, last = os.path.split(folder.rstrip("/"))
    places = [path for _, path in _numbered(folder)]
    if last in ("train", "validation"):
        places += [files.join(path, last) for _, path in _numbered(parent or ".")]
    return next((place for place in places if files.kind(files.join(place, name))), None)


def _numbered(log_dir: str) -> Iterator[tuple[int, str]]:
    for name in files.names_in(log_dir):
        if match := _NAME.fullmatch(name):
            yield int(match[1]), files.join(log_dir, name)
