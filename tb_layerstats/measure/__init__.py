"""Statistics as pure NumPy functions. Nothing here knows a framework."""
