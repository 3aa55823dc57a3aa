"""One vector for a whole text, from its tokens' hidden states."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import tokenizers
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int
from tokenizers import normalizers

from transformer.config import Config
from transformer.errors import UserError
from transformer.explicit import any_mesh
from transformer.functional.checks import check_range
from transformer.functional.encoder import encoder_params
from transformer.functional.forward import forward
from transformer.functional.heads import pool_tokens
from transformer.inference.batching import map_sequences, tuned
from transformer.inference.sources import require_own_encoder
from transformer.parts import Params
from transformer.plan import encoder_of
from transformer.text.tokenizer import Tokenizer
from transformer.text.truncation import kept_ids

MODES = ("mean", "cls", "max", "last")
PLAIN_MEAN = {"mode": "mean", "normalize": False}


@any_mesh
def pool(
    params: Params, tokens: Int[Array, "B T"], config: Config, mode: str, normalize: bool, skip: int = 0
) -> Float[Array, "B D"]:
    """`tokens` is padded on the left with -1. The first `skip` of each row are read, but not pooled."""
    real = tokens >= 0
    hidden = forward(params, tokens, config, mask=real, logits=None).hidden
    return pool_hidden(hidden, real, mode, normalize, skip)


def pool_hidden(
    hidden: Float[Array, "B T D"], real: Bool[Array, "B T"], mode: str, normalize: bool, skip: int = 0
) -> Float[Array, "B D"]:
    """Padding may lie on either side."""
    hidden = hidden.astype(jnp.float32)
    pooled = real & (real.cumsum(1) > skip)
    if mode == "max":
        # By index: max's own derivative tests for equality with a value that XLA may compute twice, and round apart.
        places = jnp.where(pooled[..., None], hidden, -jnp.inf).argmax(1, keepdims=True)
        vectors = jnp.take_along_axis(hidden, places, 1)[:, 0]
    else:
        vectors = pool_tokens(hidden, pooled, "first" if mode == "cls" else mode)
    if normalize:
        return vectors / jnp.maximum(jnp.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
    return vectors


def with_prompt(details: Mapping[str, Any], name: str) -> dict[str, Any]:
    """As in sentence-transformers, "query" and "document" always exist, and are empty unless the model defines them."""
    pooling = details.get("pooling", PLAIN_MEAN)
    known = dict.fromkeys([*pooling.get("prompts", {}), "query", "document"])
    if name not in known:
        raise UserError(f"This model has no prompt named {name!r}. It has: {', '.join(known)}.")
    return {**details, "pooling": pooling | {"default_prompt_name": name}}


class Vectors(NamedTuple):
    array: Float[np.ndarray, "N D"]
    cut: list[int]  # the indices of the texts that were cut to `limit` tokens
    empty: list[int]  # of those with no token to pool, which get zeros
    limit: int


def embed_texts(
    texts: Sequence[str],
    tokenizer: Tokenizer,
    config: Config,
    details: Mapping[str, Any],
    copies: list[Params],
    mesh: Mesh | None,
) -> Vectors:
    """As `details["pooling"]` says. An encoder-decoder model pools its encoder's states."""
    require_own_encoder(config)
    if config.encoder_layers:
        config, copies = encoder_of(config), [encoder_params(copy, config) for copy in copies]
    pooling = details.get("pooling", PLAIN_MEAN)
    rows, cut, skip = embedding_rows(texts, tokenizer, config, details)
    filled = [index for index, row in enumerate(rows) if len(row) > skip]
    pooled = tuned(pool, "config", "mode", "normalize", "skip")
    results = map_sequences(
        lambda params, tokens, _: pooled(params, tokens, config, pooling["mode"], pooling["normalize"], skip),
        [rows[index] for index in filled],
        copies,
        mesh,
    )
    width = min(pooling.get("truncate_dim", config.d_model), config.d_model)
    vectors = np.zeros((len(rows), width), np.float32)
    for index, vector in zip(filled, results, strict=True):
        vectors[index] = vector[:width]
    empty = [index for index, row in enumerate(rows) if len(row) <= skip]
    return Vectors(vectors, cut, empty, _limit(tokenizer, config, details))


def embedding_rows(
    texts: Sequence[str],
    tokenizer: Tokenizer,
    config: Config,
    details: Mapping[str, Any],
    max_length: int | None = None,
) -> tuple[list[list[int]], list[int], int]:
    """Each text's ids, the indices of those that were cut, and how many tokens of each row are not pooled."""
    pooling = details.get("pooling", PLAIN_MEAN)
    if "unsupported" in pooling or pooling["mode"] not in MODES:
        name = pooling.get("unsupported", pooling["mode"])
        raise UserError(f"The sentence-transformers step {name!r} is not supported. Poolings are: {', '.join(MODES)}.")
    if pooling.get("lower"):
        tokenizer = _lower_casing(tokenizer)
    limit = min(max_length or config.max_len, _limit(tokenizer, config, details))
    prompt = pooling.get("prompts", {}).get(pooling.get("default_prompt_name"), "")
    rows, cut = _inputs(texts, tokenizer, limit, prompt)
    for row in rows:
        check_range("Token id", np.array(row, int), config.vocab_size or 0)

    skip = 0
    if prompt and not pooling.get("include_prompt", True):
        alone = tokenizer.encode(prompt, add_special=True)[:limit]
        skip = len(alone)
        if alone and alone[-1] in tokenizer.special_ids.values():  # it closes the text, not the prompt
            skip -= 1
    return rows, cut, skip


def _limit(tokenizer: Tokenizer, config: Config, details: Mapping[str, Any]) -> int:
    declared = details.get("pooling", {}).get("max_len")
    if declared is None and "family" in details:  # a tokenizer that a new model borrowed has another model's limit
        declared = tokenizer.settings.get("model_max_length")
    return int(min(declared or config.max_len, config.max_len))


@functools.lru_cache(2)
def _lower_casing(tokenizer: Tokenizer) -> Tokenizer:
    """As a step of the tokenizer: `str.lower` would copy the text, and treats a final sigma otherwise."""
    backend = tokenizers.Tokenizer.from_str(tokenizer.definition)
    steps = [normalizers.Lowercase()]
    if backend.normalizer is not None:
        steps.append(backend.normalizer)
    backend.normalizer = normalizers.Sequence(steps)
    return Tokenizer(backend.to_str(), tokenizer.settings)


def _inputs(
    texts: Sequence[str], tokenizer: Tokenizer, limit: int, prompt: str = ""
) -> tuple[list[list[int]], list[int]]:
    """Each text's ids after the prompt, wrapped as the model expects. Then the indices of those cut to `limit`."""
    opening, closing = tokenizer.wrapping
    room = max(0, limit - len(opening) - len(closing))
    keeps_end = tokenizer.settings.get("truncation_side") == "left"
    rows, cut = [], []
    for index, ids in enumerate(kept_ids(tokenizer, [prompt + text for text in texts], room + 1)):
        if len(ids) > room:
            cut.append(index)
            ids = ids[len(ids) - room :] if keeps_end else ids[:room]
        rows.append(opening + ids + closing)
    return rows, cut
