"""One package for each framework. Each is imported only when a model of its kind is given."""
