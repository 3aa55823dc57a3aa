"""Gemma 4's attention: normalised values, slow waves that stand still, and keys that later layers may borrow."""

from dataclasses import dataclass
from typing import Literal

from jaxtyping import Array, Float

from transformer import ops
from transformer.config import Config
from transformer.functional.block import ATTENTION
from transformer.functional.call import Call
from transformer.parts import Params, PartWithSettings, Spec


@dataclass(frozen=True)
class GemmaAttention(PartWithSettings):
    """A layer that borrows attends to the keys and values of the last layer that lends and has the same window."""

    fraction: float = ops.setting(1.0, "the share of the rotary waves that turn, from the fastest", 0, 1)
    keys_as_values: bool = ops.setting(False, "the values come from the keys' matrix")
    sharing: Literal["none", "lends", "borrows"] = ops.setting("none", "what it does with keys and values")

    name = "gemma_attention"
    typed_weights = True

    def weights(self, config: Config) -> Spec:
        unused = ["v"] if self.keys_as_values else []
        if self.sharing == "borrows":
            unused = ["k", "k_norm", "v"]
        return {name: weights for name, weights in ATTENTION.weights(config).items() if name not in unused}

    def apply(self, params: Params, x: Float[Array, "B T D"], config: Config, call: Call) -> Float[Array, "B T D"]:
        shared = f"keys and values for window={config.window}"
        q = self._rotate(ops.heads(params, "q", x, config), config, call)
        if self.sharing == "borrows":
            mixed = call.attend_to(q, shared, rotate=False)
        else:
            k = ops.heads(params, "k", x, config.replace(qk_norm=False))
            v = k if self.keys_as_values else ops.heads(params, "v", x, config)
            if config.qk_norm:
                k = ops.rms_norm(params["k_norm"], k, config.norm_eps)
            k, v = self._rotate(k, config, call), ops.rms_norm({}, v, config.norm_eps)
            mixed = call.attend(q, k, v, rotate=False, publish=shared if self.sharing == "lends" else None)
        return ops.linear(params["out"], mixed.reshape(*x.shape[:2], -1))

    def _rotate(self, heads: Float[Array, "B T heads K"], config: Config, call: Call) -> Float[Array, "B T heads K"]:
        """Unlike partial RoPE, the waves that turn keep the lengths and the columns that they have in a whole head."""
        radians, amplitude = ops.rope_frequencies(config, config.head_size)
        turning = int(self.fraction * len(radians))
        still = (0.0,) * (len(radians) - turning)
        return call.rotate(heads, frequencies=ops.Frequencies(radians[:turning] + still, amplitude))
