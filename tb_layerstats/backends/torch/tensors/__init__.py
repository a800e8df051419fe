"""Moves, copies and reduces tensors without making the host wait for a device."""
