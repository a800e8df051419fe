import io
import tracemalloc

import numpy as np
import pytest
from PIL import Image
from scipy.special import expit, softmax
from sklearn.metrics import average_precision_score

from tb_layerstats.figures.precision_recall import legend_rows, precision_recall_png
from tb_layerstats.stats import precision_recall
from tb_layerstats.stats.labels import guess_task, single_labels
from tb_layerstats.stats.precision_recall import PrecisionRecall, dashboard_curve


def macro_average(curves):
    return curves.macro.average_precision


def problem(seed, task, classes, examples=400):
    """One-hot or multi-hot truth, and logits with ties."""
    rng = np.random.default_rng(seed)
    truth = np.eye(classes)[rng.integers(0, classes, examples)]
    truth = truth if task == "multiclass" else np.float64(rng.random(truth.shape) < 0.3)
    return truth, np.round(1.5 * truth + rng.normal(size=truth.shape), 1 + seed % 3)


def curves_of(task, targets, scores, logits, **options):
    collector = PrecisionRecall(task, logits, **options)
    for rows in np.array_split(np.arange(len(scores)), 5):
        collector.add(targets[rows], scores[rows])
    return collector.curves()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("given", ["probabilities", "logits", "undeclared logits"])
@pytest.mark.parametrize(
    ("task", "classes", "integers"),
    [("binary", 1, 0), ("multilabel", 4, 0), ("multiclass", 5, 0), ("multiclass", 5, 1)],
)
def test_average_precision_equals_scikit_learns(task, classes, integers, given, seed):
    truth, logits = problem(seed, task, classes)
    if task == "multiclass":  # without ties that rounding in the softmax would break either way
        logits += np.random.default_rng(seed).normal(0, 1e-3, logits.shape)
    probabilities = softmax(logits, axis=1) if task == "multiclass" else expit(logits)
    curves = curves_of(
        task,
        truth.argmax(axis=1) if integers else truth,
        probabilities if given == "probabilities" else logits,
        {"probabilities": False, "logits": True}.get(given),
    )
    assert macro_average(curves) == pytest.approx(average_precision_score(truth, probabilities))
    assert [curve.base_rate for curve in curves.shown] == pytest.approx(truth.mean(axis=0))
    true, false = dashboard_curve(curves.macro.positives, curves.macro.negatives)[:2, 151]
    above = probabilities >= 151 / 200
    assert (true, false) == (above[truth == 1].sum(), above[truth == 0].sum())


def test_absent_and_ignored_classes_are_left_out():
    truth, logits = problem(0, "multiclass", 5)
    labels, scores = truth.argmax(axis=1).clip(0, 3), softmax(logits, axis=1)
    kept = labels != 0
    expected = average_precision_score(np.eye(5)[labels[kept], 1:4], scores[kept, 1:4])
    curves = curves_of("multiclass", labels, scores, False, ignored_class=0)
    assert macro_average(curves) == pytest.approx(expected)


def exact(targets, scores):
    """scikit-learn's macro average over the entries that are known."""
    columns = zip(targets.T, scores.T, strict=True)
    return np.mean([average_precision_score(y[y >= 0], s[y >= 0]) for y, s in columns])


@pytest.fixture(params=["exact", "sampled"])
def either_way(request, monkeypatch):
    """With so few scores the samples hold them all, so both ways must be exact."""
    if request.param == "sampled":
        monkeypatch.setattr(precision_recall, "EXACT_SCORES", 50)


@pytest.mark.parametrize("unknown", [-1, np.nan])
@pytest.mark.parametrize(("task", "classes"), [("binary", 1), ("multilabel", 3)])
def test_unknown_entries_are_left_out(either_way, task, classes, unknown):
    truth, logits = problem(0, task, classes)
    truth[np.random.default_rng(1).random(truth.shape) < 0.3] = unknown
    assert macro_average(curves_of(task, truth, logits, True)) == pytest.approx(
        exact(truth, logits)
    )


@pytest.mark.parametrize("form", ["indices", "float indices", "rows"])
def test_examples_of_unknown_class_are_left_out(either_way, form):
    truth, logits = problem(0, "multiclass", 4)
    scores, indices = softmax(logits, axis=1), truth.argmax(axis=1)
    truth[::3] = indices[::3] = -1
    targets = {"indices": indices, "float indices": np.float32(indices), "rows": truth}[form]
    found = macro_average(curves_of("multiclass", targets, scores, False))
    assert found == pytest.approx(exact(truth, scores))


@pytest.mark.parametrize("task", ["multilabel", "multiclass"])
def test_hinge_targets_are_negatives_and_positives(either_way, task):
    truth, logits = problem(0, task, 3)
    found = macro_average(curves_of(task, 2 * truth - 1, expit(logits), False))
    assert found == pytest.approx(exact(truth, logits))


def test_a_late_zero_shows_that_earlier_minus_ones_were_unknown(either_way):
    truth, logits = problem(0, "binary", 1)
    truth[:200][truth[:200] == 0] = -1
    collector = PrecisionRecall("binary", True)
    for start in range(0, 400, 30):
        collector.add(truth[start : start + 30], logits[start : start + 30])
    assert macro_average(collector.curves()) == pytest.approx(exact(truth, logits))
    assert collector.examples == (truth >= 0).sum() and collector.notes == []


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float16])
@pytest.mark.parametrize("task", ["multilabel", "multiclass", "sparse"])
def test_labels_of_any_type(task, dtype):
    truth, logits = problem(0, "multiclass", 2)
    targets = truth[:, 1] if task == "sparse" else truth
    task = task.replace("sparse", "multiclass")
    found = macro_average(curves_of(task, targets.astype(dtype), expit(logits), False))
    assert found == pytest.approx(exact(truth, logits))


@pytest.mark.parametrize(("no", "yes"), [(0.05, 0.95), (0, 0.9), (0.1, 0.8)])
@pytest.mark.parametrize(("task", "classes"), [("binary", 1), ("multilabel", 3), ("multiclass", 3)])
def test_smoothed_labels_count_as_the_hard_ones(task, classes, no, yes):
    truth, logits = problem(0, task, classes)
    found = macro_average(curves_of(task, np.where(truth, yes, no), expit(logits), False))
    assert found == pytest.approx(exact(truth, logits))


def test_a_mixture_counts_for_its_largest_class_and_an_even_one_for_none():
    truth, logits = problem(0, "multiclass", 3)
    shares = np.random.default_rng(0).uniform(0.55, 1, (400, 1))
    shares[::4] = 0.5
    mixed = shares * truth + (1 - shares) * np.roll(truth, 1, axis=1)
    truth[::4] = -1
    found = macro_average(curves_of("multiclass", mixed, expit(logits), False))
    assert found == pytest.approx(exact(truth, logits))


@pytest.mark.parametrize(
    ("task", "targets", "reason"),
    [
        ("multilabel", np.linspace(0, 1, 8).reshape(4, 2), "neither classes nor smoothed"),
        ("multilabel", [[0, 1], [1, 0], [0.2, 1], [1, 0.2]], "neither classes nor smoothed"),
        ("multiclass", [0, 1, 0.3, 1], "neither classes nor smoothed"),
        ("multiclass", ["a", "b", "a", "b"], "not one number for each"),
        ("multiclass", np.ones((4, 3)), "not one number for each"),
        ("multiclass", [-1] * 4, "no example has both a positive label"),
    ],
)
def test_an_absent_result_has_one_note(task, targets, reason):
    collector = PrecisionRecall(task, False)
    for part in np.split(np.array(targets), 2):
        collector.add(part, np.full((2, 2), 0.5))
    assert collector.curves() is collector.curves() is None
    [note] = collector.notes
    assert note.startswith("Precision-recall is absent: ") and reason in note


def test_a_changing_number_of_classes_gets_a_note():
    collector = PrecisionRecall("multiclass", True)
    for classes in (3, 4):
        collector.add(np.arange(2), np.zeros((2, classes)))
    assert collector.curves() is None and "differs from batch to batch" in collector.notes[0]


def words(examples, classes):
    """Labels of very unequal frequency, and logits that know something of them."""
    rng = np.random.default_rng(0)
    labels = (classes ** rng.random(examples)).astype(int) - 1
    logits = rng.standard_normal((examples, classes), np.float32)
    logits[np.arange(examples), labels] += 3
    return labels, logits


def test_with_known_targets_only_the_classes_that_occur_are_kept():
    labels, logits = words(60, 150_000)
    present = np.unique(labels)
    scores = softmax(np.float64(logits), axis=1)[:, present]
    each = average_precision_score(labels[:, None] == present, scores, average=None)
    tracemalloc.start()
    try:
        curves = curves_of("multiclass", labels, logits, True, all_targets=lambda: labels)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert macro_average(curves) == pytest.approx(each.mean()) and peak < logits.nbytes / 2
    assert [curve.average_precision for curve in curves.shown] == pytest.approx(np.sort(each)[:5])
    assert curves.macro.negatives.sum() == 60 * (len(present) - 1)


def test_without_room_many_classes_are_sampled_to_within_0_002():
    labels, logits = words(8000, 300)
    whole, sampled = (
        curves_of("multiclass", labels, logits, True, room=room) for room in (1 << 30, 0)
    )
    assert 0 < abs(macro_average(sampled) - macro_average(whole)) < 0.002
    assert sampled.macro.negatives.sum() == whole.macro.negatives.sum()
    assert sampled.macro.precisions == pytest.approx(whole.macro.precisions, abs=0.005)


def test_too_many_classes_to_sample_get_a_note(monkeypatch):
    monkeypatch.setattr(precision_recall, "EXACT_SCORES", 10_000)
    collector = PrecisionRecall("multiclass", False)
    collector.add(np.arange(2), np.zeros((2, 8193)))
    assert collector.curves() is None and "at most 8,192 classes" in collector.notes[0]


@pytest.mark.parametrize(
    ("targets", "task", "expected"),
    [
        ([5, -1, 2], "multiclass", [1, -1, 0]),
        ([1, -1, 0], "binary", [1, -1, 0]),
        ([1, -1, 1], "binary", [1, 0, 1]),
        ([1, -1, 0], "regression", [2, 0, 1]),
        ([1, -1, 0], None, [2, 0, 1]),
        ([0.9, -1, 0.1], "binary", [1, -1, 0]),
        ([[0, 1], [-1, -1], [1, 0]], "multiclass", [1, -1, 0]),
        ([[-1, 1], [1, -1]], "multiclass", [1, 0]),
        ([[0.2, 0.8], [0.5, 0.5]], "multiclass", [1, -1]),
        ([[0, 1], [1, -1], [1, 0]], "multilabel", [1, -1, 0]),
        ([[2, 1, -1], [1, -1, -1]], "multiclass", None),
        ([-1, -1], "multiclass", None),
    ],
)
def test_an_unknown_label_is_no_class_for_information(targets, task, expected):
    labels = single_labels(np.array(targets), task)
    assert (labels if labels is None else labels.tolist()) == expected


@pytest.mark.parametrize(
    ("targets", "activation", "task"),
    [
        ([[0, -1], [1, 0]], "sigmoid", "multilabel"),
        ([[0.1], [0.9]], "sigmoid", "binary"),
        ([[0.1, 0.9], [-1, -1]], "softmax", "multiclass"),
        ([[-1], [0], [1]], "tanh", "regression"),
        ([[0.1], [0.2], [0.9]], "sigmoid", "regression"),
    ],
)
def test_under_a_custom_loss_such_labels_need_an_output_of_probabilities(targets, activation, task):
    assert guess_task(np.array(targets), np.zeros(np.shape(targets)), activation) == task


SHAPES = {
    "plain": lambda z: z,
    "tiny": lambda z: z * 1e-30,
    "huge": lambda z: z * 1e30,
    "offset": lambda z: 1000 + z / 100,
    "saturated": lambda z: expit(40 * z),
    "clustered": lambda z: np.round(z) + z * 1e-6,
    "tied": np.round,
    "heavy tails": lambda z: np.sinh(5 * z),
    "drifting": lambda z: z * np.geomspace(1e-6, 1e6, len(z))[:, None],
}


def streamed(truth, scores, batches):
    collector = PrecisionRecall("multilabel", True)
    for pair in zip(np.array_split(truth, batches), np.array_split(scores, batches), strict=True):
        collector.add(*pair)
    return collector.curves()


@pytest.mark.parametrize("order", ["random", "rising", "falling"])
@pytest.mark.parametrize(("seed", "shape"), list(enumerate(SHAPES)))
def test_past_the_limit_any_scores_stay_within_0_002(monkeypatch, seed, shape, order):
    """Each class gets the sample that it would have among a thousand, merged 20 times."""
    monkeypatch.setattr(precision_recall, "EXACT_SCORES", 4000)
    monkeypatch.setattr(precision_recall, "_LARGEST_SAMPLE", 4096)
    rng = np.random.default_rng(seed)
    truth = rng.random((100_000, 1)) < rng.choice([0.002, 0.05, 0.4])
    scores = np.float32(SHAPES[shape](rng.normal(size=truth.shape) + rng.uniform(1, 3) * truth))
    if order != "random":
        rows = np.argsort(scores[:, 0] * (1 if order == "rising" else -1))
        truth, scores = truth[rows], scores[rows]
    [curve] = streamed(truth, scores, 20).shown
    assert curve.average_precision == pytest.approx(exact(truth, scores), abs=0.002)
    assert curve.base_rate == pytest.approx(truth.mean())


@pytest.mark.parametrize("shape", ["tiny", "tied"])
def test_the_smallest_samples_stay_within_0_002_in_the_macro_average(monkeypatch, shape):
    monkeypatch.setattr(precision_recall, "EXACT_SCORES", 10_000)
    monkeypatch.setattr(precision_recall, "_LARGEST_SAMPLE", 512)
    truth, logits = problem(2, "multilabel", 30, examples=20_000)
    scores = SHAPES[shape](logits)
    found = macro_average(streamed(truth, scores, 50))
    assert found == pytest.approx(exact(truth, scores), abs=0.002)


def test_memory_does_not_grow_with_the_scores(monkeypatch):
    monkeypatch.setattr(precision_recall, "EXACT_SCORES", 20_000)
    monkeypatch.setattr(precision_recall, "_LARGEST_SAMPLE", 1024)
    truth, logits = problem(0, "binary", 1, examples=10_000)
    collector = PrecisionRecall("binary", True)
    tracemalloc.start()
    try:
        for _ in range(200):
            collector.add(truth, logits)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 200 * logits.nbytes / 10 and collector.examples == 2_000_000


@pytest.mark.long
def test_over_ten_million_small_logits():
    rng = np.random.default_rng(0)
    truth = rng.random((110_000, 100)) < 0.2
    scores = 1e-5 * (rng.standard_normal(truth.shape, np.float32) + np.float32(0.8) * truth)
    found = macro_average(streamed(truth, scores, 50))
    assert found == pytest.approx(exact(truth, scores), abs=1e-4)


def test_with_many_classes_the_image_shows_the_macro_curve_and_the_worst():
    truth, logits = problem(0, "multiclass", 40, examples=4000)
    logits[:, 17] = -logits[:, 17]
    curves = curves_of("multiclass", truth, logits, True)
    assert [name for name, _, _ in legend_rows(curves)][:2] == ["macro", "class 17"]
    assert len(legend_rows(curves)) == 6
    first, second, again = (precision_recall_png(curves, title) for title in "aba")
    assert Image.open(io.BytesIO(first)).size == (640, 400)
    assert Image.open(io.BytesIO(first)).convert("RGB").getpixel((0, 0)) == (255, 255, 255)
    assert first == again != second  # nothing of an earlier image remains
