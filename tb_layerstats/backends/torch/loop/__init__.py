"""Follows a training loop: hooks become events, and each concern listens for itself.

`calls`, `backward`, `optimizers` and `steps` send the events of `events`. The others listen.

A fault in one listener is a warning, and the others still hear. A quick step feels every call, so a
listener `ignore`s the events that it has no use for at present.
"""
