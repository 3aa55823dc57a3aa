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
    """The description of one weight array in one layer. A part's `weights` returns a dict of these.

    Args:
        shape: The array's shape, without a layer axis.
        axes: A name for each axis, for sharding: "embed", "heads", "mlp", "vocab", "experts" or None.
        init: "normal", "zeros", "ones", a function of (key, shape), or "residual" for a matrix that writes to the
            residual stream.

    Example:
        >>> import transformer as tj
        >>> tj.Weight((128, 512), ("embed", "mlp")).init
        'normal'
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
    """A custom layer, which replaces attention or the feed-forward network in a Config's blocks.

    `ATTENTION`, `FEED_FORWARD` and `EXPERTS` are the default ones, and docs/layers.md lists the other built-in parts.
    A checkpoint records a part's name and settings, and never its code.

    Args:
        name: The name that checkpoints and messages use.
        weights: A function from a Config to a nested dict of `Weight`, for one layer.
        apply: A pure function of (params, x, config, call), where `call` is a `Call`. x and the result are both
            [batch, length, d_model].
        state: For a recurrent layer, a function of (config, batch) that gives its initial state, as arrays with a
            leading batch axis.
        settings: Hyperparameters to record. Those of a `functools.partial` or a dataclass are found without this.
        typed_weights: Promises that `apply` multiplies by each "kernel", and each expert's matrix, only through
            `tj.ops`. They may then stay in int8, or keep their LoRA adapters unmerged.
        owns_residual: The block adds no norm and no residual connection. `apply` takes the residual stream and
            returns it.

    Example:
        >>> import jax, numpy as np, transformer as tj
        >>> def weights(config):
        ...     return {"kernel": tj.Weight((config.d_model, config.d_model), init="residual")}
        >>> def apply(params, x, config, call):
        ...     return jax.nn.relu(x) @ params["kernel"]
        >>> config = tj.Config(vocab_size=100, feed_forward_part=tj.Part("one_matrix", weights, apply))
        >>> tj.forward(tj.init_params(jax.random.key(0), config), [[5, 6, 7]], config).logits.shape
        (1, 3, 100)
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
    """A `Part` written as a frozen dataclass, whose fields are its settings.

    `weights`, `apply` and any `state` are its methods. `name`, `typed_weights` and `owns_residual` are class
    attributes without annotations. Two parts with equal settings are equal, so they share compiled programs.

    Example:
        >>> import dataclasses, jax, transformer as tj
        >>> @dataclasses.dataclass(frozen=True)
        ... class Scaled(tj.PartWithSettings):
        ...     factor: float = 0.5
        ...     name = "scaled"
        ...     def weights(self, config):
        ...         return tj.FEED_FORWARD.weights(config)
        ...     def apply(self, params, x, config, call):
        ...         return self.factor * tj.FEED_FORWARD.apply(params, x, config, call)
        >>> config = tj.Config(vocab_size=100, feed_forward_part=Scaled(factor=0.1))
        >>> tj.forward(tj.init_params(jax.random.key(0), config), [[5, 6, 7]], config).logits.shape
        (1, 3, 100)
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
