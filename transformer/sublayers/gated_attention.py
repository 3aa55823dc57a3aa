"""Attention whose output passes through a sigmoid gate (Qiu et al., 2025), as in Qwen3-Next and Qwen3.5."""

from dataclasses import dataclass

import jax
from jaxtyping import Array, Float

from transformer import ops
from transformer.config import Config
from transformer.docstrings import lists_settings
from transformer.functional.block import ATTENTION
from transformer.functional.call import Call
from transformer.parts import Params, PartWithSettings, Spec


@lists_settings
@dataclass(frozen=True)
class GatedAttention(PartWithSettings):
    """Attention with a sigmoid gate on its output, as in Qwen3-Next, as an `attention_part`.

    Each token chooses how much of each column of each head's output to let through.

    Example:
        >>> import jax, transformer as tj
        >>> config = tj.Config(vocab_size=100, positions="rotary", attention_part=tj.GatedAttention(rope_fraction=0.25))
        >>> params = tj.init_params(jax.random.key(0), config)
    """

    rope_fraction: float = ops.setting(1.0, "share of each head's columns that RoPE turns", 1e-3, 1)

    name = "gated_attention"
    typed_weights = True

    def weights(self, config: Config) -> Spec:
        ops.rope_width(config, self.rope_fraction)  # so that it is refused before any weight is made
        spec = ATTENTION.weights(config)
        return spec | {"gate": dict(spec["q"])}

    def apply(self, params: Params, x: Float[Array, "B T D"], config: Config, call: Call) -> Float[Array, "B T D"]:
        q, k, v = (ops.heads(params, name, x, config) for name in ("q", "k", "v"))
        width = ops.rope_width(config, self.rope_fraction)
        mixed = call.attend(call.rotate(q, width), call.rotate(k, width), v, rotate=False)
        gate = call.tap("attn_gate", jax.nn.sigmoid(ops.linear(params["gate"], x)).reshape(mixed.shape))
        return ops.linear(params["out"], (gate * mixed).reshape(*x.shape[:2], -1))
