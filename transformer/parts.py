"""The protocol for a block's two sublayers: a description of weights, a pure function, and any state that it keeps."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from transformer.errors import UserError
from transformer.settings import check_settings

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


@dataclass(frozen=True)
class UnderItsConfig:
    """A part's function, whose `call` follows the Config handed with it. So a part that wraps another can change it."""

    function: Callable[..., Any]

    def __call__(self, params: Any, x: Any, config: Any, call: Any, *more: Any, **named: Any) -> Any:
        if hasattr(call, "under"):  # a user's own test may have no call to give
            call = call.under(config)
        return self.function(params, x, config, call, *more, **named)


def own_function(apply: Callable[..., Any]) -> Callable[..., Any]:
    """A part's `apply` as its author wrote it."""
    return apply.function if isinstance(apply, UnderItsConfig) else apply


@dataclass(frozen=True, repr=False)
class Part:
    """A sublayer: `weights(config)` gives a dict of Weight; `apply(params, x, config, call)` keeps x's shape.

    A checkpoint records its name and its settings, and never its code. Those of a `functools.partial` or a
    dataclass are found. State in `settings` what a closure hides.

    `state(config, batch)` gives the first value of what the part remembers between tokens: arrays with a leading
    batch axis. With `typed_weights`, each "kernel" and each expert's matrix may arrive as int8 or with LoRA's factors,
    for `tj.ops` to multiply by. With `owns_residual`, the block adds no norm and no sum: `apply` takes the residual
    stream and returns it.
    """

    name: str
    weights: Callable[..., Spec]
    apply: Callable[..., Any]
    state: Callable[..., Any] | None = None
    settings: Mapping[str, Any] = field(default_factory=dict, hash=False, kw_only=True)
    typed_weights: bool = field(default=False, kw_only=True)
    owns_residual: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        try:
            settings = dict(self.settings)
            hash(tuple(settings.values()))  # a Config is a static argument of jit
        except (TypeError, ValueError):
            raise UserError(
                f"A Part's settings must be a dict of hashable values, such as tuples, got {self.settings!r}."
            ) from None
        if self.state is not None and not callable(self.state):
            raise UserError(f"A Part's state must be a function of (config, batch), got {self.state!r:.60}.")
        object.__setattr__(self, "settings", settings)
        object.__setattr__(self, "apply", UnderItsConfig(own_function(self.apply)))

    def __repr__(self) -> str:
        return f"Part({self.name!r})"


@dataclass(frozen=True, repr=False)
class PartWithSettings(Part):
    """A Part as a class. A subclass is a frozen dataclass whose fields are its settings.

    `weights`, `apply` and any `state` are its methods. `name`, `typed_weights` and `owns_residual` are class
    attributes without annotations. Two with equal settings are equal, so they share compiled programs.
    """

    name: str = field(init=False, compare=False, repr=False)
    weights: Callable[..., Spec] = field(init=False, compare=False, repr=False)
    apply: Callable[..., Any] = field(init=False, compare=False, repr=False)
    state: Callable[..., Any] | None = field(init=False, compare=False, repr=False)
    settings: Mapping[str, Any] = field(default_factory=dict, init=False, compare=False, repr=False)
    typed_weights: bool = field(init=False, compare=False, repr=False)
    owns_residual: bool = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        check_settings(self, f"{self.name}'s ")
        super().__post_init__()
