"""The parts of the `LayerStats` callback."""
