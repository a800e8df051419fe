import itertools
import shutil
import tracemalloc

import numpy as np
import pytest

import tb_layerstats as ls
from tb_layerstats.core import tracing
from tb_layerstats.core.schedules import Default
from tb_layerstats.core.timeline import Timeline
from tb_layerstats.faults import Faults
from tb_layerstats.storage import summaries, trace_codec
from tb_layerstats.storage.codec import UnreadableRecord, sealed
from tb_layerstats.storage.event_writer import EventWriter
from tb_layerstats.storage.history import History
from tb_layerstats.storage.logdir import load_folder
from tb_layerstats.storage.trace import Block, Flag
from tests.core.tracing import LAYERS, Story
from tests.diagnosis.synthetic import Run
from tests.support import ROOT, quiet, traced

LEAP = Flag.LOSS_LEAP | Flag.NORM_LEAP


def writer_in(folder):
    writer = EventWriter(str(folder), Faults())
    writer.write(0, [summaries.record(next(Run().records()))])
    return writer


def test_every_step_is_read_back_with_nan_and_inf_as_they_were(tmp_path):
    story = Story(300).spoil(100, loss=np.nan).spoil(200, loss=np.inf, norm=np.inf, layer=1)
    story.norms[49] = -1
    story.tell(writer_in(tmp_path))
    loss, norm = traced(tmp_path, "loss"), traced(tmp_path, "grad_global_norm")
    assert list(loss) == list(range(1, 301)) and set(loss) - set(norm) == {50}
    np.testing.assert_array_equal([*loss.values()], story.loss.astype("f4"))
    expected = np.delete(np.linalg.norm(story.norms, axis=1), 49)
    np.testing.assert_allclose([*norm.values()], expected, rtol=1e-6)
    assert traced(tmp_path, "grad_norm", "b")[200] == np.inf
    table = ls.read(tmp_path, trace=True)
    assert (np.diff(table["step"]) >= 0).all()
    assert (table["epoch"] == (table["step"] > 250)).all()
    assert "loss" not in ls.read(tmp_path)["statistic"]


@pytest.mark.parametrize("step", [385, 401, 416])
def test_layers_are_stored_around_a_leap_and_nowhere_else(step):
    story = Story().spoil(step, step + 2, loss=6, norm=9)
    steps, layers, norms = story.trace().layer_norms()
    assert (steps.tolist(), layers) == (list(range(step - 48, step + 33)), LAYERS)
    np.testing.assert_allclose(norms, story.norms[steps - 1], rtol=1e-6)
    assert story.leaps[0] == (448 if step < 416 else 480)


@pytest.mark.parametrize(("seed", "noise"), [*itertools.product(range(4), (0.01, 0.1, 0.4))])
def test_ordinary_noise_is_no_leap(seed, noise):
    trace = Story(4000, seed, noise).trace(stride=8)
    assert not trace.flagged(LEAP).any() and not len(trace.layer_norms().steps)


def test_a_resume_replaces_what_it_overlaps_and_knows_what_was_ordinary(tmp_path):
    Story(seed=1).spoil(700, loss=9).tell(writer_in(tmp_path))
    again = Story(seed=2).spoil(503, loss=9)
    with quiet():
        again.tell(EventWriter(str(tmp_path), Faults()), start=500, stop=600)
    trace = load_folder(str(tmp_path)).trace
    expected = np.r_[Story(seed=1).loss[:500], again.loss[500:600]]
    np.testing.assert_array_equal(trace.rows["loss"], expected.astype("f4"))
    assert trace.steps[trace.flagged(LEAP)].tolist() == [503]
    assert trace.layer_norms().steps.tolist() == list(range(501, 536))


@pytest.mark.long
def test_the_worst_run_takes_under_16_bytes_a_step_and_flat_memory(tmp_path, monkeypatch):
    """Its steps are so slow that blocks are small, and it leaps often, in 200 layers."""
    monkeypatch.setattr(tracing, "_SECONDS", 0)
    story = Story(100_000, noise=1, layers=[f"block_{i}/dense" for i in range(200)])
    story.rate = story.rng.random(len(story.rate))
    for step in range(500, len(story.loss), 2500):
        story.spoil(step, loss=1e4)
    sizes = {}

    class Weighing(EventWriter):
        def write(self, step, values):
            super().write(step, values)
            sizes[step] = self._size, tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        story.tell(Weighing(str(tmp_path), Faults()), stride=10)
    finally:
        tracemalloc.stop()
    middle, last = (max(step for step in sizes if step <= end) for end in (50_000, 100_000))
    late = (sizes[last][0] - sizes[middle][0]) / (last - middle)
    assert sizes[last][0] + late * (1_000_000 - last) < 16e6
    assert sizes[last][1] - sizes[middle][1] < 500_000


def test_a_leap_brings_a_measurement_only_if_both_windows_stay_whole():
    def next_after(step):
        timeline = Timeline(Default(), 32, 512, 0)
        timeline.begin_epoch(5000)
        timeline.advance(step - 512)
        is_added = timeline.measure_soon()
        while not timeline.step_is_due:
            timeline.advance(1)
        return is_added, timeline.clock.step

    assert [next_after(step) for step in (1312, 1448, 1449)] == [
        (True, 1344),
        (True, 1480),
        (False, 1512),
    ]


def test_a_damaged_block_is_skipped_with_a_notice():
    trace = Story(200).spoil(100, loss=9).trace()
    blob = trace_codec.encode(Block(1, trace.rows, trace.layer_norms()))
    for body in (b"", b"x\x9c\x03\x00\x00\x00\x00\x01", blob[4:200]):
        with pytest.raises(UnreadableRecord):
            trace_codec.decode(sealed(body, 1))
    history = History.decode("run", [], trace_blobs=[blob, blob[:-9], sealed(b"", 2)])
    assert len(history.trace) == 200
    assert history.notices == [
        "Skipped 1 damaged trace block.",
        "Skipped 1 trace block in a newer format. Upgrade tb-layerstats.",
    ]


def test_format_1_of_the_trace_opens_whole(tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/trace-1", tmp_path / "run")
    loss = traced(tmp_path, "loss")
    assert (len(loss), loss[1], loss[100], loss[200]) == (200, 2, 9, 0.5)
    assert traced(tmp_path, "grad_norm", "b")[100] == 8
    [finding] = ls.diagnose(tmp_path)
    assert (finding.rule, finding.step, finding.layer) == ("spike", 100, "b")
