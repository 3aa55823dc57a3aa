"""Linear layers, norms and activations."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from transformer.config import Config
from transformer.parts import Params


def precision(x: Array) -> jax.lax.Precision:
    """float32 means true float32 products. JAX's default is TF32 on a GPU and bfloat16 on a TPU."""
    return jax.lax.Precision.DEFAULT if x.dtype == jnp.bfloat16 else jax.lax.Precision.HIGHEST


def wide_einsum(formula: str, a: Array, b: Array) -> Array:
    """A product with a float32 result."""
    return (_widened if a.dtype == b.dtype == jnp.bfloat16 else _wide)(formula, a, b)


def _wide(formula: str, a: Array, b: Array) -> Array:
    return jnp.einsum(formula, a, b, precision=precision(a), preferred_element_type="float32")


_widened = jax.custom_jvp(_wide, nondiff_argnums=(0,))


@_widened.defjvp
def _widened_jvp(formula: str, primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """JAX's own rule would run the backward products in float32, at half of a GPU's rate or less."""
    (a, b), (da, db) = primals, tangents
    product = functools.partial(jnp.einsum, formula, precision=precision(a))
    return _widened(formula, a, b), (product(da, b) + product(a, db)).astype(jnp.float32)


def linear(params: Params, x: Float[Array, "*batch I"]) -> Float[Array, "*batch O"]:
    """x @ kernel + bias, in x's dtype."""

    def product(rows: Array, matrix: Array) -> Array:
        return jnp.matmul(rows, matrix.astype(x.dtype), precision=precision(x))

    rows = x.reshape(-1, x.shape[-1])  # XLA's CPU code is faster for one 2-D product, backward pass included
    y = product(rows, params["kernel"]) if "kernel" in params else _product_turned(rows, params["kernel_t"])
    if "lora" in params:
        y += product(product(rows, params["lora"]["a"]), params["lora"]["b"])
    if "bias" in params:
        y += params["bias"].astype(x.dtype)[None]
    return y.reshape(*x.shape[:-1], -1)


def _product_turned(rows: Float[Array, "N I"], kernel: Float[Array, "O I"]) -> Float[Array, "N O"]:
    """For decoding on a CPU. XLA streams the weights up to twice as fast as a batch of slabs."""
    count = math.gcd(len(kernel), 8 if len(rows) == 1 else 2 if len(rows) <= 64 else 1)
    both, split = jnp.broadcast_to(rows, (count, *rows.shape)), kernel.reshape(count, -1, kernel.shape[1])
    return jnp.einsum("hni,hoi->nho", both, split.astype(rows.dtype), precision=precision(rows)).reshape(len(rows), -1)


def normalize(params: Params, x: Float[Array, "*batch D"], eps: float, centre: bool) -> Float[Array, "*batch D"]:
    """LayerNorm if `centre`, else RMSNorm, in float32."""
    y = x.reshape(-1, x.shape[-1]).astype(jnp.float32)
    if centre:
        y -= y.mean(-1, keepdims=True)
    y = y * jax.lax.rsqrt((y * y).mean(-1, keepdims=True) + eps) * params["scale"][None]
    if "bias" in params:
        y += params["bias"][None]
    return y.astype(x.dtype).reshape(x.shape)


def norm(params: Params, x: Float[Array, "*batch D"], config: Config) -> Float[Array, "*batch D"]:
    return normalize(params, x, config.norm_eps, centre=config.norm == "layer")


def _normal_cdf(x: Array) -> Array:
    return 0.5 + 0.5 * jax.lax.erf(x * math.sqrt(0.5))


@jax.custom_jvp
def gelu(x: Float[Array, "..."]) -> Float[Array, "..."]:
    """Exact GELU. jax.nn.gelu(approximate=False) goes through erfc, which is far slower on a CPU."""
    wide = x.astype(jnp.float32)
    return (wide * _normal_cdf(wide)).astype(x.dtype)


@gelu.defjvp
def _gelu_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (x,), (dx,) = primals, tangents
    wide = x.astype(jnp.float32)
    slope = _normal_cdf(wide) + wide * jnp.exp(-0.5 * wide * wide) * (1 / math.sqrt(2 * math.pi))
    return gelu(x), dx * slope.astype(x.dtype)


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": gelu,
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
    "relu2": lambda x: jnp.square(jax.nn.relu(x)),
    "silu": jax.nn.silu,
}
