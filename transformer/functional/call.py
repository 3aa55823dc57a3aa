"""Call: what a part is handed besides its weights, and what is asked of a part in return."""

import contextlib
import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from transformer.config import Config
from transformer.errors import UserError
from transformer.functional.attention import apply_formula, prepare
from transformer.functional.layers import Hidden
from transformer.functional.masks import clear_padding
from transformer.functional.passes import LayerPass
from transformer.functional.positions import in_one_piece
from transformer.kernels.arrange import by_length
from transformer.parts import Params, Part
from transformer.weights.typed import as_arrays


class Call(LayerPass):
    """The last argument of a part's `apply`: what the current forward pass offers to one layer.

    `attend` computes attention with the pass's masks, RoPE and KV cache. `state` and `keep` carry a recurrent state.
    `real`, `positions`, `starts` and `tokens` are [batch, length] arrays that describe the tokens. `dropout`, `tap` and
    `add_loss` apply dropout, expose an activation and add an auxiliary loss. `publish` and `read` pass arrays to later
    layers. You never make a Call yourself.

    Example:
        >>> import jax, numpy as np, transformer as tj
        >>> def shared_qk(params, x, config, call):
        ...     q, v = (tj.ops.heads(params, name, x, config) for name in "qv")
        ...     return tj.ops.linear(params["out"], call.attend(q, q, v).reshape(x.shape))
        >>> config = tj.Config(vocab_size=100, attention_part=tj.Part("shared_qk", tj.ATTENTION.weights, shared_qk))
        >>> tj.forward(tj.init_params(jax.random.key(0), config), [[5, 6, 7]], config).logits.shape
        (1, 3, 100)
    """

    @property
    def tokens(self) -> Int[Array, "B T"]:
        """The ids, with 0 at padding."""
        if self.shared.tokens is None:
            raise UserError("A part reads call.tokens, and this call was given vectors. Pass ids to forward.")
        return clear_padding(jnp.asarray(self.shared.tokens), self.real)

    @property
    def embeddings(self) -> Hidden:
        """The residual stream as the first block got it."""
        if self.shared.embeddings is None:
            raise UserError("A part reads call.embeddings, which only a whole stack has. Use apply_blocks or forward.")
        return self.shared.embeddings

    @property
    def starts(self) -> Bool[Array, "B T"]:
        """True at the first real token of each document, where a recurrent part begins anew."""
        index = self.shared.queries.index
        first = jnp.broadcast_to(index == 0, (self.shared.rows, index.shape[1]))
        return first if self.real is None else first & self.real

    @property
    def is_packed(self) -> bool:
        """Whether a row may hold several documents."""
        return self.shared.queries.segment is not None

    @property
    def has_cache(self) -> bool:
        return self.stored is not None

    @property
    def state(self) -> Any:
        """This sublayer's state before these tokens. With no cache, its first value."""
        if self.sublayer not in self.states:
            raise UserError("A part uses call.state or call.keep, and declares none. Give it Part(..., state=...).")
        return self.states[self.sublayer]

    def keep(self, state: Any) -> None:
        """Give the state after these tokens. A row that has only padding keeps the one that it had."""
        before = self.state
        found, wanted = jax.tree.map(jnp.shape, state), jax.tree.map(jnp.shape, before)
        if found != wanted:
            raise UserError(f"call.keep was given a state of shape {found}, and the part's is {wanted}.")

        def settled(new: Array, old: Array) -> Array:
            new = jnp.asarray(new, old.dtype)
            return (
                new if self.real is None else jnp.where(self.real.any(1).reshape(-1, *[1] * (old.ndim - 1)), new, old)
            )

        self.collector.kept[self.sublayer] = jax.tree.map(settled, state, before)

    def publish(self, name: str, value: Any) -> None:
        """Hand arrays to the later sublayers of this pass, until another publishes that name."""
        self.collector.published[name] = value

    def read(self, name: str) -> Any:
        """What an earlier sublayer published."""
        published = {**self.published, **self.collector.published}
        if name not in published:
            raise UserError(f"A part reads {name!r}, which no earlier layer of this call has published.")
        self.collector.read.add(name)
        return published[name]

    def attend(
        self,
        q: Float[Array, "B T H K"],
        k: Float[Array, "B S G K"],
        v: Float[Array, "B S G V"] | int,
        sinks: Float[Array, " heads"] | None = None,
        *,
        scale: float | None = None,
        rotate: bool = True,
        publish: str | None = None,
    ) -> Float[Array, "B T H V"]:
        """Attention with this pass's RoPE, cache, masks, score_mod and back end.

        If `v` is a number, the values are the keys' first `v` columns, and only the keys are cached. `sinks` are
        each head's score for a key that has no value. `publish` names the keys and values, for `attend_to`.
        """
        call = self._attending(q, sinks, scale, rotate)
        if isinstance(v, int) and (call.config.positions == "rotary" or not 0 < v <= k.shape[-1]):
            raise UserError(f"To use the keys' first {v} columns as values, give rotate=False and keys that wide.")
        if isinstance(v, int) and any(edit.site in ("k", "v") for edit in self.shared.edits):
            raise UserError("This layer's keys are its values too, so 'k' and 'v' cannot be edited. Try 'head_out'.")
        q, keys = prepare("q", q, call), call.remember(prepare("k", k, call))
        values = keys[..., :v] if isinstance(v, int) else call.remember(prepare("v", v, call))
        if publish is not None:
            self.publish(publish, (keys, values))
        return by_length(apply_formula(q, keys, values, call))

    def attend_to(
        self,
        q: Float[Array, "B T H K"],
        name: str,
        sinks: Float[Array, " heads"] | None = None,
        *,
        scale: float | None = None,
        rotate: bool = True,
    ) -> Float[Array, "B T H V"]:
        """`attend`, to the keys and values that an earlier layer published. This layer caches nothing for it."""
        call = self._attending(q, sinks, scale, rotate)
        keys, values = self.read(name)
        return by_length(apply_formula(prepare("q", q, call), keys, values, call))

    def _attending(self, q: Array, sinks: Array | None, scale: float | None, rotate: bool) -> Self:
        if sinks is not None and sinks.shape != q.shape[2:3]:
            raise UserError(f"sinks must hold one score for each of the {q.shape[2]} heads, got shape {sinks.shape}.")
        config = self.config if scale is None else self.config.replace(attention_scale=scale)
        if not rotate:
            config = config.replace(positions="none")
        return dataclasses.replace(self, config=config, sinks=None if sinks is None else sinks.astype(jnp.float32))


def first_state(part: Part, config: Config, batch: int) -> Any:
    assert part.state is not None
    state = jax.tree.map(jnp.asarray, part.state(config, batch))
    if any(x.shape[:1] != (batch,) for x in jax.tree.leaves(state)):
        raise UserError(
            f"Each array in the state of the part {part.name!r} must begin with the batch axis, of {batch}. "
            f"Got {jax.tree.map(jnp.shape, state)}."
        )
    return state


def run_part(name: str, part: Part, params: Params, x: Hidden, call: Call) -> Hidden:
    """The update that the sublayer `name` makes."""
    if not part.typed_weights:
        params = as_arrays(params)
    call = dataclasses.replace(call, sublayer=name, states=_state_for(name, part, call))
    exact = jax.default_matmul_precision("highest") if x.dtype == jnp.float32 else contextlib.nullcontext()
    with exact, jax.named_scope(name):  # so that a user's plain `@` is true float32 too
        update = part.apply(params, x, call.config, call)

    if getattr(update, "shape", None) != x.shape:
        got = f"shape {update.shape}" if hasattr(update, "shape") else f"a {type(update).__name__}"
        raise UserError(f"The part {part.name!r} returned {got}. It must return its input's shape, {x.shape}.")
    if call.shared.cache is not None:
        _require_memory(name, part, call)
    segments = call.shared.queries.segment
    if part.state is not None and segments is not None:  # under jit nothing can raise
        update = jnp.where(in_one_piece(call.starts, call.real, segments)[:, None, None], update, jnp.nan)
    return update.astype(x.dtype)


def _state_for(name: str, part: Part, call: Call) -> dict[str, Any]:
    if part.state is None:
        return {}
    if call.shared.pattern is not None or call.context is not None:
        raise UserError(f"The part {part.name!r} is recurrent, so it takes no attention_mask and no context.")
    if call.shared.cache is None:
        return {name: first_state(part, call.config, call.shared.rows)}
    if name not in call.states:
        raise UserError(f"The cache holds no state for the part {part.name!r}. Make it with init_cache(config, ...).")
    return {name: call.states[name]}


def _require_memory(name: str, part: Part, call: Call) -> None:
    found = call.collector
    if part.state is not None and name not in found.kept:
        raise UserError(f"The part {part.name!r} has a state and never calls call.keep, so it cannot use a cache.")
    if name == "attn" and part.state is None and not found.attended and not found.read:
        raise UserError(
            f"The part {part.name!r} never calls call.attend and has no state, so it cannot use a KV cache."
        )
