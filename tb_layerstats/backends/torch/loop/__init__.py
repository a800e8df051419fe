"""Follows a training loop: hooks become events, and each concern listens for itself.

`calls`, `backward`, `optimizers` and `steps` send the events of `events`. The others listen.
"""
