"""What cross-attention reads: the encoded source, or the keys and values that a cache has made of it."""

from dataclasses import dataclass

import jax
from jaxtyping import Array, Bool, Float, Int

from transformer.functional.exporting import exportable

SourceHeads = tuple[Float[Array, "B G S K"], Float[Array, "B G S K"]]  # one layer's keys and values


@exportable
@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Source:
    """It has `hidden` or `layers`. With N times fewer rows than the decoder, each serves N neighbours, as beams do."""

    hidden: Float[Array, "B S D"] | None
    layers: tuple[SourceHeads, ...] | None
    real: Bool[Array, "B S"] | None
    segments: Int[Array, "B S"] | None = None
