"""Two tools built on capture and edits: the logit lens, and activation patching."""

import functools
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from transformer.config import Config
from transformer.errors import UserError
from transformer.explicit import any_mesh
from transformer.functional.forward import forward, unembed
from transformer.functional.hooks import Edit, site_axes
from transformer.functional.inputs import Ids, Inputs, Padding, check_inputs
from transformer.functional.layers import norm
from transformer.parts import Params
from transformer.weights.checks import check_entries
from transformer.weights.layers import unstack_params
from transformer.weights.spec import model_spec


@functools.partial(jax.jit, static_argnames="config")
@any_mesh
def logit_lens(params: Params, resid: Float[Array, "*batch D"], config: Config) -> Float[Array, "*batch V"]:
    """The logits that the model would give if it stopped at these values of the residual stream.

    Args:
        params: The model's weights.
        resid: [..., D] values of the "resid" site, as `forward` captures them.
        config: The model's Config.

    Returns:
        [..., V] logits, after the final norm and the head.

    Example:
        >>> import jax, transformer as tj
        >>> config = tj.Config(vocab_size=16, num_layers=2)
        >>> params = tj.init_params(jax.random.key(0), config)
        >>> resid = tj.forward(params, [[1, 2, 3]], config, capture=["resid"]).activations["resid"]
        >>> tj.logit_lens(params, resid, config).shape
        (2, 1, 3, 16)
    """
    check_entries(params, model_spec(config), "final_norm")
    return unembed(params, norm(params["final_norm"], resid, config) if config.final_norm else resid, config)


@functools.partial(jax.jit, static_argnames=("config", "metric", "site", "over"))
@any_mesh
def _sweep(
    params: Params,
    clean: Array,
    corrupted: Array,
    mask: Array | None,
    config: Config,
    metric: Callable[[Array], Array],
    site: str,
    over: str,
) -> Array:
    params = unstack_params(params) if config.scan is None else params  # once, not once per cell
    source = forward(params, clean, config, mask=mask, capture=site, logits=None).activations[site]
    axes = "L" + site_axes(site).replace("G", "H")
    count = source.shape[axes.index("H" if over == "heads" else "T")]

    def cell(index: Array) -> Array:
        edit = Edit.replace(site, source, layers=index // count, **{over: index % count})
        return metric(forward(params, corrupted, config, mask=mask, edits=[edit], logits="last").logits)  # type: ignore[arg-type]

    results = jax.lax.map(cell, jnp.arange(config.num_layers * count))
    return results.reshape(config.num_layers, count, *results.shape[1:])


def patching_sweep(
    params: Params,
    clean: Ids,
    corrupted: Ids,
    config: Config,
    metric: Callable[[Float[Array, "B V"]], Array],
    *,
    over: Literal["heads", "positions"] = "heads",
    site: str | None = None,
    mask: Padding | None = None,
) -> Float[Array, "L N"]:
    """Activation patching: run `corrupted` with one head or position of one layer taken from `clean`, for each in turn.

    Args:
        params: The model's weights.
        clean: [B, T] token ids, whose activations are patched in.
        corrupted: [B, T] token ids, on which the model runs.
        config: The model's Config.
        metric: A function from the [B, V] logits of the last position to one number.
        over: Whether to patch "heads" or "positions".
        site: The activation to patch. The default is "head_out" over heads, and "resid" over positions.
        mask: [B, T], true for real tokens.

    Returns:
        The metric for each layer and each head or position. The whole sweep is one compiled program.

    Example:
        >>> import jax, transformer as tj
        >>> config = tj.Config(vocab_size=16, num_layers=2, num_heads=4)
        >>> params = tj.init_params(jax.random.key(0), config)
        >>> tj.patching_sweep(params, [[1, 2]], [[3, 2]], config, lambda logits: logits[0, 5]).shape
        (2, 4)
    """
    if over not in ("heads", "positions") or site == "embed":
        raise UserError("A sweep is over 'heads' or 'positions', at a site inside the blocks.")
    if config.has_source:
        raise UserError("patching_sweep takes no source. For this model, give Edit.replace to forward yourself.")
    if np.shape(clean) != np.shape(corrupted):
        raise UserError(f"clean and corrupted must have one shape, got {np.shape(clean)} and {np.shape(corrupted)}.")
    site = site or ("head_out" if over == "heads" else "resid")
    Edit.zero(site, **{over: 0})  # refuses a site with no heads
    first, second = (check_inputs(config, Inputs(tokens, mask=mask)) for tokens in (clean, corrupted))
    return _sweep(params, first.tokens, second.tokens, first.mask, config, metric, site, over)
