"""Reading from local folders directly, and from other file systems through TensorFlow."""

import os
from collections.abc import Iterator
from typing import Any, BinaryIO


def is_directory(path: str) -> bool:
    return bool(_gfile().isdir(path)) if "://" in path else os.path.isdir(path)


def exists(path: str) -> bool:
    return bool(_gfile().exists(path)) if "://" in path else os.path.exists(path)


def require_log_dir(path: str) -> None:
    if not is_directory(path):
        problem = "is a file, not a directory" if exists(path) else "does not exist"
        raise FileNotFoundError(f"{path} {problem}. Pass the log_dir that LayerStats was given.")


def size(path: str) -> int:
    return int(_gfile().stat(path).length) if "://" in path else os.path.getsize(path)


def open_binary(path: str) -> BinaryIO:
    return _gfile().GFile(path, "rb") if "://" in path else open(path, "rb")


def walk(top: str) -> Iterator[tuple[str, list[str]]]:
    """Each folder with its file names, `top` first. Links are followed, each target once."""
    if "://" in top:
        yield from ((folder, names) for folder, _, names in _gfile().walk(top))
        return
    seen = set()
    for folder, subfolders, names in os.walk(top, followlinks=True):
        target = os.path.realpath(folder)
        if target in seen:
            subfolders.clear()
            continue
        seen.add(target)
        subfolders.sort()
        yield folder, names


def _gfile() -> Any:
    import tensorflow as tf

    return tf.io.gfile
