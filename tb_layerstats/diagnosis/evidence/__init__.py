"""What several rules read from a run, worked out once."""
