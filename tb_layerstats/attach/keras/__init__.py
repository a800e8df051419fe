"""Watches each model that a program trains with Keras's `fit()`."""

import contextlib
import sys
from collections.abc import Iterator

from tb_layerstats.attach import tf_keras
from tb_layerstats.attach.session import Session


@contextlib.contextmanager
def attached(session: Session) -> Iterator[None]:
    """Enter it once the program has imported `keras`."""
    keras = sys.modules["keras"]
    if keras.__version__.startswith("2."):
        with tf_keras.attached(session, "keras"):
            yield
        return
    from tb_layerstats.attach.keras.wrappers import wrapped

    with wrapped(session):
        yield
