"""A model's modules and weights, and safe ways to listen to it and to run it."""
