"""The public summary functions. Each returns whether it wrote anything."""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike
from tensorboard.compat.proto.summary_pb2 import SummaryMetadata

from tb_layerstats.arguments import whole_number
from tb_layerstats.figures.png import figure_png
from tb_layerstats.stats import precision_recall
from tb_layerstats.stats.histogram import BUCKETS
from tb_layerstats.stats.histogram import histogram as bucketed
from tb_layerstats.storage import summaries
from tb_layerstats.summary.private import summary_ops_v2

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Data: TypeAlias = ArrayLike | tf.Tensor | tf.Variable
Int: TypeAlias = int | tf.Tensor | tf.Variable | None
_no_autograph = tf.autograph.experimental.do_not_convert


@_no_autograph
def scalar(name: str, data: Data, step: Int = None, description: str | None = None) -> tf.Tensor:
    """Writes one real number."""

    def tensor() -> tf.Tensor:
        value = tf.cast(_real("scalar", data), tf.float32)
        if value.shape.num_elements() not in (1, None):
            raise ValueError(
                f"scalar {name!r} needs one number, but has shape {value.shape}. "
                "Reduce it, or use histogram()."
            )
        return tf.reshape(value, [])

    return _write(name, tensor, step, summaries.metadata("scalars", description))


@_no_autograph
def histogram(
    name: str,
    data: Data,
    step: Int = None,
    buckets: Int = None,
    description: str | None = None,
) -> tf.Tensor:
    """Writes the buckets of `tf.summary.histogram`, in bounded memory, without NaN and Inf."""
    if not tf.is_tensor(buckets):
        buckets = BUCKETS if buckets is None else whole_number("buckets", buckets, 0)

    def tensor() -> Data:
        arguments = [_real("histogram", data), buckets]
        return _in_numpy(lambda array, n: bucketed(array, max(int(n), 0)), arguments, tf.float64)

    return _write(name, tensor, step, summaries.metadata("histograms", description))


@_no_autograph
def image(
    name: str,
    data: Data,
    step: Int = None,
    max_outputs: Int = 3,
    description: str | None = None,
) -> tf.Tensor:
    """Writes images of shape (k, height, width, 1 to 4 channels): uint8, or floats in [0, 1]."""
    images = _ranked("image", data, "(k, height, width, channels)")[:max_outputs]
    return tf.summary.image(name, images, step, tf.shape(images)[0], description)


@_no_autograph
def audio(
    name: str,
    data: Data,
    sample_rate: Int,
    step: Int = None,
    max_outputs: Int = 3,
    encoding: str | None = None,
    description: str | None = None,
) -> tf.Tensor:
    """Writes clips of shape (k, frames, channels), with values in [−1, 1]."""
    if encoding not in (None, "wav"):
        raise ValueError(f'encoding must be "wav" or None. Received: encoding={encoding!r}')
    clips = tf.cast(_ranked("audio", data, "(k, frames, channels)")[:max_outputs], tf.float32)
    rate = tf.cast(sample_rate, tf.int32)
    return tf.summary.audio(name, clips, rate, step, tf.shape(clips)[0], encoding, description)


@_no_autograph
def pr_curve(name: str, labels: Data, scores: Data, step: Int = None) -> tf.Tensor:
    """Writes a curve for the PR dashboard, from true/false labels and scores in [0, 1].

    Scores that are NaN or Inf are left out; others outside the range count as 0 or 1.
    """

    def curve(truth: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        if truth.size != probabilities.size:
            raise ValueError(
                f"pr_curve {name!r} needs one label for each score. Received shapes {truth.shape} "
                f"and {probabilities.shape}. For several classes, pass one-hot labels."
            )
        finite = np.isfinite(probabilities.ravel())
        positive, probabilities = truth.ravel()[finite] > 0, probabilities.ravel()[finite]
        return precision_recall.dashboard_curve(
            precision_recall.threshold_counts(probabilities, positive),
            precision_recall.threshold_counts(probabilities, ~positive),
        )

    def tensor() -> Data:
        return _in_numpy(curve, [_real("pr_curve", labels), _real("pr_curve", scores)], tf.float32)

    return _write(name, tensor, step, summaries.metadata("pr_curves"))


@_no_autograph
def figure(name: str, figure: "Figure", step: Int = None) -> tf.Tensor:
    """Writes a matplotlib figure as an image, and leaves it open. Eager only."""
    if not tf.executing_eagerly():
        raise RuntimeError(
            "figure() cannot run inside tf.function, where it would draw only once. "
            "Call it from the Python loop."
        )
    if not hasattr(figure, "savefig"):
        raise TypeError(f"figure must be a matplotlib Figure. Received: {type(figure).__name__}")
    images = summaries.metadata("images")
    return _write(name, lambda: summaries.image_strings(figure_png(figure)), step, images)


def _write(name: str, tensor: Callable[[], Data], step: Int, about: SummaryMetadata) -> tf.Tensor:
    with summary_ops_v2.summary_scope(name) as (tag, _):
        return summary_ops_v2.write(tag, tensor, step, about)


def _real(function: str, data: Data) -> tf.Tensor:
    """Returns a tensor or an array, if it holds real numbers. Eager data is not copied."""
    if isinstance(data, tf.RaggedTensor):
        data = data.flat_values
    if tf.executing_eagerly() and not tf.is_tensor(data):
        data = np.asarray(data)
        real = data.dtype.kind in "biuf" or data.dtype.name.startswith(("bfloat", "float8"))
    else:
        data = tf.stop_gradient(data)
        real = data.dtype.is_floating or data.dtype.is_integer or data.dtype.is_bool
    if not real:
        raise TypeError(f"{function}() needs real numbers. Received dtype {data.dtype.name}.")
    return data


def _ranked(function: str, data: Data, layout: str) -> tf.Tensor:
    tensor = tf.convert_to_tensor(_real(function, data))
    if tensor.shape.rank not in (None, layout.count(",") + 1):
        raise ValueError(f"{function}() needs shape {layout}. Received shape {tensor.shape}.")
    return tensor


def _in_numpy(function: Callable[..., np.ndarray], arguments: list[Data], dtype: tf.DType) -> Data:
    if tf.executing_eagerly():
        return function(*map(np.asarray, arguments))
    return tf.numpy_function(function, arguments, dtype, stateful=False)
