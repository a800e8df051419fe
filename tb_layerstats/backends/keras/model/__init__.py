"""Reads a model's layers, variables and arrays, and intercepts its calls."""
