"""Snapshots of a training run, and going back to them.

The command line imports this package, and must not pay for TensorFlow: it stays empty.
"""
