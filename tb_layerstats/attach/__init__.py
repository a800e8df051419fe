"""Watches what a program trains, without an edit: `tb-layerstats run` and `auto`."""
