"""One pass through a model: what all its layers share, one layer's view of that, and what comes out beside x."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from transformer.config import Config
from transformer.devices import chip_of
from transformer.errors import UserError
from transformer.functional.cache import Cache, LayerCache, require_causal, reserve, write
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
    shared = Pass(inputs.shape[0], queries, keys, inputs.attention_mask, rotary, seed, cache, slots)
    return dataclasses.replace(shared, capture=capture, edits=edits, max_segments=inputs.max_segments)


@dataclass
class Collector:
    """The one thing that a layer changes. It lives while that layer is traced, and then becomes its results."""

    attended: list[tuple[int, ...]] = field(default_factory=list)  # heads and size, of each attend's keys and values
    written: list[Array] = field(default_factory=list)  # the cache's new arrays, in the same order
    sites: dict[str, Array] = field(default_factory=dict)
    losses: dict[str, Array] = field(default_factory=dict)


class Collected(NamedTuple):
    """What all the layers give, besides the residual stream."""

    cached: tuple[LayerCache, ...]
    activations: Params
    losses: Params


@dataclass(frozen=True, repr=False)
class LayerPass:
    """One layer's view of a pass. The maths asks it for whatever is not maths."""

    config: Config
    shared: Pass
    layer: Array | int = 0
    stored: LayerCache | None = None
    source_heads: SourceHeads | None = None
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
        shared = dataclasses.replace(self.shared, queries=queries, keys=keys, pattern=None, bias_by_distance=None)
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

    def rotate(self, x: Float[Array, "B T H K"]) -> Float[Array, "B T H K"]:
        """Rotary positions, if this layer has them."""
        if self.config.positions != "rotary" or self.context is not None:
            return x
        frequencies = rotary_frequencies(self.config, x.shape[-1])
        table = self.shared.rotary.get(frequencies)
        return rotate(x, rotary_table(self.positions, frequencies) if table is None else table)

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

    def remember(
        self, k: Float[Array, "B T G K"], v: Float[Array, "B T G V"]
    ) -> tuple[Float[Array, "B G S K"], Float[Array, "B G S V"]]:
        """All the keys and values to attend to, heads first. Each attend of a layer has its own place in the cache."""
        place = len(self.collector.attended)
        self.collector.attended += [k.shape[2:], v.shape[2:]]
        if self.stored is None or self.shared.slots is None:
            return k.swapaxes(1, 2), v.swapaxes(1, 2)
        require_causal(self.config, "A KV cache")
        if place >= len(self.stored):
            raise UserError("This layer attends more often than its cache allows. Make that with init_cache.")
        keys = write(self.stored[place], k, self.shared.slots)
        values = write(self.stored[place + 1], v, self.shared.slots)
        self.collector.written += [keys, values]
        return keys, values

    def needs(self, q: Float[Array, "B T H K"], v: Float[Array, "B G S V"]) -> Needs:
        """What this layer asks of an attention kernel."""
        return Needs(
            chip_of(q),
            length=q.shape[1] if isinstance(q.shape[1], int) else None,
            head_sizes=(q.shape[-1], v.shape[-1]),
            square=self.mask.is_square,
            dropout=self.shared.seed is not None and self._rate(self.config.attention_dropout) > 0,
            pattern=self.shared.pattern is not None,
            hooks=bool(self.shared.hooked & {f"{self.prefix}attn_scores", f"{self.prefix}attn_weights"}),
        )

    def _rate(self, rate: float | None) -> float:
        return self.config.dropout if rate is None else rate

    def _seed(self, name: str) -> Seed | None:
        return None if self.shared.seed is None else fold(self.shared.seed, self.prefix + name, self.layer)
