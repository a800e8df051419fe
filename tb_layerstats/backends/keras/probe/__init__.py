"""The parts of the activation probe that all engines share."""
