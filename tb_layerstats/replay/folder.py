"""A directory, local or remote, whose files appear whole or not at all."""

import contextlib
import json
import os
import tempfile
import zlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

PARTIAL = ".partial-"


class Folder:
    def __init__(self, path: str) -> None:
        self.path = path
        self.is_remote = "://" in path

    def __truediv__(self, name: str) -> str:
        return os.path.join(self.path, name)

    def names(self) -> list[str]:
        return sorted(tf.io.gfile.listdir(self.path)) if tf.io.gfile.isdir(self.path) else []

    def has(self, name: str) -> bool:
        return bool(tf.io.gfile.exists(self / name))

    def size(self, name: str) -> int:
        with _as_os_error():
            return int(tf.io.gfile.stat(self / name).length)

    def remove(self, name: str) -> None:
        with contextlib.suppress(tf.errors.NotFoundError):
            tf.io.gfile.remove(self / name)

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[str]:
        """Gives a local path to write to. The file gets its name once it is on the disk."""
        if self.is_remote:
            with tempfile.TemporaryDirectory() as scratch, _as_os_error():
                yield os.path.join(scratch, name)
                tf.io.gfile.makedirs(self.path)
                tf.io.gfile.copy(os.path.join(scratch, name), self / (PARTIAL + name), True)
                tf.io.gfile.rename(self / (PARTIAL + name), self / name, True)
            return
        os.makedirs(self.path, exist_ok=True)
        partial = self / (PARTIAL + name)
        try:
            yield partial
            with open(partial, "rb+") as file:
                os.fsync(file.fileno())
            os.replace(partial, self / name)
        finally:
            with contextlib.suppress(OSError):
                os.remove(partial)

    @contextlib.contextmanager
    def reading(self, name: str) -> Iterator[str]:
        """Gives a local path to read from."""
        if not self.is_remote:
            yield self / name
            return
        with tempfile.TemporaryDirectory() as scratch:
            with _as_os_error():
                tf.io.gfile.copy(self / name, os.path.join(scratch, name))
            yield os.path.join(scratch, name)

    def write_json(self, name: str, content: Any) -> None:
        with self.writing(name) as path, open(path, "w", encoding="utf-8") as file:
            json.dump(content, file, indent=1)

    def read_json(self, name: str) -> Any:
        with self.reading(name) as path, open(path, encoding="utf-8") as file:
            return json.load(file)


def file_crc32(path: str) -> int:
    checksum = 0
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum


@contextlib.contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except tf.errors.OpError as error:
        raise OSError(error.message) from error
