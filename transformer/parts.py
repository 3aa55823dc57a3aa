"""The protocol for a block's two sublayers: a description of weights, and a pure function."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from transformer.errors import UserError

Params = dict[str, Any]
Spec = dict[str, Any]  # nested dicts with a Weight at each leaf


@dataclass(frozen=True)
class Weight:
    """One array of one layer.

    `axes` names each axis for sharding: "embed", "heads", "mlp", "vocab" or None. `init` is a name, or
    a function of (key, shape). "residual" suits a matrix that writes to the residual stream.
    """

    shape: tuple[int, ...]
    axes: tuple[str | None, ...] | None = None
    init: Literal["normal", "residual", "zeros", "ones"] | Callable[..., Any] = "normal"

    def __post_init__(self) -> None:
        if self.axes is not None and len(self.axes) != len(self.shape):
            raise UserError(f"A Weight of shape {self.shape} needs one name per axis, got {self.axes}.")
        if not callable(self.init) and self.init not in ("normal", "residual", "zeros", "ones"):
            raise UserError(
                f"Unknown init {self.init!r}. Use normal, residual, zeros, ones or a function (key, shape)."
            )


@dataclass(frozen=True, repr=False)
class Part:
    """A sublayer: `weights(config)` gives a dict of Weight; `apply(params, x, config, call)` keeps x's shape.

    Checkpoints record `name` alone.
    """

    name: str
    weights: Callable[..., Spec]
    apply: Callable[..., Any]

    def __repr__(self) -> str:
        return f"Part({self.name!r})"


def name_of(part: Part | Callable[..., Any]) -> str:
    """The name under which a checkpoint records a part or a score_mod."""
    if isinstance(part, Part):
        return part.name
    function = getattr(part, "func", part)  # functools.partial
    return getattr(function, "__name__", type(function).__name__)
