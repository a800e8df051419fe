"""Listens in on TensorFlow's functions and tapes, as `keras/intercept.py` does on layers."""

import tensorflow as tf

from tb_layerstats.backends.keras.model.intercept import Method

function_calls = Method("__call__", lambda: [type(tf.function(id))]).listen
gradient_calls = Method("gradient", lambda: [tf.GradientTape]).listen
watch_calls = Method("watch", lambda: [tf.GradientTape]).listen
