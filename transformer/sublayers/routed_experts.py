"""Experts as DeepSeek and Qwen have them: a shared expert beside the routed ones, and other ways to route."""

from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from transformer import ops
from transformer.config import Config
from transformer.docstrings import lists_settings
from transformer.errors import UserError
from transformer.functional.block import FEED_FORWARD
from transformer.functional.call import Call
from transformer.functional.experts import EXPERTS
from transformer.parts import Params, PartWithSettings, Spec, Weight


@lists_settings
@dataclass(frozen=True)
class RoutedExperts(PartWithSettings):
    """A mixture of experts with a shared expert or DeepSeek's routing, as a `feed_forward_part`.

    A mixture of the Config's `num_experts`. With its default settings it computes what `EXPERTS` does.

    Sigmoid scoring adds `router_bias` to the scores only to choose experts, so no gradient reaches it, and it stays as
    it was loaded. In training the balance loss evens out the load, with either scoring.

    Example:
        >>> import jax, transformer as tj
        >>> config = tj.Config(vocab_size=100, num_experts=8, feed_forward_part=tj.RoutedExperts(shared=256))
        >>> params = tj.init_params(jax.random.key(0), config)
    """

    shared: int = ops.setting(0, "width of an expert that every token goes through; 0: none", 0, 2**20)
    shared_gate: bool = ops.setting(False, "a sigmoid gate on the shared expert")
    scoring: Literal["softmax", "sigmoid"] = ops.setting("softmax", "how the router's logits become scores")
    groups: int = ops.setting(1, "equal groups of neighbouring experts", 1, 4096)
    top_groups: int = ops.setting(1, "how many of the groups a token may choose from", 1, 4096)
    scale: float = ops.setting(1.0, "factor on the routed experts' gates", 1e-6, 1e6)

    name = "routed_experts"
    typed_weights = True

    def weights(self, config: Config) -> Spec:
        self._check(config)
        spec = EXPERTS.weights(config)
        if self.scoring == "sigmoid":
            spec["router_bias"] = Weight((config.num_experts,), (None,), "zeros")
        if self.shared:
            spec["shared"] = FEED_FORWARD.weights(self._shared_config(config))
        if self.shared_gate:
            spec["shared_gate"] = ops.linear_weights((config.d_model, 1), ("embed", None), False)
        return spec

    def apply(self, params: Params, x: Float[Array, "B T D"], config: Config, call: Call) -> Float[Array, "B T D"]:
        gates, chosen = self._route(params, x, config, call)
        chosen, gates = call.tap("expert_ids", chosen), call.tap("expert_gates", gates)
        routed = ops.run_experts(params["experts"], x, chosen, gates, config, call)
        if not self.shared:
            return routed
        shared = FEED_FORWARD.apply(params["shared"], x, self._shared_config(config), call)
        if self.shared_gate:
            shared *= call.tap("shared_gate", jax.nn.sigmoid(ops.linear(params["shared_gate"], x)))
        return routed + shared

    def _route(
        self, params: Params, x: Float[Array, "B T D"], config: Config, call: Call
    ) -> tuple[Float[Array, "B T k"], Int[Array, "B T k"]]:
        """Each token's gates, and its experts."""
        logits = ops.router_logits(params["router"], x, call)
        if self.scoring == "softmax":
            scores = probs = preferences = jax.nn.softmax(logits)
        else:
            scores = jax.nn.sigmoid(logits)
            probs = _shares(scores)  # or else the balance loss would fall by lowering all the scores
            preferences = scores + params["router_bias"][None, None]
        _, chosen = ops.top_k(self._in_best_groups(preferences), config.experts_per_token)
        ops.add_balance_loss(probs, chosen, config, call)

        gates = (jax.nn.one_hot(chosen, config.num_experts) * scores[:, :, None]).sum(-1)
        return self.scale * (_shares(gates) if config.normalize_gates else gates), chosen

    def _in_best_groups(self, scores: Float[Array, "B T E"]) -> Float[Array, "B T E"]:
        """The scores, with -inf outside each token's best groups. A group counts for the sum of its best two."""
        if self.top_groups == self.groups:
            return scores
        grouped = scores.reshape(*scores.shape[:2], self.groups, -1)
        best_two, _ = ops.top_k(grouped, min(2, grouped.shape[-1]))
        _, best_groups = ops.top_k(best_two.sum(-1), self.top_groups)
        is_open = jax.nn.one_hot(best_groups, self.groups, dtype=bool).any(-2)
        return jnp.where(is_open[..., None], grouped, -jnp.inf).reshape(scores.shape)

    def _shared_config(self, config: Config) -> Config:
        return config.replace(num_experts=0, d_ff=self.shared, mlp_bias=False)

    def _check(self, config: Config) -> None:
        if not config.num_experts:
            raise UserError("RoutedExperts needs num_experts. Give a dense layer None as its feed_forward_part.")
        if config.mlp_bias:
            raise UserError("RoutedExperts has no biases, so leave out mlp_bias.")
        if self.shared_gate and not self.shared:
            raise UserError("shared_gate needs a shared expert. Set shared to its width.")
        if config.num_experts % self.groups:
            raise UserError(f"groups={self.groups} must divide num_experts={config.num_experts}.")
        if self.top_groups > self.groups:
            raise UserError(f"top_groups={self.top_groups} is more than groups={self.groups}.")
        if config.experts_per_token > (within := self.top_groups * config.num_experts // self.groups):
            raise UserError(
                f"experts_per_token={config.experts_per_token} is more than the {within} experts "
                f"in top_groups={self.top_groups}."
            )


def _shares(scores: Float[Array, "B T N"]) -> Float[Array, "B T N"]:
    return scores / (scores.sum(-1, keepdims=True) + 1e-20)  # sigmoids can all round to 0
