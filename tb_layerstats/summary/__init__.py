"""`tf.summary`-style functions that write to the default writer.

They work eagerly and inside `tf.function`, and honour `tf.summary.record_if` and the default step.
"""

from tb_layerstats.summary.ops import audio, figure, histogram, image, pr_curve, scalar

__all__ = ["audio", "figure", "histogram", "image", "pr_curve", "scalar"]
