"""See what every layer of a model is doing, in TensorBoard.

The names listed in `__init__.pyi` load on first use, because TensorBoard imports this package at
every start and should not have to wait for a framework.
"""

import lazy_loader

__version__ = "0.3.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
