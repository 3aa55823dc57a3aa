"""Checks of the arrays that callers pass in. Values are checked when known; shapes always."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from transformer.config import Config
from transformer.errors import UserError


def concrete(x: Any) -> np.ndarray | None:
    """An array's values, or None if they are traced or live on another host."""
    if x is None or isinstance(x, jax.core.Tracer) or not getattr(x, "is_fully_addressable", True):
        return None
    return np.asarray(x)


def as_array(name: str, x: Any) -> Any:
    """Lists become one array, where jit would make each number an argument."""
    if x is None or isinstance(x, jax.Array | np.ndarray):
        return x
    try:
        return jnp.asarray(x)
    except (TypeError, ValueError):
        raise UserError(f"{name} must be a rectangular array of numbers. Pad short rows, and pass mask.") from None


def broadcasts(shape: tuple[int, ...], full: tuple[int, ...]) -> bool:
    """Whether an array of this shape stretches to the full one."""
    from_the_end = zip(reversed(shape), reversed(full), strict=False)
    return len(shape) <= len(full) and all(size in (1, wanted) for size, wanted in from_the_end)


def check_range(name: str, ids: Any, size: int, real: Any = None, hint: str = "") -> None:
    """JAX clamps or wraps a bad index without a word."""
    values, counted = concrete(ids), concrete(True if real is None else real)
    if values is None or counted is None:
        return
    bad = ((values < 0) | (values >= size)) & (counted != 0)
    if bad.any():
        first = np.broadcast_to(values, bad.shape)[bad][0]
        raise UserError(f"{name} {first} is out of range: it must be from 0 to {size - 1}.{hint}")


def check_ids(name: str, ids: Any, shape: tuple[int, ...] | None = None) -> None:
    if ids is None:
        return
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise UserError(f"{name} must hold integers, got {ids.dtype}.")
    if shape is None and (ids.ndim != 2 or 0 in ids.shape):
        raise UserError(
            f"{name} must be [batch, length] and not empty, got {ids.shape}. For a single sequence, add a batch axis."
        )
    if shape is not None and ids.shape not in (shape, (1, shape[1])):
        raise UserError(f"{name} must be [batch, length] = {shape}, got {ids.shape}.")


def as_mask(name: str, mask: Any, shape: tuple[int, ...]) -> Any:
    """A boolean or 0/1 mask as booleans of this shape."""
    mask = as_booleans(name, mask, shape)
    return mask if mask is None or mask.shape == shape else jnp.broadcast_to(mask, shape)


def as_booleans(name: str, mask: Any, shape: tuple[int, ...]) -> Any:
    """The same, but one row that stands for all stays one row."""
    if mask is None:
        return None
    mask = as_array(name, mask)
    if jnp.issubdtype(mask.dtype, jnp.floating):
        raise UserError(f"{name} must be boolean or 0/1 integers, got {mask.dtype}. True or 1 means attend.")
    if mask.shape not in (shape, (1, *shape[1:])):
        hints = {
            "mask": " A [B,T,S] pattern goes in attention_mask, and a context's padding in context_mask.",
            "attention_mask": " The [B,T] padding mask that transformers calls attention_mask is mask here.",
        }
        raise UserError(f"{name} must have shape {shape}, got {mask.shape}.{hints.get(name, '')}")
    return mask.astype(bool)


def as_hidden(name: str, x: Any, config: Config) -> Float[Array, "B T D"]:
    """Vectors in the compute dtype."""
    check_hidden(name, x, config)
    return jnp.asarray(x, config.dtype)


def check_hidden(name: str, x: Any, config: Config) -> None:
    if x.ndim != 3 or x.shape[-1] != config.d_model or not jnp.issubdtype(x.dtype, jnp.floating):
        raise UserError(
            f"{name} must be floats of shape [batch, length, d_model={config.d_model}], got {x.dtype} {x.shape}."
        )
