"""OLMo's attention, which normalises a token's queries, and its keys, over all the heads together."""

from dataclasses import dataclass

from jaxtyping import Array, Float

from transformer import ops
from transformer.config import Config
from transformer.errors import UserError
from transformer.functional.block import ATTENTION
from transformer.functional.call import Call
from transformer.parts import Params, PartWithSettings, Spec, Weight


@dataclass(frozen=True)
class OlmoAttention(PartWithSettings):
    name = "olmo_attention"
    typed_weights = True

    def weights(self, config: Config) -> Spec:
        if config.qk_norm:
            raise UserError("OlmoAttention has its own norms on queries and keys. Leave out qk_norm.")
        widths = {"q_norm": config.num_heads * config.head_size, "k_norm": config.kv_heads * config.head_size}
        norms = {name: {"scale": Weight((width,), ("heads",), "ones")} for name, width in widths.items()}
        return ATTENTION.weights(config) | norms

    def apply(self, params: Params, x: Float[Array, "B T D"], config: Config, call: Call) -> Float[Array, "B T D"]:
        q = ops.rms_norm(params["q_norm"], ops.linear(params["q"], x), config.norm_eps)
        k = ops.rms_norm(params["k_norm"], ops.linear(params["k"], x), config.norm_eps)
        v = ops.linear(params["v"], x)
        q, k, v = (joined.reshape(*x.shape[:2], -1, config.head_size) for joined in (q, k, v))
        return ops.linear(params["out"], call.attend(q, k, v).reshape(*x.shape[:2], -1))
