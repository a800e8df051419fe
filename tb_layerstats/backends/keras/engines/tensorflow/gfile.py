"""An fsspec driver for the file systems of `tf.io.gfile`. An entry point registers it."""

import contextlib
import posixpath
from collections.abc import Iterator

import fsspec
import tensorflow as tf


@contextlib.contextmanager
def as_os_error() -> Iterator[None]:
    """Turns TensorFlow's errors into those that the rest of the package expects of a file."""
    try:
        yield
    except tf.errors.NotFoundError as error:
        raise FileNotFoundError(error.message) from error
    except tf.errors.OpError as error:
        raise OSError(error.message) from error


class _File(tf.io.gfile.GFile):
    """It opens on first use, so any of these calls can be the one that fails."""

    read = as_os_error()(tf.io.gfile.GFile.read)
    seek = as_os_error()(tf.io.gfile.GFile.seek)
    write = as_os_error()(tf.io.gfile.GFile.write)
    close = as_os_error()(tf.io.gfile.GFile.close)


class GFileSystem(fsspec.AbstractFileSystem):
    """Its paths keep their scheme, from which TensorFlow picks a driver."""

    protocol = "tensorflow-gfile"

    @as_os_error()
    def info(self, path: str, **_: object) -> dict[str, str | int]:
        if tf.io.gfile.isdir(path):
            return {"name": path, "type": "directory", "size": 0}
        return {"name": path, "type": "file", "size": tf.io.gfile.stat(path).length}

    @as_os_error()
    def ls(self, path: str, detail: bool = True, **_: object) -> list:
        paths = [posixpath.join(path, name.strip("/")) for name in tf.io.gfile.listdir(path)]
        return [self.info(each) for each in paths] if detail else paths

    @as_os_error()
    def makedirs(self, path: str, exist_ok: bool = True) -> None:
        tf.io.gfile.makedirs(path)

    @as_os_error()
    def mv(self, source: str, target: str, **_: object) -> None:
        tf.io.gfile.rename(source, target, overwrite=True)

    @as_os_error()
    def rm_file(self, path: str) -> None:
        tf.io.gfile.remove(path)

    def _open(self, path: str, mode: str = "rb", **_: object) -> _File:
        if "w" in mode and path.startswith("ram://") and tf.io.gfile.exists(path):
            self.rm_file(path)  # There older TensorFlow releases append in place of replacing.
        return _File(path, mode)
