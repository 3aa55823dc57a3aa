"""Heads: from final hidden states to float32 logits. `HEAD_SPECS` in weights/spec.py describes their weights."""

from typing import Protocol

from jaxtyping import Array, Float

from transformer.config import Config
from transformer.functional.layers import ACTIVATIONS, linear, norm
from transformer.kernels.products import spread
from transformer.kernels.tables import table_logits
from transformer.parts import Params


class Head(Protocol):
    """`params` is the whole model's, since a head may share the token table. Its own are `params["head"]`."""

    def __call__(self, params: Params, x: Float[Array, "*batch D"], config: Config) -> Float[Array, "*batch V"]: ...


def token_head(params: Params, x: Float[Array, "*batch D"], config: Config) -> Float[Array, "*batch V"]:
    """A token's logit is the product of x with that token's row."""
    owner = "embed" if config.tie_embeddings else "head"
    return table_logits(params[owner]["tokens"], x)


def biased_head(params: Params, x: Float[Array, "*batch D"], config: Config) -> Float[Array, "*batch V"]:
    return token_head(params, x, config) + spread(params["head"]["bias"], x)


def masked_token_head(params: Params, x: Float[Array, "*batch D"], config: Config) -> Float[Array, "*batch V"]:
    """BERT's: one more layer first, and a bias for each token."""
    head = params["head"]
    activate = ACTIVATIONS[config.activation]
    x = norm(head["norm"], activate(linear(head["transform"], x)), config)
    return biased_head(params, x, config)


HEADS: dict[str, Head] = {"linear": token_head, "biased": biased_head, "mlm": masked_token_head}
