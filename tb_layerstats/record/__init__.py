"""The record of one measurement: the one contract between the writer and every reader."""
