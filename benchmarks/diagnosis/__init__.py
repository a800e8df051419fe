"""Trains sick and healthy models, and scores the diagnosis: `python -m benchmarks.diagnosis`."""
