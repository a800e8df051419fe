import io

import numpy as np
import pytest
from PIL import Image
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.pr_curve.pr_curves_plugin import PrCurvesPlugin
from tensorboard.util.tensor_util import make_ndarray

from tb_layerstats.figures.png import drawing_png
from tb_layerstats.stats.histogram import even_buckets
from tb_layerstats.stats.precision_recall import THRESHOLDS, dashboard_curve
from tb_layerstats.storage import summaries


@pytest.mark.parametrize(
    ("low", "high", "count", "size"),
    [
        (-0.3, 0.7, 2**24, 4),
        (0, 0, 5, 4),
        (-0.3, 0.7, 2**24 + 1, 8),
        (1, 1 + 1e-6, 5, 8),
        (0.1, 0.1, 5, 8),
        (-1e-44, 1e-44, 5, 8),
        (0, 1e300, 5, 8),
    ],
)
def test_a_histogram_is_narrow_only_where_that_shows_the_same(low, high, count, size):
    buckets = even_buckets(low, high, np.full(30, count))
    stored = make_ndarray(summaries.histogram("tag", buckets).tensor)
    assert stored.itemsize == size and (stored[:, 2] == count).all()
    np.testing.assert_allclose(stored, buckets, rtol=0, atol=(high - low) * 1e-5)


@pytest.mark.parametrize(("examples", "size"), [(2048, 2), (2049, 4)])
def test_the_curve_dashboard_gets_exact_counts(examples, size):
    counts = np.random.default_rng(0).multinomial(examples, [0.5 / THRESHOLDS] * 2 * THRESHOLDS)
    rows = dashboard_curve(*counts.reshape(2, -1))
    stored = make_ndarray(summaries.pr_curve("tag", rows).tensor)
    assert stored.itemsize == size
    shown, exact = (PrCurvesPlugin(TBContext())._make_pr_entry(0, 0, a) for a in (stored, rows))
    for name in ("precision", "recall"):
        np.testing.assert_allclose(shown.pop(name), exact.pop(name), atol=2.5e-4)
    assert shown == exact


def test_a_drawing_keeps_its_pixels():
    rng = np.random.default_rng(0)
    inks, palette = rng.integers(15, size=(5, 8), dtype=np.uint8), rng.bytes(45)
    image = Image.open(io.BytesIO(drawing_png(inks, palette))).convert("RGB")
    np.testing.assert_array_equal(image, np.frombuffer(palette, np.uint8).reshape(-1, 3)[inks])
