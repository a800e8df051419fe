"""How the stock output is written where TensorFlow is installed. `keras/plain.py` is its twin."""

import tensorflow as tf

from tb_layerstats.backends.keras.engines.tensorflow.batch_summaries import BatchSummaries
from tb_layerstats.summary.private import default_writer
from tb_layerstats.summary.writer import RunWriter

__all__ = ["ERRORS", "BatchSummaries", "RunWriter", "default_writer", "summary"]

ERRORS = (tf.errors.OpError,)
summary = tf.summary
