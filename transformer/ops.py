"""The functions that the built-in layers are made of, for writing a `Part` of your own.

`linear`, `matmul`, `heads` and `run_experts` take int8 and LoRA weights as well as arrays. A part that multiplies only
through them can say `typed_weights=True`. Shapes use B for the batch, T for the length, D for d_model, K for the head
size, E for the number of experts and k for the experts that a token goes through.

Example:
    >>> import jax, transformer as tj
    >>> def two_experts(params, x, config, call):
    ...     logits = tj.ops.router_logits(params["router"], x, call)
    ...     gates, chosen = tj.ops.top_k(jax.nn.sigmoid(logits), 2)
    ...     tj.ops.add_balance_loss(jax.nn.softmax(logits), chosen, config, call)
    ...     return tj.ops.run_experts(params["experts"], x, chosen, gates, config, call)
    >>> part = tj.Part("two_experts", tj.EXPERTS.weights, two_experts, typed_weights=True)
    >>> config = tj.Config(vocab_size=100, num_experts=4, feed_forward_part=part)
    >>> list(tj.forward(tj.init_params(jax.random.key(0), config), [[5, 6, 7]], config).losses)
    ['balance']
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

from transformer.config import Config
from transformer.errors import UserError
from transformer.functional.attention import project as heads
from transformer.functional.experts import add_balance_loss, imbalance, route, router_logits, run_experts, top_k
from transformer.functional.layers import ACTIVATIONS, linear, norm, normalize
from transformer.functional.positions import Frequencies, yarn_amplitude
from transformer.functional.positions import rotary_frequencies as rope_frequencies
from transformer.kernels.products import matmul
from transformer.kernels.tables import look_up
from transformer.parts import Params
from transformer.settings import setting
from transformer.weights.spec import linear_spec as linear_weights
from transformer.weights.spec import norm_spec as norm_weights
from transformer.weights.typed import as_arrays

__all__ = [
    "ACTIVATIONS",
    "Frequencies",
    "add_balance_loss",
    "as_arrays",
    "heads",
    "imbalance",
    "linear",
    "linear_weights",
    "look_up",
    "matmul",
    "norm",
    "norm_weights",
    "rms_norm",
    "rope_frequencies",
    "rope_width",
    "route",
    "router_logits",
    "run_experts",
    "setting",
    "top_k",
    "yarn_amplitude",
]


def rope_width(config: Config, fraction: float) -> int:
    """Return how many of a head's dimensions partial RoPE rotates, for this `fraction` of the Config's head size.

    Example:
        >>> import transformer as tj
        >>> tj.ops.rope_width(tj.Config(head_dim=64, positions="rotary"), 0.25)
        16
    """
    width = int(config.head_size * fraction)
    if config.positions == "rotary" and (width == 0 or width % 2):
        raise UserError(
            f"A RoPE fraction (partial_rotary_factor) of {fraction} rotates {width} of a head's {config.head_size} "
            "dimensions. RoPE needs an even number, and at least 2."
        )
    return width


def rms_norm(params: Params, x: Float[Array, "*batch D"], eps: float) -> Float[Array, "*batch D"]:
    """Apply RMSNorm to the last axis of x, in float32, and multiply by `params["scale"]` if there is one.

    Example:
        >>> import numpy as np, transformer as tj
        >>> tj.ops.rms_norm({}, np.float32([3, -3]), eps=1e-6).round().tolist()
        [1.0, -1.0]
    """
    return normalize({"scale": jnp.ones(x.shape[-1]), **params}, x, eps, centre=False)
