"""Attention with a learned sink for each head, as in gpt-oss."""

from dataclasses import dataclass

from jaxtyping import Array, Float

from transformer import ops
from transformer.config import Config
from transformer.docstrings import lists_settings
from transformer.functional.block import ATTENTION
from transformer.functional.call import Call
from transformer.parts import Params, PartWithSettings, Spec, Weight


@lists_settings
@dataclass(frozen=True)
class SinkAttention(PartWithSettings):
    """Attention with a learned sink for each head, as in gpt-oss, as an `attention_part`.

    The usual attention, with one more score in each head's softmax, so that a head can attend to nothing.

    No flash attention kernel has sinks. attention="auto" takes plain or blockwise attention, and naming one is refused.

    Example:
        >>> import jax, transformer as tj
        >>> config = tj.Config(vocab_size=100, attention_part=tj.SinkAttention())
        >>> params = tj.init_params(jax.random.key(0), config)
    """

    truncate_yarn: bool = ops.setting(True, "round the two ends of YaRN's interpolation ramp to whole dimensions")

    name = "sink_attention"
    typed_weights = True

    def weights(self, config: Config) -> Spec:
        return ATTENTION.weights(config) | {"sinks": Weight((config.num_heads,), (None,), "zeros")}

    def apply(self, params: Params, x: Float[Array, "B T D"], config: Config, call: Call) -> Float[Array, "B T D"]:
        q, k, v = (ops.heads(params, name, x, config) for name in "qkv")
        if config.positions == "rotary":
            frequencies = ops.rope_frequencies(config, config.head_size, truncate=self.truncate_yarn)
            q, k = call.rotate(q, frequencies=frequencies), call.rotate(k, frequencies=frequencies)
        mixed = call.attend(q, k, v, params["sinks"], rotate=False)
        return ops.linear(params["out"], mixed.reshape(*x.shape[:2], -1))
