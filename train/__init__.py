"""The trainer: `fit(Recipe(...))`, which is also what the `transformer train` command calls."""

import lazy_loader

# The names in __init__.pyi load on first use, so that `transformer --help` does not import JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
