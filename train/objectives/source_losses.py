"""Each source's validation loss, by way of metrics that are means over all of a mixture's counted tokens."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from train.start.mixture import SOURCE, Mixture


def source_terms(mixture: Mixture, loss: Float[Array, ""], batch: Any) -> dict[str, Array]:
    """For each source, whether this batch is from it, and if so its loss."""
    if SOURCE not in batch:  # it is from a set for the whole run, or the user's own
        return {}
    terms = {}
    for source, name in enumerate(mixture.names):
        is_from = batch[SOURCE].max() == source
        terms[f"tokens/{name}"] = is_from.astype(loss.dtype)
        terms[f"loss/{name}"] = jnp.where(is_from, loss, 0)
    return terms


def source_losses(mixture: Mixture, means: Mapping[str, float]) -> dict[str, float]:
    """Each source's loss. The run's own weighs them as training does, whatever the sizes of their validation sets."""
    losses, shares = {}, {}
    for name, share in zip(mixture.names, mixture.shares, strict=True):
        if tokens := means.get(f"tokens/{name}"):  # none, if the source holds nothing out
            losses[f"loss/{name}"] = means[f"loss/{name}"] / tokens
            if share:
                shares[f"loss/{name}"] = share
    if not shares:
        return losses
    return {"loss": sum(share * losses[key] for key, share in shares.items()) / sum(shares.values())} | losses
