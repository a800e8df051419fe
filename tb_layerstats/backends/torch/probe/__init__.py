"""Runs fixed examples through a model, for its activations."""
