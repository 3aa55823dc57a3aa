"""Linear layers, norms and activations."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from transformer.config import Config
from transformer.devices import chip_of
from transformer.parts import Params

GPU_ROWS = 128  # a GPU's fast products need aligned sizes, and GPT-2's vocabulary is odd
TPU_SUBLANES = 8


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


def _rows(x: Float[Array, "*batch D"]) -> Array:
    """A CPU is faster with one batch axis, backward pass included. A TPU would copy x to join them."""
    return x.reshape(-1, x.shape[-1]) if chip_of(x).platform == "cpu" else x


def _spread(vector: Float[Array, " D"], x: Float[Array, "*batch D"]) -> Array:
    return jax.lax.broadcast_to_rank(vector, x.ndim)


def table_logits(table: Float[Array, "V D"], x: Float[Array, "*batch D"]) -> Float[Array, "*batch V"]:
    """Each vector's product with each row of the table, in float32."""
    size, table = len(table), table.astype(x.dtype)
    if chip_of(x).platform == "gpu" and math.prod(x.shape[:-1]) >= GPU_ROWS:
        table = jnp.pad(table, ((0, -size % GPU_ROWS), (0, 0)))
    logits = wide_einsum("...d,vd->...v", _rows(x), table)
    return logits[..., :size].reshape(*x.shape[:-1], size)


def linear(params: Params, x: Float[Array, "*batch I"]) -> Float[Array, "*batch O"]:
    """x @ kernel + bias, in x's dtype."""

    def product(rows: Array, matrix: Array) -> Array:
        return jnp.matmul(rows, matrix.astype(x.dtype), precision=precision(x))

    rows = _rows(x)
    y = product(rows, params["kernel"]) if "kernel" in params else _product_turned(rows, params["kernel_t"])
    if "lora" in params:
        y += product(product(rows, params["lora"]["a"]), params["lora"]["b"])
    if "bias" in params:
        bias = params["bias"].astype(x.dtype)
        y = _add_on_tpu(y, bias) if chip_of(x).platform == "tpu" else y + _spread(bias, y)
    return y.reshape(*x.shape[:-1], -1)


@jax.custom_jvp
def _add_on_tpu(y: Float[Array, "*batch O"], bias: Float[Array, " O"]) -> Float[Array, "*batch O"]:
    return y + _spread(bias, y)


@_add_on_tpu.defjvp
def _add_on_tpu_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """The bias's gradient is a sum over tokens. As a product with ones, it goes to the far faster matrix unit."""
    (y, bias), (dy, dbias) = primals, tangents
    # Without the barrier and the extra rows, XLA would turn the product back into a sum.
    ones = jax.lax.optimization_barrier(jnp.ones((*y.shape[:-1], TPU_SUBLANES), y.dtype))
    rows = jnp.pad(dbias[None], ((0, TPU_SUBLANES - 1), (0, 0)))
    return _add_on_tpu(y, bias), dy + jnp.matmul(ones, rows, precision=precision(y))


def _product_turned(rows: Float[Array, "N I"], kernel: Float[Array, "O I"]) -> Float[Array, "N O"]:
    """For decoding on a CPU. XLA streams the weights up to twice as fast as a batch of slabs."""
    rows = rows.reshape(-1, rows.shape[-1])
    count = math.gcd(len(kernel), 8 if len(rows) == 1 else 2 if len(rows) <= 64 else 1)
    both, split = jnp.broadcast_to(rows, (count, *rows.shape)), kernel.reshape(count, -1, kernel.shape[1])
    return jnp.einsum("hni,hoi->nho", both, split.astype(rows.dtype), precision=precision(rows)).reshape(len(rows), -1)


def normalize(params: Params, x: Float[Array, "*batch D"], eps: float, centre: bool) -> Float[Array, "*batch D"]:
    """LayerNorm if `centre`, else RMSNorm, in float32."""
    y = _rows(x).astype(jnp.float32)
    if centre:
        y -= y.mean(-1, keepdims=True)
    y = y * jax.lax.rsqrt((y * y).mean(-1, keepdims=True) + eps) * _spread(params["scale"], y)
    if "bias" in params:
        y += _spread(params["bias"], y)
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
