"""The tap, the probe and the way into `fit()` for each framework that Keras runs on."""
