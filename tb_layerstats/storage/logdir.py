"""Finds the runs under a log directory and loads their histories."""

import os
import re
from collections.abc import Callable, Iterable, Iterator

from tb_layerstats.storage import files
from tb_layerstats.storage.damage import Damage, Flaw
from tb_layerstats.storage.earlier import MARK
from tb_layerstats.storage.event_file import EventFile
from tb_layerstats.storage.file_chain import OWN_NAME, damage_to, newest_writer
from tb_layerstats.storage.history import History
from tb_layerstats.storage.record import Record
from tb_layerstats.words import listed

Progress = Callable[[int, int], None]
"""It is called with the number of runs done and their total."""


def load_runs(
    logdir: str | os.PathLike[str],
    progress: Progress | None = None,
    hparams: dict[str, bytes] | None = None,
    choose: Callable[[list[str]], list[str]] = list,
    narrow: Callable[[Record], Record] = lambda record: record,
    earlier: bool = False,
    tells_of_gaps: bool = True,
) -> Iterator[History]:
    """Yields, one at a time, each run that has records or notices, named as TensorBoard does.

    Raises `FileNotFoundError` for a missing directory and `ValueError` if no run has a record.
    It fills `hparams` with what TensorBoard's HParams logged in each folder. Only the runs that
    `choose` picks are opened, and of each record only what `narrow` leaves is held. Runs that a
    newer one has displaced are left out, unless `earlier` is set or `logdir` points at one.
    """
    top = os.path.expanduser(os.fspath(logdir))
    files.require_log_dir(top)
    walked = folders_in(top)
    hidden = tuple(f"{run}/" for run, (_, names) in walked.items() if MARK in names and run != ".")
    folders = {
        run: (folder, names)
        for run, (folder, names) in walked.items()
        if event_files(names) and (earlier or not f"{run}/".startswith(hidden))
    }
    if not folders:
        raise ValueError(f"{top} holds no event files. Pass the log_dir that LayerStats was given.")
    found, notices = False, []
    runs = choose(list(folders))
    for done, run in enumerate(runs, 1):
        history = _load(run, *folders[run], {} if hparams is None else hparams, narrow)
        if tells_of_gaps:
            history.note_gaps()
        if progress:
            progress(done, len(runs))
        found = found or bool(history.records)
        notices += [f"{run}: {notice}" for notice in history.notices]
        if history.records or history.notices:
            yield history
    if notices and not found:
        raise ValueError(f"{top} holds no readable Layer Stats record. {' '.join(notices)}")
    if not found and len(runs) < len(folders):
        raise ValueError(f"There are no Layer Stats records in {listed(runs)}. Choose other runs.")
    if not found and any(OWN_NAME in name for _, names in folders.values() for name in names):
        raise ValueError(
            f"{top} holds no Layer Stats records yet. If training has just begun, try again after "
            "some more steps. Otherwise pass the log_dir that LayerStats was given."
        )
    if not found:
        raise ValueError(
            f"{top} holds TensorBoard logs, but no Layer Stats records. Train with "
            "tb_layerstats.LayerStats(log_dir) in place of keras.callbacks.TensorBoard(log_dir)."
        )


def folders_in(top: str) -> dict[str, tuple[str, list[str]]]:
    """The path and the files' names of each folder, by the name that a run in it would have."""
    return {
        folder[len(top) :].replace(os.sep, "/").strip("/") or ".": (folder, names)
        for folder, names in files.walk(top)
    }


def load_folder(folder: str) -> History:
    """Loads the run in exactly this folder. The history is empty if there is none."""
    return _load(".", folder, files.names_in(folder), {})


def only_run(logdir: str | os.PathLike[str], histories: Iterable[History]) -> History:
    """Picks the run in `logdir` itself, or else the only one below it."""
    runs = (history for history in histories if history.records)
    first = next(runs)
    if first.run != "." and (second := next(runs, None)):
        raise ValueError(
            f"{os.fspath(logdir)} holds several runs, among them {first.run!r} and {second.run!r}. "
            f"Pass the directory of one, such as {os.path.join(logdir, first.run)}."
        )
    return first


def _load(
    run: str,
    folder: str,
    names: list[str],
    hparams: dict[str, bytes],
    narrow: Callable[[Record], Record] = lambda record: record,
) -> History:
    damage: list[Damage] = []
    blocks: list[bytes] = []
    log_blocks: list[bytes] = []

    def blobs() -> Iterator[bytes]:
        chain = [EventFile(files.join(folder, name)) for name in event_files(names)]
        for file in chain:
            try:
                yield from file
            except OSError as error:
                notice = f"Could not read {file.name}: {error.strerror or error}."
                damage.append(Damage(Flaw.CUT, notice))
            blocks.extend(file.blocks)
            log_blocks.extend(file.log_blocks)
            if file.hparams:
                hparams[run] = file.hparams
        damage.extend(damage_to(chain, newest_writer(folder, names)))

    # `decode` exhausts the blobs before it looks at the blocks and the damage.
    return History.decode(run, blobs(), damage, blocks, narrow, log_blocks)


def event_files(names: Iterable[str]) -> list[str]:
    """Sorts the event files as they were written. The numbers in their names compare by value."""
    return sorted(
        (name for name in names if "tfevents" in name and not name.endswith(".profile-empty")),
        key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name),
    )
