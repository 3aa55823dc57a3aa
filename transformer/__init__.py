"""A small, exact and fast transformer for JAX.

__init__.pyi lists the public names. Each loads on first use, so importing this package starts nothing, not even JAX.
"""

import lazy_loader

__getattr__, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
__all__ = [name for name in _names if name not in ("linen", "nnx")]  # a star import should not load Flax
