"""Experts as gpt-oss has them: biases in the router and in each matmul, and a clamped SwiGLU."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from transformer import ops
from transformer.config import Config
from transformer.errors import UserError
from transformer.functional.call import Call
from transformer.functional.experts import EXPERTS
from transformer.parts import Params, PartWithSettings, Spec, Weight


@dataclass(frozen=True)
class ClampedExperts(PartWithSettings):
    """A mixture of the Config's `num_experts`, each with the hidden units (up + 1) * gate * sigmoid(alpha * gate)."""

    limit: float = ops.setting(7.0, "the gate is clamped from above at this, and up on both sides", 1e-6, 1e9)
    alpha: float = ops.setting(1.702, "factor inside the sigmoid: 1 gives SiLU, and 1.702 nearly GELU", 1e-6, 1e6)

    name = "clamped_experts"
    typed_weights = True

    def weights(self, config: Config) -> Spec:
        if not config.num_experts:
            raise UserError("ClampedExperts needs num_experts. Give a dense layer None as its feed_forward_part.")
        if not config.gated or config.activation != "silu":
            raise UserError("ClampedExperts computes a SwiGLU, so it needs gated=True and activation='silu'.")
        count, spec = config.num_experts, EXPERTS.weights(config)
        spec["router_bias"] = Weight((count,), (None,), "zeros")
        spec["experts"] |= {
            "gate_bias": Weight((count, config.ff_size), ("experts", "mlp"), "zeros"),
            "up_bias": Weight((count, config.ff_size), ("experts", "mlp"), "zeros"),
            "down_bias": Weight((count, config.d_model), ("experts", "embed"), "zeros"),
        }
        return spec

    def apply(self, params: Params, x: Float[Array, "B T D"], config: Config, call: Call) -> Float[Array, "B T D"]:
        gates, chosen = ops.route(ops.router_logits(params["router"], x, call, params["router_bias"]), config, call)
        chosen, gates = call.tap("expert_ids", chosen), call.tap("expert_gates", gates)
        return ops.run_experts(params["experts"], x, chosen, gates, config, call, self._swiglu)

    def _swiglu(self, up: Float[Array, "*batch F"], gate: Float[Array, "*batch F"]) -> Float[Array, "*batch F"]:
        up, gate = jnp.clip(up, -self.limit, self.limit), jnp.minimum(gate, self.limit)
        return (up + 1) * gate * jax.nn.sigmoid(self.alpha * gate)
