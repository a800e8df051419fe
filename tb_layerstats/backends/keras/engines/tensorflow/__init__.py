"""Takes gradients and activations out of TensorFlow's traces."""
