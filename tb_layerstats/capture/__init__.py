"""Everything that touches a Keras or TensorFlow model: it hands NumPy arrays to the rest."""
