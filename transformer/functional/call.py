"""Call: what a part is handed besides its weights, and what is asked of a part in return."""

import contextlib

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from transformer.errors import UserError
from transformer.functional.attention import attend
from transformer.functional.layers import Hidden
from transformer.functional.passes import LayerPass
from transformer.parts import Params, Part
from transformer.weights.typed import as_arrays


class Call(LayerPass):
    """One layer's view of one pass.

    Parts use `positions`, `real`, `context`, `layer`, `attend`, `dropout`, `tap` and `add_loss`.
    """

    def attend(
        self, q: Float[Array, "B T H K"], k: Float[Array, "B S G K"], v: Float[Array, "B S G V"]
    ) -> Float[Array, "B T H V"]:
        """Attention with this pass's rotary positions, cache, masks, score_mod and back end."""
        return attend(q, k, v, self)


def run_part(name: str, part: Part, params: Params, x: Hidden, call: Call) -> Hidden:
    """The update that the sublayer `name` makes."""
    config = call.config
    if part in (config.attention_part, config.feed_forward_part):
        params = as_arrays(params)  # a user's maths knows nothing of typed weights
    exact = jax.default_matmul_precision("highest") if x.dtype == jnp.float32 else contextlib.nullcontext()
    with exact, jax.named_scope(name):  # so that a user's plain `@` is true float32 too
        update = part.apply(params, x, config, call)

    if getattr(update, "shape", None) != x.shape:
        got = f"shape {update.shape}" if hasattr(update, "shape") else f"a {type(update).__name__}"
        raise UserError(f"The part {part.name!r} returned {got}. It must return its input's shape, {x.shape}.")
    if name == "attn" and call.stored is not None and not call.collector.attended:
        raise UserError(f"The part {part.name!r} never calls call.attend, so it cannot use a KV cache.")
    return update.astype(x.dtype)
