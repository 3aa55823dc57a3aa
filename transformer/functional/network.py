"""From token ids to logits: embed, the blocks, unembed."""

import dataclasses
import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from transformer.config import Config
from transformer.errors import UserError
from transformer.functional.block import Hidden, start
from transformer.functional.cache import Cache, spoil_overflow
from transformer.functional.call import Call, begin
from transformer.functional.checks import as_hidden
from transformer.functional.hooks import Capture, Captures, Edit, check_capture, check_edits
from transformer.functional.inputs import check_inputs
from transformer.functional.layers import ACTIVATIONS, linear, norm, table_logits
from transformer.functional.masks import clear_padding
from transformer.functional.positions import sinusoids
from transformer.functional.stack import run_stack
from transformer.kernels.tables import take_rows
from transformer.parts import Params
from transformer.sharding import constrain
from transformer.weights.checks import check_entries, check_model, check_params
from transformer.weights.spec import model_spec, stack_spec

Ids = Int[ArrayLike, "B T"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Output:
    """What `forward` returns. Values at padded positions mean nothing."""

    logits: Float[Array, "B T V"] | Float[Array, "B V"] | None
    hidden: Hidden  # after the final norm, before any head
    cache: Cache | None
    activations: dict[str, Array]

    def __repr__(self) -> str:
        shapes = jax.tree.map(lambda x: list(jnp.shape(x)), (self.logits, self.hidden, self.activations))
        return "Output(logits={}, hidden={}, activations={}, cache={})".format(*shapes, self.cache)


def _rows(table: Float[Array, "N D"], ids: Int[Array, "B T"], config: Config, split: str | None = None) -> Hidden:
    """Under jit a bad id cannot raise, so its row is NaN."""
    valid = (ids >= 0) & (ids.astype(jnp.int32) < len(table))
    rows = take_rows(table, ids, split, config.dtype).astype(jnp.float32)
    return jnp.where(valid[..., None], rows, jnp.nan)


def _embed(params: Params, inputs: dict[str, Any], config: Config, call: Call) -> Hidden:
    tables = params.get("embed", {})
    if inputs["tokens"] is None:
        x = as_hidden("embeddings", inputs["embeddings"], config).astype(jnp.float32)
    else:
        x = _rows(tables["tokens"], inputs["tokens"], config, "vocab")
    if config.num_token_types:
        types = inputs["token_type_ids"]
        x += _rows(tables["types"], jnp.zeros((1, 1), int) if types is None else types, config)
    if config.positions == "learned":
        x += _rows(tables["positions"], call.positions, config)
    elif config.positions == "sinusoidal":
        x += sinusoids(call.positions, config.d_model)
    x = clear_padding(x, call.real)
    if config.embed_norm:
        x = norm(tables["norm"], x, config)
    return call.dropout("embed", call.tap("embed", constrain(x.astype(config.dtype), "batch")))


@functools.partial(jax.jit, static_argnames="config")
def unembed(params: Params, hidden: Float[Array, "*batch D"], config: Config) -> Float[Array, "*batch V"]:
    """float32 logits from final hidden states."""
    if not config.has_head:
        raise UserError("This model has no head, so it has no logits. Use its hidden states.")
    check_entries(params, model_spec(config), "head")
    x = hidden.astype(config.dtype)
    if config.head == "mlm":
        x = norm(params["head"]["norm"], ACTIVATIONS[config.activation](linear(params["head"]["transform"], x)), config)
    table = params["embed" if config.tie_embeddings else "head"]["tokens"]
    if "decoding_head" in params:  # the same table, laid out for a few rows
        logits = linear(params["decoding_head"], x)[..., : len(table)]
    else:
        logits = table_logits(table, x)
    if config.head == "mlm":
        logits += jax.lax.broadcast_to_rank(params["head"]["bias"], logits.ndim)
    return logits


def _begin(inputs: dict[str, Any], config: Config) -> tuple[Call, Cache | None]:
    shape = inputs["embeddings" if inputs["tokens"] is None else "tokens"].shape[:2]
    shared = {k: v for k, v in inputs.items() if k not in ("tokens", "embeddings", "token_type_ids")}
    return begin(config, shape, **shared)


@functools.partial(jax.jit, static_argnames=("config", "logits", "capture"))
def _forward(
    params: Params,
    inputs: dict[str, Any],
    edits: tuple[Edit, ...],
    config: Config,
    logits: str | None,
    capture: Captures,
) -> Output:
    check_model(params, config)
    call, cache = _begin(inputs, config)
    call = dataclasses.replace(call, capture=capture, edits=edits)
    x = _embed(params, inputs, config, call)
    hidden, stored, activations = run_stack(params, x, config, call, None if cache is None else cache.layers)
    if "embed" in dict(capture):
        activations["embed"] = call.seen["embed"]
    if cache is not None and stored is not None:
        hidden, cache = spoil_overflow(hidden, cache), dataclasses.replace(cache, layers=stored)
    if logits is None or not config.has_head:
        return Output(None, hidden, cache, activations)
    scored = hidden if logits == "all" else _last_real(hidden, call.real)
    return Output(unembed(params, scored, config), hidden, cache, activations)


def _last_real(hidden: Hidden, real: Bool[Array, "B T"] | None) -> Float[Array, "B D"]:
    if real is None:
        return hidden[:, -1]
    last = jnp.where(real, jnp.arange(real.shape[1])[None], 0).max(1)
    return jnp.take_along_axis(hidden, last[:, None, None], 1)[:, 0]


def forward(
    params: Params,
    tokens: Ids | None,
    config: Config,
    *,
    embeddings: Float[ArrayLike, "B T D"] | None = None,
    mask: Bool[ArrayLike, "B T"] | None = None,
    attention_mask: Bool[ArrayLike, "B T S"] | None = None,
    segment_ids: Ids | None = None,
    token_type_ids: Ids | None = None,
    positions: Ids | None = None,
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
    inputs = check_inputs(
        config,
        tokens=tokens,
        embeddings=embeddings,
        mask=mask,
        attention_mask=attention_mask,
        segment_ids=segment_ids,
        token_type_ids=token_type_ids,
        positions=positions,
        cache=cache,
    )
    length = np.shape(inputs["embeddings" if tokens is None else "tokens"])[1]
    edits = check_edits(edits, config, length if cache is None and positions is None else None)
    return _forward(
        params, inputs | {"dropout_key": dropout_key}, edits, config, logits, check_capture(capture, config)
    )


@functools.partial(jax.jit, static_argnames="config")
def _embed_alone(params: Params, inputs: dict[str, Any], config: Config) -> Hidden:
    check_entries(params, model_spec(config), "embed")
    return _embed(params, inputs, config, _begin(inputs, config)[0])


def embed(
    params: Params,
    tokens: Ids,
    config: Config,
    *,
    mask: Bool[ArrayLike, "B T"] | None = None,
    segment_ids: Ids | None = None,
    token_type_ids: Ids | None = None,
    positions: Ids | None = None,
    dropout_key: PRNGKeyArray | None = None,
) -> Hidden:
    """Each token's row of the table, plus its position."""
    inputs = check_inputs(
        config, tokens=tokens, mask=mask, segment_ids=segment_ids, token_type_ids=token_type_ids, positions=positions
    )
    return _embed_alone(params, inputs | {"dropout_key": dropout_key}, config)


@functools.partial(jax.jit, static_argnames="config")
def apply_blocks(
    params: Params,
    x: Hidden,
    config: Config,
    *,
    mask: Bool[Array, "B T"] | None = None,
    segment_ids: Ids | None = None,
    positions: Ids | None = None,
    attention_mask: Bool[Array, "B T T"] | None = None,
    dropout_key: PRNGKeyArray | None = None,
) -> Hidden:
    """All the blocks, then the final norm if the Config has one."""
    check_params(params, stack_spec(config))
    inputs = dict(mask=mask, segment_ids=segment_ids, positions=positions, attention_mask=attention_mask)
    x, call = start(x, config, dropout_key=dropout_key, **inputs)
    return run_stack(params, x, config, call)[0]
