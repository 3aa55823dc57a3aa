"""One vector for a whole text, from its tokens' hidden states."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from transformer.config import Config
from transformer.errors import UserError
from transformer.formats.tokenizer import Tokenizer
from transformer.functional.network import forward
from transformer.parts import Params

MODES = ("mean", "cls", "max", "last")


def pool(params: Params, tokens: Int[Array, "B T"], config: Config, mode: str, normalize: bool) -> Float[Array, "B D"]:
    """`tokens` is padded on the left with -1."""
    real = tokens >= 0
    hidden = forward(params, tokens, config, mask=real, logits=None).hidden.astype(jnp.float32)
    if mode == "mean":
        vectors = jnp.where(real[..., None], hidden, 0).sum(1) / jnp.maximum(real.sum(1, keepdims=True), 1)
    elif mode == "max":
        vectors = jnp.where(real[..., None], hidden, -jnp.inf).max(1)
    else:
        vectors = hidden[jnp.arange(len(tokens)), real.argmax(1) if mode == "cls" else -1]
    return vectors / jnp.maximum(jnp.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12) if normalize else vectors


def pooling_inputs(
    texts: Sequence[str], tokenizer: Tokenizer, config: Config, pooling: Mapping[str, Any]
) -> list[list[int]]:
    """Each text's ids, cut to the model's limit with a warning."""
    if "unsupported" in pooling or pooling["mode"] not in MODES:
        name = pooling.get("unsupported", pooling["mode"])
        raise UserError(f"The sentence-transformers step {name!r} is not supported. Poolings are: {', '.join(MODES)}.")
    limit = min(pooling.get("max_len") or config.max_len, config.max_len)
    rows = [tokenizer.encode(text.lower() if pooling.get("lower") else text, add_special=True) for text in texts]
    if not all(rows):
        raise UserError(f"Text {rows.index([]) + 1} has no tokens, so it has no vector. Leave it out.")
    if long := [number for number, row in enumerate(rows, 1) if len(row) > limit]:
        warnings.warn(
            f"{len(long)} of {len(rows)} texts were cut to {limit} tokens; the first is text {long[0]}.", stacklevel=3
        )
    closing = tokenizer.wrapping[1]
    return [row if len(row) <= limit else row[: limit - len(closing)] + closing for row in rows]
