"""Pure functions from arrays to numbers, and the catalog of statistics."""

from typing import Any, TypeAlias

Array: TypeAlias = Any
"""An array of NumPy or of any framework, on the host or on a device."""
