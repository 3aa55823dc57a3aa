"""The head's loss, summed a chunk of tokens at a time, so that all [B,T,V] logits never exist at once."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from transformer.config import Config
from transformer.devices import Chip, chip_of
from transformer.explicit import any_mesh
from transformer.functional.forward import unembed
from transformer.kernels.elementwise import peak_and_total
from transformer.kernels.products import spread
from transformer.kernels.tables import GPU_ROWS, copy_for_shares
from transformer.kernels.token_shards import shares_of
from transformer.parts import Params
from transformer.sharding import constrain, splitting
from transformer.weights.typed import as_arrays

CPU_LOGITS = 2**23  # in a chunk, for each row of the batch: about 160 positions of GPT-2's vocabulary
ACCELERATOR_LOGITS = 2**28  # in a chunk, on each device
LARGE_GPU_FACTOR = 4  # on that, from an H100 up: such cards have 80 GB or more
LEAST_TOKENS = 2048  # in an accelerator's chunk: each one rewrites the head's whole gradient


def token_losses(logits: Float[Array, "*batch V"], targets: Int[Array, "*batch"]) -> Float[Array, "*batch"]:
    """-log p(target). Zero for a negative target, and NaN for one past the vocabulary."""
    targets = targets.astype(jnp.int32)
    losses = _surprise(logits.astype(jnp.float32), targets)
    return jnp.where(targets < 0, 0, jnp.where(targets < logits.shape[-1], losses, jnp.nan))


def _is_target(logits: Float[Array, "*batch V"], targets: Int[Array, "*batch"]) -> Bool[Array, "*batch V"]:
    """A comparison, not a gather: it fuses, and it shards along the vocabulary."""
    return jax.lax.broadcast_to_rank(jnp.arange(logits.shape[-1]), logits.ndim) == targets[..., None]


def _summarize(logits: Float[Array, "*batch V"], targets: Int[Array, "*batch"]) -> tuple[Array, Array, Array]:
    """Each token's highest logit, the sum of exp(logit - that), and its target's logit."""
    is_target = _is_target(logits, targets)
    wanted = jnp.where(is_target, logits, is_target.astype(logits.dtype)).sum(-1)  # zeros that are no constant
    return *peak_and_total(logits), wanted


@jax.custom_jvp
def _surprise(logits: Float[Array, "*batch V"], targets: Int[Array, "*batch"]) -> Float[Array, "*batch"]:
    peak, total, wanted = _summarize(logits, targets)
    return jnp.log(total) + (peak - wanted)


@_surprise.defjvp
def _surprise_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Any]) -> tuple[Array, Array]:
    """softmax - one_hot. JAX's own rule makes logits-sized constants, which it would hoist out of the loss's loop."""
    logits, targets = primals
    peak, total, wanted = _summarize(logits, targets)
    slope = jnp.exp(logits - peak[..., None]) * (1 / total)[..., None] - _is_target(logits, targets)
    return jnp.log(total) + (peak - wanted), (slope * tangents[0]).sum(-1)


def chunk_tokens(chip: Chip, rows: int, vocab_size: int) -> int:
    """How many tokens a device scores at a time, if it holds so many rows and so much of the vocabulary."""
    if chip.platform == "cpu":
        return rows * max(1, CPU_LOGITS // vocab_size)
    factor = LARGE_GPU_FACTOR if 9 <= chip.capability < 11 else 1
    return max(LEAST_TOKENS, factor * ACCELERATOR_LOGITS // vocab_size)


def in_chunks(hidden: Float[Array, "B T D"], targets: Int[Array, "B T"], size: int) -> tuple[Array, Array]:
    """Both arrays with their positions cut into chunks of at most `size`, along a new first axis."""
    batch, length = targets.shape
    count = -(-length // size)
    count = next((n for n in range(count, 2 * count) if length % n == 0), count)
    extra = -length % count
    hidden = jnp.pad(hidden, ((0, 0), (0, extra), (0, 0))).reshape(batch, count, -1, hidden.shape[-1])
    targets = jnp.pad(targets, ((0, 0), (0, extra)), constant_values=-1).reshape(batch, count, -1)
    return hidden.swapaxes(0, 1), targets.swapaxes(0, 1)


@any_mesh
@jax.named_scope("loss")
def head_loss(params: Params, hidden: Float[Array, "B T D"], targets: Int[Array, "B T"], config: Config) -> Array:
    """The sum of the tokens' losses."""
    head = {"head": params.get("head", {})}
    if not config.has_head:
        return unembed(head, hidden, config)  # which says why not
    if config.tie_embeddings:
        head["embed"] = {"tokens": params["embed"]["tokens"]}
    head = as_arrays(head)
    if jax.export.is_symbolic_dim(targets.size):  # no chunk size suits every shape
        return token_losses(unembed(head, hidden, config), targets).sum()
    shares = shares_of(hidden, *targets.shape)
    vocab_ways = splitting(hidden, "vocab")[1]
    head, padded = _widen_vocabulary(head, config, _alignment(chip_of(hidden)) * vocab_ways)
    size = chunk_tokens(chip_of(hidden), len(hidden) // shares.batch_ways, padded // vocab_ways)
    if targets.size // shares.count <= size:
        return _chunk_loss(head, hidden, targets, config, padded, "batch", "length")

    # Each share of the batch gets a head of its own. So the loop needs no collective, and the heads'
    # gradients are summed once, after it.
    def for_each_share(path: Any, weight: Array) -> Array:
        if path[-1].key != "tokens":
            return constrain(jax.lax.broadcast(weight, (shares.count,)), shares.axis)
        return copy_for_shares(weight.astype(config.dtype), shares, "vocab")

    heads = jax.tree.map_with_path(for_each_share, head)
    chunks = in_chunks(shares.split(hidden), shares.split(targets), size)
    loop = functools.partial(_chunked_loss, config, padded)
    mesh_axes, _ = splitting(hidden, shares.axis)
    return jax.vmap(loop, (0, 1, 1), spmd_axis_name=mesh_axes or None)(heads, *chunks).sum()


def _alignment(chip: Chip) -> int:
    return 1 if chip.platform == "cpu" else GPU_ROWS  # a TPU's products, too, are faster for it


def _widen_vocabulary(head: Params, config: Config, multiple: int) -> tuple[Params, int]:
    """Rows of zeros, so that the vocabulary suits the chip's products and divides between devices."""
    extra = -(config.vocab_size or 0) % multiple

    def widen(path: Any, weight: Array) -> Array:
        by_token = path[-1].key == "tokens" or [step.key for step in path] == ["head", "bias"]
        return jnp.pad(weight, [(0, extra)] + [(0, 0)] * (weight.ndim - 1)) if by_token and extra else weight

    return jax.tree.map_with_path(widen, head), (config.vocab_size or 0) + extra


def _chunk_loss(head: Params, hidden: Array, targets: Array, config: Config, padded: int, *axes: str | None) -> Array:
    """`axes` are the logical axes of `targets`."""
    logits = unembed(head, hidden, config.replace(vocab_size=padded))
    logits = constrain(logits, *axes, "vocab")
    size = config.vocab_size or 0
    if padded != size:
        logits += spread(jnp.where(jnp.arange(padded) < size, 0, -math.inf), logits)
        targets = jnp.where(targets < size, targets, padded)
    return token_losses(logits, targets).sum()


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _chunked_loss(
    config: Config, padded: int, head: Params, hidden: Float[Array, "chunks N D"], targets: Int[Array, "chunks N"]
) -> Array:
    return jax.lax.map(
        lambda chunk: _chunk_loss(head, chunk[0], chunk[1], config, padded, None), (hidden, targets)
    ).sum()


@_chunked_loss.defjvp
def _chunked_loss_jvp(config: Config, padded: int, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Take each chunk's gradient while its logits exist. Rematerialising would compute them twice."""
    head, hidden, targets = primals

    def step(total: Params, chunk: Any) -> Any:
        loss, (by_head, by_hidden) = jax.value_and_grad(_chunk_loss, (0, 1))(head, *chunk, config, padded, None)
        return jax.tree.map(jnp.add, total, by_head), (loss, by_hidden)

    zeros = jax.tree.map(lambda weight: jnp.zeros_like(weight, jnp.float32), head)
    by_head, (losses, by_hidden) = jax.lax.scan(step, zeros, (hidden, targets))
    terms = jax.tree.map(lambda g, t: (g.astype(jnp.float32) * t).sum(), (by_head, by_hidden), tuple(tangents[:2]))
    return losses.sum(), jax.tree.reduce(jnp.add, terms)
