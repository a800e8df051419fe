"""A file for each rule and hint. docs/diagnosis.md says how to add one."""
