"""Turns the hooks and step functions of `fit()` into the events of a `TrainingRun`."""
