"""The trainer: `fit(Recipe(...))`, which is also what the `transformer train` command calls."""

from typing import TYPE_CHECKING, Any

from train.recipe import Recipe

if TYPE_CHECKING:
    from train.loop import Run, fit

__all__ = ["Recipe", "Run", "fit"]


def __getattr__(name: str) -> Any:
    if name in ("Run", "fit"):  # on first use, so that `transformer --help` does not import JAX
        from train import loop

        return getattr(loop, name)
    raise AttributeError(f"module 'train' has no attribute {name!r}")
