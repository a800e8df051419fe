"""TensorFlow's own variables, data and seeds, which a program may use on any engine.

Only `lookup.py` can be imported where TensorFlow is not installed.
"""
