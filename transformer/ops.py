"""The pieces that the built-in parts are made of, for writing others.

`linear`, `matmul`, `heads` and `run_experts` take int8 and LoRA weights as well as arrays. A part that multiplies only
through them can say `typed_weights=True`.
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
    """How many of a head's columns partial RoPE turns."""
    width = int(config.head_size * fraction)
    if config.positions == "rotary" and (width == 0 or width % 2):
        raise UserError(
            f"A RoPE fraction (partial_rotary_factor) of {fraction} turns {width} of a head's {config.head_size} "
            "columns. Rotary positions need an even number, from 2 on."
        )
    return width


def rms_norm(params: Params, x: Float[Array, "*batch D"], eps: float) -> Float[Array, "*batch D"]:
    """RMSNorm over the last axis, in float32, times `params["scale"]` if there is one."""
    return normalize({"scale": jnp.ones(x.shape[-1]), **params}, x, eps, centre=False)
