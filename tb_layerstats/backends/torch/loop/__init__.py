"""Follows a training loop: hooks become events, and each part listens for itself."""
