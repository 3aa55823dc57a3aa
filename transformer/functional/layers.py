"""Linear layers, norms and activations."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from transformer.config import Config
from transformer.kernels.elementwise import gelu, gelu_tanh, held
from transformer.kernels.products import add_bias, as_rows, matmul, spread
from transformer.parts import Params

Hidden = Float[Array, "B T D"]

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": gelu,
    "gelu_tanh": gelu_tanh,
    "relu": jax.nn.relu,
    "relu2": lambda x: jnp.square(jax.nn.relu(x)),
    "silu": jax.nn.silu,
}


def linear(params: Params, x: Float[Array, "*batch I"]) -> Float[Array, "*batch O"]:
    """Compute x @ params["kernel"] + params["bias"], from [..., inputs] to [..., outputs], in x's dtype.

    The bias is optional.

    Example:
        >>> import numpy as np, transformer as tj
        >>> tj.ops.linear({"kernel": np.ones((4, 8), np.float32)}, np.ones((2, 4), np.float32)).shape
        (2, 8)
    """
    y = matmul(as_rows(x), params["kernel"])
    if "bias" in params:
        y = add_bias(y, params["bias"])
    return y.reshape(*x.shape[:-1], -1)


@jax.named_scope("norm")
def normalize(params: Params, x: Float[Array, "*batch D"], eps: float, centre: bool) -> Float[Array, "*batch D"]:
    """LayerNorm if `centre`, else RMSNorm, in float32."""
    y = as_rows(x).astype(jnp.float32)
    if centre:
        y -= held(y.mean(-1, keepdims=True), on="gpu")
    mean_square = (y * y).mean(-1, keepdims=True)
    y = y * held(jax.lax.rsqrt(mean_square + eps), on="gpu") * spread(params["scale"], y)
    if "bias" in params:
        y += spread(params["bias"], y)
    return y.astype(x.dtype).reshape(x.shape)


def soft_cap(x: Float[Array, "*shape"], cap: float | None) -> Float[Array, "*shape"]:
    """Small values stay as they are, and none gets past `cap`."""
    return x if cap is None else cap * jnp.tanh(x / cap)


def norm(params: Params, x: Float[Array, "*batch D"], config: Config) -> Float[Array, "*batch D"]:
    """Apply the Config's LayerNorm or RMSNorm to the last axis of x, with weights from `norm_weights`.

    Example:
        >>> import numpy as np, transformer as tj
        >>> tj.ops.norm({"scale": np.ones(2, np.float32)}, np.float32([1, 3]), tj.Config()).round().tolist()
        [-1.0, 1.0]
    """
    return normalize(params, x, config.norm_eps, centre=config.norm == "layer")
