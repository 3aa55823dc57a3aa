"""Transformers in JAX: pure functions, Flax modules, pretrained models and a trainer.

Start with `load` for a pretrained model, with `Config`, `init_params` and `forward` for one of your own, and with `fit`
to train. Each name loads on first use, so importing this package starts nothing, not even JAX.
"""

import lazy_loader

from transformer.own_train_script import refuse_self_import as _refuse_self_import

_refuse_self_import()

_load, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
# A star import should load neither Flax nor the trainer, and should not take the name `train`.
__all__ = [name for name in _names if name not in ("linen", "nnx", "train", "fit", "Recipe")]


def __getattr__(name: str) -> object:
    if name not in _names:
        from transformer.foreign_names import PACKAGE
        from transformer.unknown_names import advise

        raise AttributeError(f"transformer has no {name!r}. {advise(name, _names, PACKAGE, otherwise='')}")
    return _load(name)
