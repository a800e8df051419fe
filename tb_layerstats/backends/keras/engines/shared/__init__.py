"""The tap and the probe that Keras on JAX and on PyTorch share, written in `keras.ops`."""
