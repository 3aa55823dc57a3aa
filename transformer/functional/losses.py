"""Cross-entropy of logits, and of a language model on a batch."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, Shaped

from transformer.config import Config
from transformer.errors import UserError
from transformer.explicit import any_mesh
from transformer.functional.checks import as_array, as_mask, check_range, concrete
from transformer.functional.forward import forward
from transformer.functional.head_loss import CPU_LOGITS, head_loss, in_chunks, token_losses
from transformer.functional.layers import Hidden
from transformer.parts import Params


def _check_targets(targets: Any, shape: tuple[int, ...], vocab_size: int) -> Array:
    targets = as_array("targets", targets)
    if targets.shape != shape or not jnp.issubdtype(targets.dtype, jnp.integer):
        raise UserError(f"targets must be integers of shape {shape}, got {targets.dtype} {targets.shape}.")
    if (known := concrete(targets)) is not None:
        check_range("Target", np.maximum(known, 0), vocab_size)
    return targets


@any_mesh
def cross_entropy(
    logits: Float[Array, "*batch V"],
    targets: Int[ArrayLike, "*batch"],
    mask: Shaped[ArrayLike, "*#batch"] | None = None,
) -> Float[Array, ""]:
    """The mean loss in nats over targets that are not negative and not masked out."""
    labels = _check_targets(targets, logits.shape[:-1], logits.shape[-1])
    if (real := as_mask("mask", mask, labels.shape)) is not None:
        labels = jnp.where(real, labels.astype(jnp.int32), -1)
    logits = jnp.where((labels >= 0)[..., None], logits, 0)
    return token_losses(logits, labels).sum() / jnp.maximum((labels >= 0).sum(), 1)


def chunk_positions(hidden: Hidden, targets: Int[Array, "B T"], config: Config) -> tuple[Array, Array]:
    """Both arrays with their positions cut into chunks whose logits are small, along a new first axis."""
    return in_chunks(hidden, targets, max(1, CPU_LOGITS // (config.vocab_size or 1)))


def counted_targets(batch: Mapping[str, Any]) -> Int[Array, "B T"]:
    """A batch's targets, with -1 at padding."""
    targets = jnp.asarray(batch["targets"], jnp.int32)
    return targets if batch.get("mask") is None else jnp.where(jnp.asarray(batch["mask"]), targets, -1)


def language_model_loss(
    params: Params, batch: Mapping[str, Any], config: Config, dropout_key: PRNGKeyArray | None = None
) -> Float[Array, ""]:
    """The mean cross-entropy of `batch["targets"]` given `batch["tokens"]`, plus what parts gave to `call.add_loss`.

    `targets[b, t]` is what position t should predict, or negative for nothing. The batch may also hold
    `forward`'s other arrays, such as `mask` and `segment_ids`.
    """
    loss, auxiliary = language_model_terms(params, batch, config, dropout_key)
    return sum(auxiliary.values(), start=loss)


def language_model_terms(
    params: Params, batch: Mapping[str, Any], config: Config, dropout_key: PRNGKeyArray | None = None
) -> tuple[Float[Array, ""], dict[str, Array]]:
    """The cross-entropy alone, and the auxiliary losses by name."""
    if "targets" not in batch:
        raise UserError(f"The batch needs 'tokens' and 'targets', but has {sorted(batch)}.")
    names: tuple[str, ...] = ("embeddings", "mask", "attention_mask", "segment_ids", "token_type_ids", "positions")
    names += ("source", "source_mask", "source_segment_ids", "max_segments")
    inputs: dict[str, Any] = {name: batch.get(name) for name in names}
    out = forward(params, batch.get("tokens"), config, logits=None, dropout_key=dropout_key, **inputs)
    _check_targets(batch["targets"], out.hidden.shape[:2], config.vocab_size or 1)
    targets = counted_targets(batch)
    count = jnp.maximum((targets >= 0).sum(), 1)
    return head_loss(params, out.hidden, targets, config) / count, out.losses
