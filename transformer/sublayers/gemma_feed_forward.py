"""The second half of a Gemma 4 block: a dense network, any experts beside it, and the layer's own token embedding.

L layers, P the width of one layer's embedding.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from transformer import ops
from transformer.config import Config
from transformer.errors import UserError
from transformer.functional.block import FEED_FORWARD
from transformer.functional.call import Call
from transformer.functional.experts import EXPERTS
from transformer.parts import Params, PartWithSettings, Spec, Weight

EMBEDDINGS = "per-layer embeddings"


@dataclass(frozen=True)
class GemmaFeedForward(PartWithSettings):
    """The dense network is d_ff wide. The Config's num_experts says whether there are experts too."""

    expert_width: int | None = ops.setting(None, "hidden units of each expert; none: d_ff", 1, 2**20)
    embedding_width: int = ops.setting(0, "width of a token's embedding for each layer; 0: there is none", 0, 2**18)
    embeds: bool = ops.setting(False, "this layer, the first, makes the embeddings of all the layers")

    name = "gemma_feed_forward"
    typed_weights = True
    owns_residual = True

    def weights(self, config: Config) -> Spec:
        d, width = config.d_model, self.embedding_width
        spec = FEED_FORWARD.weights(config.replace(num_experts=0))
        spec["stream_scale"] = Weight((1,), (None,), "ones")
        norms = ["in_norm", "out_norm"]
        if config.num_experts:
            spec |= EXPERTS.weights(config.replace(d_ff=self.expert_width or config.ff_size))
            spec["router_norm"] = {"scale": Weight((d,), ("embed",), "ones")}
            spec["gate_scales"] = Weight((config.num_experts,), (None,), "ones")
            norms += ["dense_out_norm", "experts_in_norm", "experts_out_norm"]
        if width:
            spec["embedding_gate"] = ops.linear_weights((d, width), ("embed", None), False)
            spec["embedding_out"] = ops.linear_weights((width, d), (None, "embed"), False)
            norms += ["embedding_out_norm"]
        if self.embeds:
            if not width or not config.vocab_size:
                raise UserError(f"{self.name}'s embeds=True needs an embedding_width, and a Config with vocab_size.")
            spec["table"] = Weight((config.vocab_size, config.num_layers * width), ("vocab", "embed"))
            spec["projection"] = ops.linear_weights((d, config.num_layers * width), ("embed", None), False)
            spec["projection_norm"] = {"scale": Weight((width,), (None,), "ones")}
        return spec | {name: ops.norm_weights(config) for name in norms}

    def apply(self, params: Params, x: Float[Array, "B T D"], config: Config, call: Call) -> Float[Array, "B T D"]:
        update = FEED_FORWARD.apply(params, ops.norm(params["in_norm"], x, config), config, call)
        if config.num_experts:
            update = ops.norm(params["dense_out_norm"], update, config) + _experts(params, x, config, call)
        x += call.dropout("mlp_out", call.tap("mlp_out", ops.norm(params["out_norm"], update, config)))

        if self.embeds:
            call.publish(EMBEDDINGS, _embeddings(params, config, call))
        if self.embedding_width:
            gate = ops.ACTIVATIONS[config.activation](ops.linear(params["embedding_gate"], x))
            update = ops.linear(params["embedding_out"], gate * call.read(EMBEDDINGS)[:, :, call.layer])
            x += call.tap("per_layer_out", ops.norm(params["embedding_out_norm"], update, config))
        scale = jax.lax.stop_gradient(params["stream_scale"][0])  # a constant of the checkpoint, never trained
        return x * call.tap("layer_scale", jnp.broadcast_to(scale, (*x.shape[:2], 1)))


def _experts(params: Params, x: Float[Array, "B T D"], config: Config, call: Call) -> Float[Array, "B T D"]:
    """The router and the experts each have their own norm of the residual stream."""
    if call.real is not None:
        x = jnp.where(call.real[..., None], x, 0)
    seen = ops.rms_norm(params["router_norm"], x.astype(jnp.float32), config.norm_eps) * config.d_model**-0.5
    gates, chosen = ops.route(call.tap("router", ops.matmul(seen, params["router"])), config, call)
    chosen = call.tap("expert_ids", chosen)
    gates = call.tap("expert_gates", gates * jnp.asarray(params["gate_scales"])[chosen])

    x = ops.norm(params["experts_in_norm"], x, config)
    mixed = ops.run_experts(params["experts"], x, chosen, gates, config, call)
    return ops.norm(params["experts_out_norm"], mixed, config)


def _embeddings(params: Params, config: Config, call: Call) -> Float[Array, "B T L P"]:
    """A token's row of a second table, plus a projection of its usual embedding."""
    x = call.embeddings
    by_layer = (*x.shape[:2], config.num_layers, -1)
    rows = ops.look_up(params["table"], call.tokens, config.dtype, rows="vocab").reshape(by_layer)
    projected = ops.linear(params["projection"], x).reshape(by_layer) * config.d_model**-0.5
    projected = ops.rms_norm(params["projection_norm"], projected, config.norm_eps)
    return ((projected + rows * rows.shape[-1] ** 0.5) * 2**-0.5).astype(x.dtype)
