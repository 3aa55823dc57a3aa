"""Attention whose values also get a learned vector for each token id, as in modded-nanogpt."""

from dataclasses import dataclass

import jax
from jaxtyping import Array, Float

from transformer import ops
from transformer.config import Config
from transformer.errors import UserError
from transformer.functional.block import ATTENTION
from transformer.functional.call import Call
from transformer.parts import Params, PartWithSettings, Spec, Weight


@dataclass(frozen=True)
class ValueEmbeddings(PartWithSettings):
    """Attention whose values also get a learned embedding of each token, as an `attention_part`.

    v + 2 sigmoid(gate(x)) table[token], with one gate for each key/value head. The gates begin at 1.

    Example:
        >>> import jax, transformer as tj
        >>> config = tj.Config(vocab_size=100, attention_part=tj.ValueEmbeddings())
        >>> params = tj.init_params(jax.random.key(0), config)
    """

    name = "value_embeddings"
    typed_weights = True

    def weights(self, config: Config) -> Spec:
        if not config.vocab_size:
            raise UserError("Value embeddings have a row for each token id, so they need a vocab_size.")
        return ATTENTION.weights(config) | {
            "table": Weight((config.vocab_size, config.kv_heads * config.head_size), ("vocab", "embed")),
            "gate": Weight((config.d_model, config.kv_heads), ("embed", None), "zeros"),
        }

    def apply(self, params: Params, x: Float[Array, "B T D"], config: Config, call: Call) -> Float[Array, "B T D"]:
        q, k, v = (ops.heads(params, name, x, config) for name in "qkv")
        rows = ops.look_up(params["table"], call.tokens, config.dtype, rows="vocab").reshape(v.shape)
        gates = 2 * jax.nn.sigmoid(ops.matmul(x, params["gate"]))
        mixed = call.attend(q, k, v + gates[..., None] * rows)
        return ops.linear(params["out"], mixed.reshape(*x.shape[:2], -1))
