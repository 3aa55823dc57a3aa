"""The public ways into a whole model. Each checks what it is given, and then runs network.py under jit."""

import dataclasses
import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from transformer.config import Config
from transformer.errors import UserError
from transformer.explicit import any_mesh
from transformer.functional.cache import Cache, spoil_overflow
from transformer.functional.exporting import exportable
from transformer.functional.hooks import Capture, Captures, Edit, check_capture, check_edits
from transformer.functional.inputs import Ids, Inputs, Padding, Pattern, RowIds, check_inputs
from transformer.functional.layers import Hidden
from transformer.functional.network import run_blocks, run_embedding, run_head
from transformer.functional.one_layer import start
from transformer.functional.passes import LayerPass, begin
from transformer.parts import Params
from transformer.weights.checks import check_entries, check_model, check_params
from transformer.weights.spec import model_spec, stack_spec


@exportable
@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Output:
    """What `forward` returns. Values at padded positions mean nothing."""

    logits: Float[Array, "B T V"] | Float[Array, "B V"] | None
    hidden: Hidden  # after the final norm, before any head
    cache: Cache | None
    activations: dict[str, Array]
    losses: dict[str, Array] = field(default_factory=dict)  # what parts gave to `call.add_loss`, summed over layers

    def __repr__(self) -> str:
        shapes = jax.tree.map(lambda x: list(jnp.shape(x)), (self.logits, self.hidden, self.activations))
        losses = f", losses={list(self.losses)}" if self.losses else ""
        return "Output(logits={}, hidden={}, activations={}, cache={}{})".format(*shapes, self.cache, losses)


def forward(
    params: Params,
    tokens: Ids | None,
    config: Config,
    *,
    embeddings: Float[ArrayLike, "B T D"] | None = None,
    mask: Padding | None = None,
    attention_mask: Pattern | None = None,
    segment_ids: RowIds | None = None,
    token_type_ids: RowIds | None = None,
    positions: RowIds | None = None,
    cache: Cache | None = None,
    logits: Literal["all", "last"] | None = "all",
    capture: Capture = (),
    edits: Iterable[Edit] = (),
    dropout_key: PRNGKeyArray | None = None,
) -> Output:
    """The whole model, on `tokens` or on `embeddings`. It checks what it can, then calls a jitted core.

    `mask` is true for real tokens. `logits="last"` gives [B,V], at each row's last real token.
    `capture` names sites, or maps them to layers. Dropout runs only with a `dropout_key`.
    """
    if logits not in ("all", "last", None):
        raise UserError(f"logits must be 'all', 'last' or None, got {logits!r}.")
    given = Inputs(tokens, embeddings, mask, attention_mask, segment_ids, token_type_ids, positions, cache, dropout_key)
    inputs = check_inputs(config, given)
    length = inputs.shape[1]
    bounds_positions = cache is None and positions is None and isinstance(length, int)
    edits = check_edits(edits, config, length if bounds_positions else None)
    return _forward(params, inputs, edits, config, logits, check_capture(capture, config))


@functools.partial(jax.jit, static_argnames=("config", "logits", "capture"))
@any_mesh
def _forward(
    params: Params, inputs: Inputs, edits: tuple[Edit, ...], config: Config, logits: str | None, capture: Captures
) -> Output:
    check_model(params, config)
    shared = begin(config, inputs, capture, edits)
    call = LayerPass(config, shared)
    x = run_embedding(params.get("embed", {}), inputs, config, call)
    hidden, (cached, activations, losses) = run_blocks(params, x, config, shared)

    if "embed" in dict(capture):
        activations["embed"] = call.collector.sites["embed"]
    cache = shared.cache
    if cache is not None:
        cache = dataclasses.replace(cache, layers=cached)
        hidden = spoil_overflow(hidden, cache)
    if logits is None or not config.has_head:
        return Output(None, hidden, cache, activations, losses)
    scored = hidden if logits == "all" else _last_real(hidden, call.real)
    return Output(unembed(params, scored, config), hidden, cache, activations, losses)


def _last_real(hidden: Hidden, real: Bool[Array, "B T"] | None) -> Float[Array, "B D"]:
    if real is None:
        return hidden[:, -1]
    last = jnp.where(real, jnp.arange(real.shape[1])[None], 0).max(1)
    return jnp.take_along_axis(hidden, last[:, None, None], 1)[:, 0]


def embed(
    params: Params,
    tokens: Ids,
    config: Config,
    *,
    mask: Padding | None = None,
    segment_ids: RowIds | None = None,
    token_type_ids: RowIds | None = None,
    positions: RowIds | None = None,
    dropout_key: PRNGKeyArray | None = None,
) -> Hidden:
    """Each token's row of the table, plus its position."""
    given = Inputs(
        tokens,
        mask=mask,
        segment_ids=segment_ids,
        token_type_ids=token_type_ids,
        positions=positions,
        dropout_key=dropout_key,
    )
    return _embed(params, check_inputs(config, given), config)


@functools.partial(jax.jit, static_argnames="config")
@any_mesh
def _embed(params: Params, inputs: Inputs, config: Config) -> Hidden:
    check_entries(params, model_spec(config), "embed")
    return run_embedding(params.get("embed", {}), inputs, config, LayerPass(config, begin(config, inputs)))


@functools.partial(jax.jit, static_argnames="config")
@any_mesh
def apply_blocks(
    params: Params,
    x: Hidden,
    config: Config,
    *,
    mask: Padding | None = None,
    segment_ids: RowIds | None = None,
    positions: RowIds | None = None,
    attention_mask: Pattern | None = None,
    dropout_key: PRNGKeyArray | None = None,
) -> Hidden:
    """All the blocks, then the final norm if the Config has one."""
    check_params(params, stack_spec(config))
    given = Inputs(None, x, mask, attention_mask, segment_ids, positions=positions, dropout_key=dropout_key)
    x, shared = start(config, given)
    return run_blocks(params, x, config, shared)[0]


@functools.partial(jax.jit, static_argnames="config")
@any_mesh
def unembed(params: Params, hidden: Float[Array, "*batch D"], config: Config) -> Float[Array, "*batch V"]:
    """float32 logits from final hidden states."""
    if not config.has_head:
        raise UserError("This model has no head, so it has no logits. Use its hidden states.")
    check_entries(params, model_spec(config), "head")
    return run_head(params, hidden, config)
