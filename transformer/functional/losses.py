"""Cross-entropy of logits, and of a language model on a batch."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, Shaped

from transformer.config import Config
from transformer.docstrings import plain_signature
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
@plain_signature
def cross_entropy(
    logits: Float[Array, "*batch V"],
    targets: Int[ArrayLike, "*batch"],
    mask: Shaped[ArrayLike, "*#batch"] | None = None,
) -> Float[Array, ""]:
    """Compute the mean cross-entropy, in nats. The targets are not shifted.

    Args:
        logits: [..., vocab_size].
        targets: [...] ids. A negative one, such as -1 or -100, is ignored.
        mask: [...], false where a target should be ignored.

    Example:
        >>> import jax, numpy as np, transformer as tj
        >>> round(float(tj.cross_entropy(np.zeros((1, 2, 4), np.float32), np.array([[3, -1]]))), 3)  # log(4)
        1.386
    """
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


@plain_signature
def language_model_loss(
    params: Params, batch: Mapping[str, Any], config: Config, dropout_key: PRNGKeyArray | None = None
) -> Float[Array, ""]:
    """Run the model and return its mean cross-entropy, plus any auxiliary losses such as a mixture of experts'.

    For a large vocabulary it takes much less memory than `cross_entropy` on the logits of `forward`.

    Args:
        params, config: The model's weights and its `Config`.
        batch: A dict with "tokens" and "targets", each [batch, length]. The targets are not shifted: `targets[b, t]`
            is what position t should predict, and a negative one is ignored. The dict may also hold `forward`'s other
            arrays, such as "mask", "segment_ids" and "source".
        dropout_key: A random key, which turns dropout on.

    Example:
        >>> import jax, numpy as np, transformer as tj
        >>> config = tj.Config(vocab_size=100, d_model=32, num_layers=2)
        >>> params = tj.init_params(jax.random.key(0), config)
        >>> text = np.array([[5, 6, 7, 8]])
        >>> tj.language_model_loss(params, {"tokens": text[:, :-1], "targets": text[:, 1:]}, config).shape
        ()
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
