"""Tells experiment trackers, such as W&B, of a directory that is about to get event files.

A tracker learns of directories by putting a subclass in the place of TensorBoard's own writer.
"""

import sys


def are_listening() -> bool:
    return len(_writers()) > 1


def announce(directory: str) -> None:
    """Calls the trackers' constructors, and stops short of TensorBoard's, which starts a file."""
    if are_listening():
        newest, *_, stock = _writers()
        unopened = type("Unopened", (stock,), {"__init__": lambda *_, **__: None})
        type("Announcer", (newest, unopened), {})(directory)


def _writers() -> tuple[type, ...]:
    """The trackers' classes, and then TensorBoard's. Its module would import TensorFlow."""
    module = sys.modules.get("tensorboard.summary.writer.event_file_writer")
    return getattr(getattr(module, "EventFileWriter", object), "__mro__", ())[:-1]
