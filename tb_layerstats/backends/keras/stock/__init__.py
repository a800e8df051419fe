"""Everything that `keras.callbacks.TensorBoard` writes."""
