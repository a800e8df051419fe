"""Writes a file whole or not at all."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path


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
