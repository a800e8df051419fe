"""Keras 2 cannot be watched, so a program that trains with it is told why."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from tb_layerstats.attach.session import Session
from tb_layerstats.backends.patch import SharedPatch, definer

_CURES = {
    "tf_keras": "Build it with `import keras`, and unset TF_USE_LEGACY_KERAS.",
    "keras": "Install Keras 3, which comes with TensorFlow 2.16 and later.",
}


@contextlib.contextmanager
def attached(session: Session, package: str = "tf_keras") -> Iterator[None]:
    """Enter it once the program has imported that package."""
    keras = sys.modules[package]
    message = (
        f"this program trains a model of Keras 2 ({package}), which cannot be watched. "
        f"{_CURES[package]}"
    )

    def telling(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def method(*args: Any, **kwargs: Any) -> Any:
            session.cannot_watch(message, is_one_step=False)
            return original(*args, **kwargs)

        return method

    optimizers = keras.optimizers.Optimizer, keras.optimizers.legacy.Optimizer
    methods = [(keras.Model, "fit"), *((each, "apply_gradients") for each in optimizers)]
    places = {(definer(owner, name), name, telling) for owner, name in methods}
    with SharedPatch(lambda: list(places)).applied():
        yield
