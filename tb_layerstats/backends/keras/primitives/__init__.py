"""The basic operations on tensors, traces and processes of the framework under Keras."""
