"""Writes a file whole or not at all."""

import contextlib
import os
from collections.abc import Collection, Iterator
from pathlib import Path


def checked_output(path: str | os.PathLike[str], suffixes: Collection[str]) -> Path:
    output = Path(path).expanduser()
    if output.suffix.lower() not in suffixes:
        raise ValueError(f"The name {output} must end in one of {', '.join(suffixes)}.")
    if output.is_dir():
        raise ValueError(f"{output} is a directory. Pass the name of a file.")
    return output


@contextlib.contextmanager
def replacing(output: Path) -> Iterator[Path]:
    """Gives a temporary path that replaces `output` at the end. A failure keeps the old file."""
    target = output.resolve()
    partial = target.with_name(f".tb-layerstats-{os.getpid()}{output.suffix.lower()}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        partial.replace(target)
    except OSError as error:
        raise OSError(f"Could not write {output}: {error.strerror or error}.") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
