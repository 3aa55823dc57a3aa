"""A small, exact and fast transformer for JAX.

__init__.pyi lists the public names. Each loads on first use, so importing this package starts nothing, not even JAX.
"""

import lazy_loader

from transformer.own_train_script import refuse_self_import as _refuse_self_import

_refuse_self_import()

__getattr__, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
# A star import should load neither Flax nor the trainer, and should not take the name `train`.
__all__ = [name for name in _names if name not in ("linen", "nnx", "train", "fit", "Recipe")]
