"""Reduces arrays on an accelerator, so that only a few numbers reach the host."""
