import gc
import math
import os
import sys
import threading
import weakref

# Both must be set before TensorFlow loads.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("KERAS_BACKEND", "tensorflow")
# Each core has a worker already, and idle OpenMP threads spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# As it is imported, bitsandbytes would look for a kernel on the Hugging Face Hub.
os.environ.setdefault("HF_HUB_OFFLINE", "1")

import pytest

from tb_layerstats import memory

collect_ignore = ["gpu"]  # test_gpu.py runs it in a process of its own.
pytest.register_assert_rewrite(
    "tests.outcomes",
    "tests.support",
    "tests.backends.keras.by_hand",
    "tests.backends.keras.models",
    "tests.backends.engines.cases",
)


def pytest_collection():
    gc.disable()  # It would take a quarter of the time in which the frameworks are imported.


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.get_closest_marker("early"))
    # Keras collects garbage after each model, which takes long with three frameworks loaded.
    gc.collect()
    gc.freeze()
    gc.enable()


@pytest.fixture(autouse=True)
def live_iterators(monkeypatch):
    """Counts the test's tf.data iterators that are still alive.

    Keras leaves one to the garbage collector when `fit()` ends in mid-epoch. The older it is by
    then, the longer it can stall, so it is collected here.
    """
    made = []
    if tf := sys.modules.get("tensorflow"):
        original = tf.data.Dataset.__iter__

        def noted(dataset):
            iterator = original(dataset)
            made.append(weakref.ref(iterator))
            return iterator

        monkeypatch.setattr(
            tf.data.Dataset, "__iter__", tf.autograph.experimental.do_not_convert(noted)
        )

    def count():
        return sum(reference() is not None for reference in made)

    yield count
    if count():
        gc.collect()


@pytest.fixture(autouse=True)
def as_on_any_machine(monkeypatch):
    """Neither the machine's load nor the peak of memory that earlier tests reached has a say."""
    monkeypatch.setattr("tb_layerstats.core.tracing._SECONDS", math.inf)
    monkeypatch.setattr("tb_layerstats.core.cost.SECONDS", math.inf)
    monkeypatch.setattr(memory, "host_usage", memory.Usage)


@pytest.fixture(autouse=True, scope="module")
def without_open_recorders():
    """One that is left open would see later tests make their layers, and print in their output."""
    yield
    if module := sys.modules.get("tb_layerstats.backends.torch.watcher"):
        for watcher in list(module.Watcher._live):
            watcher._close(interrupted=True)
    if module := sys.modules.get("tb_layerstats.backends.keras.recorders"):
        module.networks.clear()


@pytest.fixture(autouse=True)
def without_lines_at_exit(monkeypatch):
    monkeypatch.setattr("tb_layerstats.core.last_line._put_off", {})


@pytest.fixture(autouse=True)
def without_earlier_threads(monkeypatch):
    """Hides the threads that earlier tests have left behind, as a probe heeds who else is there."""
    every_thread = threading.enumerate
    earlier = set(every_thread()) - {threading.current_thread()}
    monkeypatch.setattr(
        threading, "enumerate", lambda: [each for each in every_thread() if each not in earlier]
    )
