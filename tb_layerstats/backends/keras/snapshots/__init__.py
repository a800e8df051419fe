"""Writes a run's snapshots, and defines their files for replay to read."""
