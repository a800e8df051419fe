"""What the tap does differently on an accelerator, for which the CPU stands in."""

import threading

import tb_layerstats as ls
from tb_layerstats.backends.keras.engines.tensorflow import steps
from tb_layerstats.backends.keras.primitives import tensorflow as ops
from tests.backends.keras import by_hand
from tests.backends.keras.models import X, Y, fit
from tests.backends.tensorflow.test_bundles import deep
from tests.support import Table, quiet


def test_training_waits_for_the_trace_only_when_it_measures(tmp_path, monkeypatch):
    stacked, reads, on_host = by_hand.Stacked(), [], steps._on_host

    def noting(tensors):
        reads.append((threading.current_thread() is threading.main_thread(), stacked.step))
        return on_host(tensors)

    monkeypatch.setattr(steps, "_on_host", noting)
    for module in (steps, ops):
        monkeypatch.setattr(module, "is_accelerator", lambda device: True)
    callback = ls.LayerStats(tmp_path, schedule=ls.schedule.epochs(1), gradient_window=4)
    with quiet():
        fit(deep(), stacked, callback, x=X[:70], y=Y[:70], batch_size=1, epochs=1)
    assert len(reads) == 3 and {step + 1 for has_waited, step in reads if has_waited} <= {70}
    by_hand.assert_matches(Table(tmp_path), stacked, window=4)
