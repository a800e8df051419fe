"""Counting steps, and planning measurements and their gradient windows."""
