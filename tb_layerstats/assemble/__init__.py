"""What goes into a measurement: the one path of the callback, `Recorder`, `inspect` and replay."""
