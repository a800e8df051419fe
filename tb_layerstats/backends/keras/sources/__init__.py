"""The lines of a Keras program at which its parts are made and used, for `Finding.source`."""
