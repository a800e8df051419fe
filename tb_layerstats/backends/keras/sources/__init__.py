"""The lines of a Keras program at which its parts are made and used, for `Finding.source`.

A fault in the data is blamed on `fit()`, and a loss or optimizer that a string names on
`compile()`. A default initializer is never blamed. A loss of the user's is blamed where it returns,
and a rate where its schedule is made. A `log`, `sqrt`, `softmax` or `stop_gradient` in the user's
function is found by its name, if just one line there calls it.

Without `run` or `auto`, the layers of a `Sequential` or functional model have no line, as Keras
keeps none. `compile()` then has one only if it is sure to have run before `fit()` in the same
function or file.
"""
