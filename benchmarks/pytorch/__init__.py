"""The benchmarks of `watch`."""
