"""Cross-entropy, and a way to it that never holds all [B,T,V] logits."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from transformer.config import Config
from transformer.errors import UserError
from transformer.functional.blocks import Hidden
from transformer.functional.checks import as_array, as_mask, check_range, concrete
from transformer.functional.network import forward, unembed
from transformer.parts import Params
from transformer.sharding import constrain

CHUNK_LOGITS = 2**23  # per row of the batch: about 160 positions of GPT-2's vocabulary


def token_losses(logits: Float[Array, "*batch V"], targets: Int[Array, "*batch"]) -> Float[Array, "*batch"]:
    """-log p(target). Zero for a negative target, and NaN for one past the vocabulary."""
    logits = logits.astype(jnp.float32)
    # A comparison, not a gather: it fuses, and it shards along the vocabulary.
    is_target = jax.lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1) == targets[..., None]
    losses = jax.nn.logsumexp(logits, -1) - jnp.where(is_target, logits, 0).sum(-1)
    return jnp.where(targets < 0, 0, jnp.where(targets.astype(jnp.int32) < logits.shape[-1], losses, jnp.nan))


def _check_targets(targets: Any, shape: tuple[int, ...], vocab_size: int) -> Array:
    targets = as_array("targets", targets)
    if targets.shape != shape or not jnp.issubdtype(targets.dtype, jnp.integer):
        raise UserError(f"targets must be integers of shape {shape}, got {targets.dtype} {targets.shape}.")
    if (known := concrete(targets)) is not None:
        check_range("Target", np.maximum(known, 0), vocab_size)
    return targets


def cross_entropy(
    logits: Float[Array, "*batch V"], targets: Int[ArrayLike, "*batch"], mask: Bool[ArrayLike, "*batch"] | None = None
) -> Float[Array, ""]:
    """The mean loss in nats over targets that are not negative and not masked out."""
    labels = _check_targets(targets, logits.shape[:-1], logits.shape[-1])
    if (real := as_mask("mask", mask, labels.shape)) is not None:
        labels = jnp.where(real, labels.astype(jnp.int32), -1)
    logits = jnp.where((labels >= 0)[..., None], logits, 0)
    return token_losses(logits, labels).sum() / jnp.maximum((labels >= 0).sum(), 1)


def chunk_positions(hidden: Hidden, targets: Int[Array, "B T"], config: Config) -> tuple[Array, Array]:
    """Both arrays with their positions cut into chunks, along a new first axis."""
    batch, length = targets.shape
    count = min(length, -(-length * (config.vocab_size or 1) // CHUNK_LOGITS))
    count = next((n for n in range(count, 2 * count) if length % n == 0), count)
    extra = -length % count
    hidden = jnp.pad(hidden, ((0, 0), (0, extra), (0, 0))).reshape(batch, count, -1, hidden.shape[-1])
    targets = jnp.pad(targets, ((0, 0), (0, extra)), constant_values=-1).reshape(batch, count, -1)
    return hidden.swapaxes(0, 1), targets.swapaxes(0, 1)


def _chunk_loss(head: Params, hidden: Hidden, targets: Array, config: Config) -> Array:
    logits = constrain(unembed(head, hidden, config), "batch", None, "vocab")
    return token_losses(logits, targets).sum()


@functools.partial(jax.custom_jvp, nondiff_argnums=(3,))
def _chunked_loss(head: Params, hidden: Array, targets: Array, config: Config) -> Array:
    return jax.lax.map(lambda chunk: _chunk_loss(head, chunk[0], chunk[1], config), (hidden, targets)).sum()


@_chunked_loss.defjvp
def _chunked_loss_jvp(config: Config, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Take each chunk's gradient while its logits exist. Rematerialising would compute them twice."""
    head, hidden, targets = primals

    def step(total: Params, chunk: Any) -> Any:
        loss, (by_head, by_hidden) = jax.value_and_grad(_chunk_loss, (0, 1))(head, *chunk, config)
        return jax.tree.map(jnp.add, total, by_head), (loss, by_hidden)

    by_head, (losses, by_hidden) = jax.lax.scan(step, jax.tree.map(jnp.zeros_like, head), (hidden, targets))
    terms = jax.tree.map(lambda g, t: (g.astype(jnp.float32) * t).sum(), (by_head, by_hidden), tuple(tangents[:2]))
    return losses.sum(), jax.tree.reduce(jnp.add, terms)


def counted_targets(batch: Mapping[str, Any]) -> Int[Array, "B T"]:
    """A batch's targets, with -1 at padding."""
    targets = jnp.asarray(batch["targets"], jnp.int32)
    return targets if batch.get("mask") is None else jnp.where(jnp.asarray(batch["mask"]), targets, -1)


def language_model_loss(
    params: Params, batch: Mapping[str, Any], config: Config, dropout_key: PRNGKeyArray | None = None
) -> Float[Array, ""]:
    """The mean cross-entropy of `batch["targets"]` given `batch["tokens"]`.

    `targets[b, t]` is what position t should predict, or negative for nothing. The batch may also hold
    `forward`'s other arrays, such as `mask` and `segment_ids`.
    """
    if "targets" not in batch:
        raise UserError(f"The batch needs 'tokens' and 'targets', but has {sorted(batch)}.")
    names = ("embeddings", "mask", "attention_mask", "segment_ids", "token_type_ids", "positions")
    inputs: dict[str, Any] = {name: batch.get(name) for name in names}
    hidden = forward(params, batch.get("tokens"), config, logits=None, dropout_key=dropout_key, **inputs).hidden
    _check_targets(batch["targets"], hidden.shape[:2], config.vocab_size or 1)
    targets = counted_targets(batch)
    head = {"head": params.get("head", {})}
    if config.tie_embeddings and config.has_head:
        head["embed"] = {"tokens": params["embed"]["tokens"]}
    if targets.shape[1] * (config.vocab_size or 1) <= CHUNK_LOGITS:
        total = _chunk_loss(head, hidden, targets, config)
    else:
        total = _chunked_loss(head, *chunk_positions(hidden, targets, config), config)
    return total / jnp.maximum((targets >= 0).sum(), 1)
