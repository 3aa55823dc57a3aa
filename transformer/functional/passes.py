"""One pass through a model: what all its layers share, one layer's view of that, and what comes out beside x."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from transformer.config import Config
from transformer.devices import chip_of
from transformer.errors import UserError
from transformer.functional.cache import (
    Cache,
    LayerCache,
    LayerState,
    require_causal,
    reserve,
    ring_keys,
    ring_slots,
    spoil_overflow,
    unrolled,
    write,
)
from transformer.functional.dropout import Seed, dropout, fold, seed_from
from transformer.functional.hooks import CROSS, Captures, Edit, apply_edit
from transformer.functional.inputs import Inputs
from transformer.functional.layers import soft_cap
from transformer.functional.masks import Mask, Side
from transformer.functional.positions import (
    Frequencies,
    count_tokens,
    relative_bias,
    rotary_frequencies,
    rotary_table,
    rotate,
    rotate_neighbours,
)
from transformer.functional.source import Source, SourceHeads
from transformer.kernels.choice import FUSED, Needs
from transformer.parts import Params
from transformer.plan import only_layer, plan_of

LOSS_MARK = "auxiliary_loss"  # in a jaxpr, so that the trainer can see whether a loss uses one


@dataclass(frozen=True, repr=False)
class Pass:
    """What is worked out once for all the layers."""

    rows: int
    queries: Side
    keys: Side
    pattern: Bool[Array, "#B T S"] | None
    rotary: Mapping[Frequencies, Array]
    seed: Seed | None
    cache: Cache | None  # with room made for the new tokens
    slots: Int[Array, "B T"] | None  # where they go
    context: Float[Array, "B S D"] | None = None  # for `multi_head_attention` alone, in place of x's own keys
    source: Source | None = None  # for the blocks' cross-attention
    bias_by_distance: Float[Array, "H distances"] | None = None
    capture: Captures = ()
    edits: tuple[Edit, ...] = ()
    max_segments: int | None = None
    dense_layers: int = 0  # among layers with experts
    tokens: Int[Array, "B T"] | None = None
    embeddings: Float[Array, "B T D"] | None = None  # the first block's input

    @property
    def hooked(self) -> set[str]:
        """The sites that are captured or edited."""
        return {site for site, _ in self.capture} | {edit.site for edit in self.edits}

    def mask(self, layer: Config) -> Mask:
        if self.context is not None:
            return Mask(self.queries, self.keys, pattern=self.pattern)
        window = only_layer(layer).window
        assert not isinstance(window, tuple)
        return Mask(self.queries, self.keys, layer.causal, window, self.pattern, self.max_segments)


def begin(config: Config, inputs: Inputs, capture: Captures = (), edits: tuple[Edit, ...] = ()) -> Pass:
    segments = None if inputs.segment_ids is None else jnp.broadcast_to(inputs.segment_ids, inputs.shape)
    real = None if inputs.mask is None else jnp.asarray(inputs.mask)
    index = count_tokens(inputs.shape[1], real, segments)
    if inputs.cache is not None:
        index += inputs.cache.length[:, None]
    positions = index if inputs.positions is None else jnp.asarray(inputs.positions, jnp.int32)

    queries = keys = Side(index, positions, real, segments)
    cache = slots = None
    if inputs.cache is not None:
        cache, slots, keys = reserve(inputs.cache, queries)

    waves = [
        rotary_frequencies(layer, layer.head_size) for layer in plan_of(config).kinds if layer.positions == "rotary"
    ]
    rotary = {frequencies: rotary_table(positions, frequencies) for frequencies in dict.fromkeys(waves)}
    seed = seed_from(inputs.dropout_key)
    dense = sum(not layer.num_experts for layer in plan_of(config).layers) if config.num_experts else 0
    shared = Pass(inputs.shape[0], queries, keys, inputs.attention_mask, rotary, seed, cache, slots, dense_layers=dense)
    return dataclasses.replace(
        shared, capture=capture, edits=edits, max_segments=inputs.max_segments, tokens=inputs.tokens
    )


class Attended(NamedTuple):
    """One array that a layer caches."""

    heads: int
    size: int
    window: int | None


@dataclass
class Collector:
    """The one thing that a layer changes. It lives while that layer is traced, and then becomes its results."""

    attended: list[Attended] = field(default_factory=list)
    written: list[Array] = field(default_factory=list)  # the cache's new arrays, in the same order
    kept: LayerState = field(default_factory=dict)
    published: dict[str, Any] = field(default_factory=dict)
    read: set[str] = field(default_factory=set)  # the names of published values that it used
    sites: dict[str, Array] = field(default_factory=dict)
    losses: dict[str, Array] = field(default_factory=dict)


class Collected(NamedTuple):
    """What all the layers give, besides the residual stream."""

    cached: tuple[LayerCache, ...]
    activations: Params
    losses: Params
    states: tuple[LayerState, ...] = ()


def finish(shared: Pass, x: Float[Array, "B T D"], collected: Collected) -> tuple[Float[Array, "B T D"], Cache | None]:
    """The result, and the cache with what the layers wrote."""
    if shared.cache is None:
        return x, None
    states = collected.states if shared.cache.states else ()
    cache = dataclasses.replace(shared.cache, layers=collected.cached, states=states)
    return spoil_overflow(x, cache), cache


@dataclass(frozen=True, repr=False)
class LayerPass:
    """One layer's view of a pass. The maths asks it for whatever is not maths."""

    config: Config
    shared: Pass
    layer: Array | int = 0
    stored: LayerCache | None = None
    source_heads: SourceHeads | None = None
    states: LayerState = field(default_factory=dict)  # from the cache
    published: Mapping[str, Any] = field(default_factory=dict)  # by the layers before this one
    sublayer: str = "attn"
    sinks: Float[Array, " H"] | None = None  # of the attend that is running
    prefix: str = ""  # before the names of its sites and its dropout
    collector: Collector = field(default_factory=Collector)

    @property
    def positions(self) -> Int[Array, "#B T"]:
        return self.shared.queries.position

    @property
    def real(self) -> Bool[Array, "B T"] | None:
        """False at padding, or None if there is none."""
        return self.shared.queries.real

    @property
    def context(self) -> Float[Array, "B S D"] | None:
        return self.shared.context

    @property
    def mask(self) -> Mask:
        return self.shared.mask(self.config)

    def mask_over(self, keys: Float[Array, "B G S K"]) -> Mask:
        """The mask for keys that `remember` gave, which may lie in a ring."""
        cache = self.shared.cache
        if cache is None or keys.shape[2] == cache.capacity:
            return self.mask
        self._require_window(keys.shape[2])
        return dataclasses.replace(self.mask, keys=ring_keys(cache, keys.shape[2]))

    def _require_window(self, slots: int) -> None:
        window = self.mask.window
        if window is None or window > slots:
            raise UserError(
                f"Attention with window={window} was given keys that are cached for only {slots} tokens. Make the "
                "cache with init_cache(config, ...), and share keys only between layers of one window."
            )

    def under(self, config: Config) -> Self:
        """The same layer with other settings, as when a part hands a changed Config to a built-in one."""
        return dataclasses.replace(self, config=config)

    @property
    def source_hidden(self) -> Float[Array, "B S D"]:
        assert self.shared.source is not None and self.shared.source.hidden is not None
        return self.shared.source.hidden

    def across(self, num_queries: int, num_keys: int) -> Self:
        """This layer's cross-attention, which hides only padding and other documents."""
        source, queries = self.shared.source, self.shared.queries
        assert source is not None
        if num_queries != queries.index.shape[1]:  # several rows share a source, and attend as one
            positions = jnp.broadcast_to(queries.position, (self.shared.rows, queries.index.shape[1]))
            positions = positions.reshape(-1, num_queries)
            queries = Side(positions, positions)
        index = jnp.arange(num_keys)[None]
        keys = Side(index, index, source.real, source.segments)
        shared = dataclasses.replace(
            self.shared, queries=queries, keys=keys, pattern=None, bias_by_distance=None, cache=None
        )
        unplaced = self.config.replace(causal=False, window=None, score_mod=None, relative_buckets=0)
        if unplaced.attention in FUSED.values():  # these serve only self-attention
            unplaced = unplaced.replace(attention="auto")
        return dataclasses.replace(self, config=unplaced, shared=shared, prefix=CROSS)

    def tap(self, site: str, x: Array) -> Array:
        """The identity, unless the caller edits this site. A capture sees the edited value."""
        site = self.prefix + site
        for edit in self.shared.edits:
            if edit.site == site:
                x = apply_edit(edit, x, self.layer, self.positions, self.config.num_layers)
        self.collector.sites[site] = x
        return x

    def add_loss(self, name: str, value: Float[ArrayLike, "..."]) -> None:
        """Add one number to `Output.losses[name]`, which sums over the layers."""
        if not isinstance(name, str) or jnp.shape(value) != ():
            raise UserError(f"add_loss takes a name and one number, got {name!r} and shape {jnp.shape(value)}.")
        losses = self.collector.losses
        losses[name] = losses.get(name, 0) + checkpoint_name(jnp.asarray(value, jnp.float32), f"{LOSS_MARK}<{name}>")

    def dropout(self, name: str, x: Array, rate: float | None = None) -> Array:
        """Dropout while training. Each `name` drops different elements. The rate defaults to the Config's."""
        return dropout(x, self._rate(rate), self._seed(name))

    def drop_weights(self, weights: Float[Array, "B H T S"], first_query: Array | int) -> Float[Array, "B H T S"]:
        rate = self._rate(self.config.attention_dropout)
        return dropout(weights, rate, self._seed("attn_weights"), (first_query, 0))

    def rotate(
        self,
        x: Float[Array, "B T H K"],
        width: int | None = None,
        *,
        interleaved: bool = False,
        frequencies: Frequencies | None = None,
    ) -> Float[Array, "B T H K"]:
        """RoPE on the first `width` columns of each head, if this layer's positions are rotary.

        Column i pairs with i + width/2, or if `interleaved`, 2i with 2i + 1. `frequencies` replace the Config's.
        """
        if self.config.positions != "rotary" or self.context is not None:
            return x
        if frequencies is None:
            frequencies = rotary_frequencies(self.config, x.shape[-1] if width is None else width)
        turned = 2 * len(frequencies.radians)
        if turned > x.shape[-1] or width not in (None, turned):
            raise UserError(
                f"RoPE cannot rotate {turned} dimensions of heads of size {x.shape[-1]}, with width={width}."
            )
        table = self.shared.rotary.get(frequencies)
        table = rotary_table(self.positions, frequencies) if table is None else table
        turn = rotate_neighbours if interleaved else rotate
        if turned == x.shape[-1]:
            return turn(x, table)
        return jnp.concatenate([turn(x[..., :turned], table), x[..., turned:]], -1)

    def modify_scores(self, scores: Float[Array, "B H T S"], mask: Mask) -> Float[Array, "B H T S"]:
        """The cap, the bias by distance and the user's score_mod, as far as the model has them."""
        scores = soft_cap(scores, self.config.attention_cap)
        if self.config.relative_buckets and self.context is None:
            if self.shared.bias_by_distance is None:
                raise UserError("The relative biases belong to the whole stack, so use apply_blocks or forward.")
            scores += relative_bias(self.shared.bias_by_distance, mask.queries.position, mask.keys.position)
        if self.config.score_mod is None:
            return scores
        head = jnp.arange(scores.shape[1])[None, :, None, None]
        query_position = mask.queries.position[:, None, :, None]
        key_position = mask.keys.position[:, None, None, :]
        modified = self.config.score_mod(scores, head, query_position, key_position)
        if jnp.shape(modified) != scores.shape:
            raise UserError(f"score_mod returned shape {jnp.shape(modified)} for scores of {scores.shape}.")
        return modified.astype(jnp.float32)

    def remember(self, new: Float[Array, "B T G K"]) -> Float[Array, "B G S K"]:
        """All the keys, or values, to attend to, heads first. Each call in a layer has its own place in the cache."""
        place = len(self.collector.attended)
        self.collector.attended.append(Attended(new.shape[2], new.shape[3], self.mask.window))
        cache, slots = self.shared.cache, self.shared.slots
        if self.stored is None or cache is None or slots is None:
            return new.swapaxes(1, 2)
        require_causal(self.config, "A KV cache")
        if place >= len(self.stored):
            raise UserError("This layer attends more often than its KV cache has room for. Make it with init_cache.")
        stored = self.stored[place]
        size = stored.shape[2]
        is_ring = size != cache.capacity
        written = write(stored, new, ring_slots(slots, cache, size) if is_ring else slots)
        self.collector.written.append(written)
        if not is_ring:
            return written
        self._require_window(size)
        # Several tokens would overwrite keys that the first of them needs. Patterns and hooks count keys from 0.
        reads_ring = new.shape[1] == 1 and self.shared.pattern is None and not self._hooks_scores
        return written if reads_ring else write(unrolled(stored, cache.capacity), new, slots)

    def needs(self, q: Float[Array, "B T H K"], v: Float[Array, "B G S V"]) -> Needs:
        """What this layer asks of an attention kernel."""
        return Needs(
            chip_of(q),
            length=q.shape[1] if isinstance(q.shape[1], int) else None,
            head_sizes=(q.shape[-1], v.shape[-1]),
            square=self.mask.is_square,
            dropout=self.shared.seed is not None and self._rate(self.config.attention_dropout) > 0,
            pattern=self.shared.pattern is not None,
            hooks=self._hooks_scores,
            sinks=self.sinks is not None,
        )

    @property
    def _hooks_scores(self) -> bool:
        return bool(self.shared.hooked & {f"{self.prefix}attn_scores", f"{self.prefix}attn_weights"})

    def _rate(self, rate: float | None) -> float:
        return self.config.dropout if rate is None else rate

    def _seed(self, name: str) -> Seed | None:
        return None if self.shared.seed is None else fold(self.shared.seed, self.prefix + name, self.layer)
