"""Choosing the next token. The settings are data, so a new temperature compiles nothing."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, Shaped

from transformer.errors import UserError
from transformer.functional.checks import concrete
from transformer.inference import control
from transformer.kernels.ranking import BLOCK, argmax


class Sampling(NamedTuple):
    """Four float32 scalars. A filter that is None is left out of the program."""

    temperature: Any  # 0 is greedy
    top_k: Any  # 0 keeps all
    top_p: Any
    min_p: Any  # 0 keeps all

    def is_valid(self) -> Array:
        """What `checked_sampling` asks, for values that it could not see."""
        temperature_fits = (self.temperature >= 0) & (self.temperature < 1e30)
        top_k_fits = self.top_k is None or (self.top_k >= 0) & (self.top_k % 1 == 0)
        top_p_fits = self.top_p is None or (self.top_p > 0) & (self.top_p <= 1)
        min_p_fits = (self.min_p >= 0) & (self.min_p <= 1)
        return temperature_fits & top_k_fits & top_p_fits & min_p_fits


def _keep_top(logits: Float[Array, "B V"], mass: Array, needed: Array) -> Float[Array, "B V"]:
    """Keep the highest logits that together hold `needed` of `mass`, and any that tie with the last.

    The cut is found bit by bit: 32 sums are far cheaper than sorting a vocabulary.
    """
    bits = jax.lax.bitcast_convert_type(jnp.where(logits == 0, 0, logits), jnp.uint32)
    ranks = jnp.where(bits >> 31 == 1, ~bits, bits | jnp.uint32(2**31))  # ordered as the floats are

    def refine(index: Array, cut: Array) -> Array:
        higher = cut | (jnp.uint32(2**31) >> index.astype(jnp.uint32))
        held = jnp.where(ranks >= higher, mass, 0).sum(-1, keepdims=True)
        return jnp.where(held >= needed, higher, cut)

    cut = jax.lax.fori_loop(0, 32, refine, jnp.zeros_like(ranks[:, :1]))
    return jnp.where(ranks >= cut, logits, -jnp.inf)


def _categorical(key: PRNGKeyArray, x: Float[Array, " V"]) -> Int[Array, ""]:
    """Draw a block of the vocabulary by its total probability, and then a token in it. The highest of `x` is 0.

    The distribution is the same, from a hundredth of the random numbers.
    """
    (size,) = x.shape
    if size <= 8 * BLOCK:
        return jax.random.categorical(key, x)
    blocks = jnp.pad(x, (0, -size % BLOCK), constant_values=-jnp.inf).reshape(-1, BLOCK)
    for_block, for_token = jax.random.split(key)
    block = jax.random.categorical(for_block, jnp.log(jnp.exp(blocks).sum(-1)))
    return block * BLOCK + jax.random.categorical(for_token, blocks[block])


def logprob_of(token: Int[Array, " B"], logits: Float[Array, "B V"]) -> Float[Array, " B"]:
    return jnp.take_along_axis(jax.nn.log_softmax(logits), token[:, None], axis=1)[:, 0]


@jax.jit
def draw(
    keys: Shaped[PRNGKeyArray, " B"], logits: Float[Array, "B V"], sampling: Sampling
) -> tuple[Int[Array, " B"], Float[Array, " B"]]:
    """`sample` with one key per row. Also each token's log-probability in the distribution that it came from."""
    temperature, top_k, top_p, min_p = sampling

    def random() -> tuple[Array, Array]:
        x = (logits - logits.max(-1, keepdims=True)) / temperature
        if top_k is not None:
            x = control.either(top_k > 0, lambda: _keep_top(x, jnp.ones_like(x), top_k), lambda: x)
        if top_p is not None:
            x = control.either(top_p < 1, lambda: _keep_top(x, jax.nn.softmax(x), top_p), lambda: x)
        x = jnp.where(x < jnp.log(min_p), -jnp.inf, x)  # the likeliest token's x is 0
        token = jax.vmap(_categorical)(keys, x).astype(jnp.int32)
        return token, logprob_of(token, x)

    def greedy() -> tuple[Array, Array]:
        return argmax(logits).astype(jnp.int32), jnp.zeros_like(logits[:, 0])

    return control.either(temperature > 1e-30, random, greedy)


def checked_sampling(temperature: Any, top_k: Any, top_p: Any, min_p: Any = None) -> Sampling:
    if temperature is None:
        raise UserError("temperature must be a number, got None. 0 is greedy, and 1 changes no probability.")
    for name, value in (("temperature", temperature), ("top_k", top_k), ("top_p", top_p), ("min_p", min_p)):
        number = value if isinstance(value, jax.Array) else np.asarray(value)
        if value is not None and (number.size != 1 or number.dtype.kind in "OSUc"):
            raise UserError(f"{name} must be one number, got {value!r}.")
    if (known := concrete(temperature)) is not None and not 0 <= known < 1e30:
        raise UserError(f"temperature must be a finite number from 0 (greedy) up, got {temperature}.")
    if (known := concrete(top_k)) is not None and not (0 <= known < 1e30 and known % 1 == 0):
        raise UserError(f"top_k must be a positive whole number, or None for no filter, got {top_k}.")
    if (known := concrete(top_p)) is not None and not 0 < known <= 1:
        raise UserError(f"top_p must be above 0 and at most 1, got {top_p}.")
    if (known := concrete(min_p)) is not None and not 0 <= known <= 1:
        raise UserError(f"min_p must be from 0 to 1, got {min_p}.")
    sampling = Sampling(_scalar(temperature, 1), _scalar(top_k, 0), _scalar(top_p, 1), _scalar(min_p, 0))
    if control.host_decides(jax.default_backend()):  # it cannot skip a filter, and each reads the logits 32 times
        return sampling._replace(**{name: None for name, x in (("top_k", top_k), ("top_p", top_p)) if x is None})
    return sampling


def _scalar(value: Any, default: float) -> Any:
    """One type for ints, floats and arrays, so that they share a program."""
    value = default if value is None else value
    arrays = np if concrete(value) is not None else jnp
    return arrays.asarray(value, np.float32).reshape(())


def sample(
    key: PRNGKeyArray,
    logits: Float[Array, "*batch V"],
    *,
    temperature: float | Array = 1.0,
    top_k: int | Array | None = None,
    top_p: float | Array | None = None,
    min_p: float | Array | None = None,
) -> Int[Array, "*batch"]:
    """Draw one token for each row of logits.

    Args:
        key: A random key.
        logits: [..., V] logits.
        temperature: The logits are divided by it. 0 is greedy.
        top_k: Keeps only this many of the likeliest tokens.
        top_p: Nucleus sampling: then keeps the fewest tokens whose probabilities add up to this.
        min_p: Drops the tokens whose probability is under this share of the likeliest one's.

    Returns:
        [...] token ids.

    Example:
        >>> import jax, transformer as tj
        >>> tj.sample(jax.random.key(0), jax.numpy.array([[0.0, 3.0, 1.0]]), top_k=1).tolist()
        [1]
    """
    sampling = checked_sampling(temperature, top_k, top_p, min_p)
    rows = jnp.asarray(logits, jnp.float32).reshape(-1, logits.shape[-1])
    tokens, _ = draw(jax.random.split(key, len(rows)), rows, sampling)
    return tokens.reshape(logits.shape[:-1])
