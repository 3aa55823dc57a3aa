"""The gated delta rule (Yang et al., 2024), for one token and for chunks of tokens.

Each head has a memory that maps keys to values. A token fades it, corrects what it holds for one key, and reads it:

    memory = exp(log_decay) * memory
    memory = memory + outer(k, beta * (v - k @ memory))
    output = q @ memory

B rows, T tokens, H heads, K the size of a key, V the size of a value, C the tokens in a chunk. All is float32.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

Memory = Float[Array, "B H K V"]
CHUNK = 64  # tokens; a power of two
SMALLEST_MATMUL = 16  # narrower products are faster as elementwise work


def delta_rule(
    memory: Memory,
    q: Float[Array, "B T H K"],
    k: Float[Array, "B T H K"],
    v: Float[Array, "B T H V"],
    beta: Float[Array, "B T H"],
    log_decay: Float[Array, "B T H"],
) -> tuple[Memory, Float[Array, "B T H V"]]:
    """The memory after these tokens, and their outputs. A token whose beta and log_decay are 0 changes nothing."""
    batch, length, heads, value_size = v.shape
    if length == 1:
        memory, output = _one_token(memory, *(x[:, 0] for x in (q, k, v, beta, log_decay)))
        return memory, output[:, None]

    size = min(CHUNK, 2 ** (length - 1).bit_length()) if isinstance(length, int) else CHUNK
    count = (length + size - 1) // size
    memory, outputs = _in_chunks(memory, *(_split(x, count, size) for x in (q, k, v, beta, log_decay)))
    outputs = outputs.transpose(1, 0, 3, 2, 4).reshape(batch, count * size, heads, value_size)
    return memory, outputs[:, :length]


def _one_token(
    memory: Memory,
    q: Float[Array, "B H K"],
    k: Float[Array, "B H K"],
    v: Float[Array, "B H V"],
    beta: Float[Array, "B H"],
    log_decay: Float[Array, "B H"],
) -> tuple[Memory, Float[Array, "B H V"]]:
    memory = jnp.exp(log_decay)[..., None, None] * memory
    correction = beta[..., None] * (v - (k[..., None] * memory).sum(-2))
    memory = memory + k[..., None] * correction[..., None, :]
    return memory, (q[..., None] * memory).sum(-2)


def _split(x: Float[Array, "B T H *rest"], count: int, size: int) -> Float[Array, "chunks B H C *rest"]:
    filled = jnp.pad(x, [(0, 0), (0, count * size - x.shape[1])] + [(0, 0)] * (x.ndim - 2))
    return jnp.moveaxis(filled.reshape(x.shape[0], count, size, *x.shape[2:]), (1, 2), (0, 3))


def _in_chunks(
    memory: Memory,
    q: Float[Array, "chunks B H C K"],
    k: Float[Array, "chunks B H C K"],
    v: Float[Array, "chunks B H C V"],
    beta: Float[Array, "chunks B H C"],
    log_decay: Float[Array, "chunks B H C"],
) -> tuple[Memory, Float[Array, "chunks B H C V"]]:
    """Each correction depends linearly on the earlier ones of its chunk, so one triangular matrix gives them all."""
    between = _decay_between(log_decay)
    since_start = jnp.exp(jnp.cumsum(log_decay, -1))[..., None]
    until_end = between[..., -1, :, None]
    solver = unit_lower_inverse(jnp.tril(beta[..., None] * (k @ k.mT) * between, -1)) * beta[..., None, :]
    scores = (q @ k.mT) * between

    def one_chunk(memory: Memory, chunk: tuple[Array, ...]) -> tuple[Memory, Float[Array, "B H C V"]]:
        q, k, v, solver, scores, since_start, until_end = chunk
        corrections = solver @ (v - since_start * (k @ memory))
        outputs = since_start * (q @ memory) + scores @ corrections
        return since_start[..., -1:, :] * memory + k.mT @ (until_end * corrections), outputs

    return jax.lax.scan(one_chunk, memory, (q, k, v, solver, scores, since_start, until_end))


def _decay_between(log_decay: Float[Array, "*batch C"]) -> Float[Array, "*batch C C"]:
    """At [i, j], how much of token j's correction is left at token i. It is 0 where j comes later.

    Each span is summed by itself. As a difference of running sums, a weak decay would be lost after a strong one.
    """
    token, last, first = np.ogrid[(slice(log_decay.shape[-1]),) * 3]
    in_span = jnp.logical_and(first < token, token <= last).astype(jnp.float32)
    return jnp.tril(jnp.exp(jnp.einsum("...t,tij->...ij", log_decay, in_span, precision="highest")))


@jax.custom_jvp
def unit_lower_inverse(lower: Float[Array, "*batch C C"]) -> Float[Array, "*batch C C"]:
    """The inverse of I + lower, where `lower` is zero from the diagonal up.

    It comes from the inverses of the two halves. A series in powers of `lower` would overflow when keys repeat.
    """
    half = lower.shape[-1] // 2
    if not half:
        return jnp.ones_like(lower)
    top, bottom = unit_lower_inverse(jnp.stack([lower[..., :half, :half], lower[..., half:, half:]]))
    corner = -_product(_product(bottom, lower[..., half:, :half]), top)
    return jnp.block([[top, jnp.zeros_like(top)], [corner, bottom]])


@unit_lower_inverse.defjvp
def _unit_lower_inverse_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = unit_lower_inverse(*primals)
    return inverse, -inverse @ tangents[0] @ inverse


def _product(a: Float[Array, "*batch N N"], b: Float[Array, "*batch N N"]) -> Float[Array, "*batch N N"]:
    if a.shape[-1] < SMALLEST_MATMUL:
        return (a[..., None] * b[..., None, :, :]).sum(-2)
    return jnp.matmul(a, b, precision="highest")
