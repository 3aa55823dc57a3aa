"""Call: what a part is handed besides its weights. It hides masks, the cache, kernels, dropout and hooks."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from transformer.config import Config
from transformer.devices import chip_of
from transformer.errors import UserError
from transformer.functional import checks
from transformer.functional.attention import attention_scores, masked_softmax, mix_values
from transformer.functional.cache import Cache, LayerCache, reserve, write
from transformer.functional.dropout import Seed, dropout, fold, seed_from
from transformer.functional.hooks import Captures, Edit, apply_edit
from transformer.functional.masks import Mask, Side
from transformer.functional.positions import count_tokens, rotary_table, rotate
from transformer.kernels.choice import Needs, choose_kernel
from transformer.sharding import constrain


@dataclass(repr=False)
class Call:
    """One layer's view of one pass. Parts use `positions`, `real`, `context`, `layer` and the methods.

    It lives only while a layer is traced: what it gathers leaves as that layer's return values.
    """

    config: Config
    mask: Mask
    context: Float[Array, "B S D"] | None = None
    seed: Seed | None = None
    rotary: Float[Array, "2 #B T 1 K/2"] | None = None
    slots: Int[Array, "B T"] | None = None
    capture: Captures = ()
    edits: tuple[Edit, ...] = ()
    layer: Array | int = 0
    stored: LayerCache | None = None
    written: LayerCache | None = None
    seen: dict[str, Array] = field(default_factory=dict)

    @property
    def positions(self) -> Int[Array, "#B T"]:
        return self.mask.queries.position

    @property
    def real(self) -> Bool[Array, "B T"] | None:
        """False at padding, or None if there is none."""
        return self.mask.queries.real

    def tap(self, site: str, x: Array) -> Array:
        """The identity, unless the caller edits this site. A capture sees the edited value."""
        for edit in self.edits:
            if edit.site == site:
                x = apply_edit(edit, x, self.layer, self.positions, self.config.num_layers)
        self.seen[site] = x
        return x

    def dropout(self, name: str, x: Array, rate: float | None = None) -> Array:
        """Dropout while training. Each `name` drops different elements. The rate defaults to the Config's."""
        return dropout(x, self._rate(rate), self._seed(name))

    def attend(
        self, q: Float[Array, "B T H K"], k: Float[Array, "B S G K"], v: Float[Array, "B S G K"]
    ) -> Float[Array, "B T H K"]:
        """Attention with this pass's rotary positions, cache, masks, score_mod and back end."""
        q, k, v = (constrain(x.astype(self.config.dtype), "batch", None, "heads") for x in (q, k, v))
        if self.rotary is not None:
            q, k = rotate(q, self.rotary), rotate(k, self.rotary)
        q, k, v = self.tap("q", q), self.tap("k", k), self.tap("v", v)
        k, v = self._remember(k, v)
        kernel = choose_kernel(self.config, self._needs(q))
        out = self._plain(q, k, v, self.mask) if kernel is None else kernel(q, k, v, self.mask, self._plain)
        return self.tap("head_out", checkpoint_name(out, "attention"))

    def _plain(self, q: Array, k: Array, v: Array, mask: Mask, first_query: Array | int = 0) -> Array:
        scores = attention_scores(q, k)
        if self.config.score_mod is not None:
            head = jnp.arange(q.shape[2])[None, :, None, None]
            at, to = mask.queries.position[:, None, :, None], mask.keys.position[:, None, None, :]
            modified = self.config.score_mod(scores, head, at, to)
            if jnp.shape(modified) != scores.shape:
                raise UserError(f"score_mod returned shape {jnp.shape(modified)} for scores of {scores.shape}.")
            scores = modified.astype(jnp.float32)
        weights = self.tap("attn_weights", masked_softmax(self.tap("attn_scores", scores), mask.dense()))
        rate = self._rate(self.config.attention_dropout)
        return mix_values(dropout(weights, rate, self._seed("attn_weights"), (first_query, 0)), v)

    def _remember(self, k: Array, v: Array) -> LayerCache:
        """All the keys and values to attend to, heads first."""
        if self.stored is None or self.slots is None:
            return k.swapaxes(1, 2), v.swapaxes(1, 2)
        if self.written is not None:
            raise UserError("A layer's cache serves one call.attend. Join the heads and attend once.")
        self.written = write(self.stored[0], k, self.slots), write(self.stored[1], v, self.slots)
        return self.written

    def _needs(self, q: Array) -> Needs:
        hooked = {site for site, _ in self.capture} | {edit.site for edit in self.edits}
        return Needs(
            chip_of(q),
            length=q.shape[1],
            square=self.mask.is_square,
            dropout=self.seed is not None and self._rate(self.config.attention_dropout) > 0,
            pattern=self.mask.pattern is not None,
            hooks=bool(hooked & {"attn_scores", "attn_weights"}),
        )

    def _rate(self, rate: float | None) -> float:
        return self.config.dropout if rate is None else rate

    def _seed(self, name: str) -> Seed | None:
        return None if self.seed is None else fold(self.seed, name, self.layer)


def at_layer(call: Call, layer: Array | int, stored: LayerCache | None) -> Call:
    return dataclasses.replace(call, layer=layer, stored=stored, written=None, seen={})


def begin(
    config: Config,
    shape: tuple[int, ...],
    *,
    mask: Any = None,
    segment_ids: Any = None,
    positions: Any = None,
    attention_mask: Any = None,
    cache: Cache | None = None,
    dropout_key: PRNGKeyArray | None = None,
) -> tuple[Call, Cache | None]:
    """Work out once what all the layers of a [B,T] pass share. The cache comes back with its new lengths."""
    segment_ids, positions = (checks.as_array("segment_ids", segment_ids), checks.as_array("positions", positions))
    checks.check_ids("segment_ids", segment_ids, shape)
    checks.check_ids("positions", positions, shape)
    real = checks.as_mask("mask", mask, shape)
    segments = None if segment_ids is None else jnp.broadcast_to(segment_ids, shape)
    index = count_tokens(shape[1], real, segments)
    if cache is not None:
        index += cache.length[:, None]
    queries = keys = Side(index, index if positions is None else positions.astype(jnp.int32), real, segments)
    slots = None
    if cache is not None:
        cache, slots, keys = reserve(cache, queries)
    pattern = checks.as_mask("attention_mask", attention_mask, (*shape, keys.index.shape[1]))
    rotary = rotary_table(queries.position, config) if config.positions == "rotary" else None
    visible = Mask(queries, keys, config.causal, config.window, pattern)
    return Call(config, visible, seed=seed_from(dropout_key), rotary=rotary, slots=slots), cache
