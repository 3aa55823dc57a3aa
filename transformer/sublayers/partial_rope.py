"""Attention whose rotary positions turn only the first columns of each head, as in Phi-3."""

import math
from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array, Float

from transformer import ops
from transformer.config import Config
from transformer.docstrings import lists_settings
from transformer.errors import UserError
from transformer.functional.block import ATTENTION
from transformer.functional.call import Call
from transformer.parts import Params, PartWithSettings, Spec


@lists_settings
@dataclass(frozen=True)
class PartialRope(PartWithSettings):
    """Attention with RoPE on only a fraction of each head's dimensions, as an `attention_part`.

    With `short_factors` it is LongRoPE (Ding et al., 2024), within the original context.

    A longer text would give all its tokens the long factors, the earliest too, which no causal model can do.

    Example:
        >>> import jax, transformer as tj
        >>> config = tj.Config(vocab_size=100, positions="rotary", attention_part=tj.PartialRope(fraction=0.5))
        >>> params = tj.init_params(jax.random.key(0), config)
    """

    fraction: float = ops.setting(0.5, "the share of a head's columns that turn", 0, 1)
    short_factors: tuple[float, ...] = ops.setting((), "LongRoPE: how far each wave stretches")
    long_factors: tuple[float, ...] = ops.setting((), "LongRoPE: the same for longer texts; only an export uses them")
    original_len: int = ops.setting(4096, "LongRoPE: the context that the short factors serve", 2, 2**24)
    factor: float = ops.setting(1.0, "LongRoPE: the long context over the original one", 1e-9, 1e9)

    name = "partial_rope"
    typed_weights = True

    def __post_init__(self) -> None:
        for field in ("short_factors", "long_factors"):
            factors = getattr(self, field)
            if not isinstance(factors, list | tuple) or not all(isinstance(x, int | float) and x > 0 for x in factors):
                raise UserError(f"LongRoPE's {field} must be a list of positive numbers, got {factors!r:.60}.")
            object.__setattr__(self, field, tuple(map(float, factors)))
        super().__post_init__()

    @property
    def amplitude(self) -> float:
        """LongRoPE's factor on the cosines and sines."""
        return math.sqrt(1 + math.log(max(self.factor, 1), self.original_len))

    def frequencies(self, config: Config) -> ops.Frequencies:
        radians, amplitude = ops.rope_frequencies(config, ops.rope_width(config, self.fraction))
        factors = self.short_factors or (1.0,) * len(radians)
        if len(factors) != len(radians):
            raise UserError(f"LongRoPE needs {len(radians)} short_factors, one for each wave. Got {len(factors)}.")
        if self.short_factors and config.max_len > self.original_len:
            raise UserError(
                f"LongRoPE is supported only within its original context of {self.original_len} tokens, "
                f"and max_len is {config.max_len}."
            )
        stretched = tuple(wave / factor for wave, factor in zip(radians, factors, strict=True))
        return ops.Frequencies(stretched, amplitude * self.amplitude)

    def weights(self, config: Config) -> Spec:
        self.frequencies(config)  # so that settings that do not fit are refused before any weight is made
        return ATTENTION.weights(config)

    def apply(self, params: Params, x: Float[Array, "B T D"], config: Config, call: Call) -> Float[Array, "B T D"]:
        q, k, v = (ops.heads(params, name, x, config) for name in "qkv")
        q, k = (call.rotate(heads, frequencies=self.frequencies(config)) for heads in (q, k))
        mixed = call.attend(q, k, v, rotate=False)
        if self.short_factors:  # forward takes any length, and under jit nothing can raise
            mixed = jnp.where(call.positions[..., None, None] < self.original_len, mixed, jnp.nan)
        return ops.linear(params["out"], mixed.reshape(*x.shape[:2], -1))
