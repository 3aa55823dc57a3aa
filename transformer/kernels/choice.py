"""Which attention back end serves a call, and why."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from jaxtyping import Array

from transformer.config import Config
from transformer.devices import Chip
from transformer.errors import UserError
from transformer.functional.masks import Mask
from transformer.kernels import cudnn_calls
from transformer.kernels.blockwise import blockwise, staircase
from transformer.kernels.cudnn import cudnn
from transformer.kernels.splash import splash

BLOCKWISE_FROM = 2048  # queries; below this the scores are cheap to keep
STAIRCASE_FROM = 256  # queries; below this, skipping the future saves a CPU nothing


class Kernel(Protocol):
    """Attention over [B,T,H,K] queries and [B,G,S,K] keys and values. It may call `plain` on all or part of them."""

    def __call__(self, q: Array, k: Array, v: Array, mask: Mask, plain: Callable[..., Array]) -> Array: ...


def whole(q: Array, k: Array, v: Array, mask: Mask, plain: Callable[..., Array]) -> Array:
    return plain(q, k, v, mask)


KERNELS: dict[str, Kernel] = {"plain": whole, "blockwise": blockwise, "cudnn": cudnn, "splash": splash}
FUSED = {"gpu": "cudnn", "tpu": "splash"}


@dataclass(frozen=True)
class Needs:
    """What one call asks of a back end."""

    chip: Chip
    length: int | None  # None if it is symbolic, for jax.export
    head_sizes: tuple[int, int] | None = None  # of the queries and of the values; None: the Config's
    square: bool = True  # no cache and no cross-attention
    dropout: bool = False
    pattern: bool = False
    hooks: bool = False  # scores or weights are captured or edited
    sinks: bool = False


def _obstacle(name: str, config: Config, needs: Needs) -> str | None:
    """Why a back end cannot serve a call, or None if it can."""
    if name == "plain":
        return None
    if needs.length is None:
        return "it needs a known length, not a symbolic one"
    chip = needs.chip
    size, value_size = needs.head_sizes or (config.head_size, config.head_size)
    obstacles: dict[str, object] = {}
    if name == "cudnn":
        version, is_hopper = cudnn_calls.version(), int(chip.capability) == 9
        largest = 256 if is_hopper else 128
        has_half_tile = is_hopper and needs.length % 128 == 64 and version < cudnn_calls.HALF_TILES_FROM
        obstacles |= {
            "it needs an NVIDIA GPU of compute capability 8 or more, such as an A100": chip.capability < 8,
            "it needs dtype bfloat16": config.dtype != "bfloat16",
            "it needs cuDNN 9.15 or newer": version < cudnn_calls.SOUND_FROM,
            f"it needs a head size that is a multiple of 8, up to {largest}": size % 8 or size > largest,
            f"on this card it needs cuDNN 9.26 or newer for a length of {needs.length}": has_half_tile,
            "it needs an even length": needs.length % 2,
            "this version of JAX calls it in a way that is new to this library": not cudnn_calls.is_known(),
        }
    obstacles["attn_scores and attn_weights exist only in plain attention"] = needs.hooks
    if name in FUSED.values():
        obstacles |= {
            "it has no score_mod": config.score_mod is not None,
            "it has no attention sinks": needs.sinks,
            "it has no relative_buckets": config.relative_buckets,
            "it has no attention_cap": config.attention_cap is not None,
            "it has no dropout on attention weights (set attention_dropout=0)": needs.dropout,
            "it needs values of the same size as the keys": size != value_size,
            "it serves neither a cache nor cross-attention": not needs.square,
        }
    if name == "splash":
        obstacles |= {
            "it needs a TPU": chip.platform == "gpu",  # a CPU interprets it, for tests
            "it needs dtype bfloat16 on a TPU": chip.platform == "tpu" and config.dtype != "bfloat16",
            f"it needs a length that is a multiple of 128, not {needs.length}": needs.length % 128,
            "it takes no attention_mask": needs.pattern,
        }
    return next((reason for reason, applies in obstacles.items() if applies), None)


def unfused_backend(length: int | None) -> str:
    return "blockwise" if length is not None and length >= BLOCKWISE_FROM else "plain"


def choose_backend(config: Config, needs: Needs) -> tuple[str, str]:
    """The back end for a call, and the reason. `auto` falls back; an explicit choice raises."""
    if config.attention != "auto":
        if obstacle := _obstacle(config.attention, config, needs):
            raise UserError(f"attention={config.attention} cannot serve this call: {obstacle}. Use auto.")
        return config.attention, "as asked"
    fused = FUSED.get(needs.chip.platform)
    reason = "a CPU has no fused kernel"
    if fused:
        obstacle = _obstacle(fused, config, needs)
        if obstacle is None:
            return fused, f"the {needs.chip.platform.upper()}'s fused kernel serves this model"
        reason = f"not {fused}, because {obstacle}"
    if unfused_backend(needs.length) == "blockwise" and not needs.hooks:
        return "blockwise", f"{reason}, and {needs.length} tokens make the full scores too large"
    return "plain", reason


def choose_kernel(config: Config, needs: Needs) -> Kernel:
    backend, _ = choose_backend(config, needs)
    free = backend == "plain" and config.attention == "auto" and needs.chip.platform == "cpu" and not needs.hooks
    long_and_causal = config.causal and needs.square and (needs.length or 0) >= STAIRCASE_FROM
    return staircase if free and long_and_causal else KERNELS[backend]
