"""The programs, by framework and by where their fault lies."""
