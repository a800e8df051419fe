"""The parts of the gradient tap that all engines share."""
