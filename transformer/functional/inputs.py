"""The checks that `forward` makes before its jitted core, where bad values could no longer raise."""

from typing import Any

import numpy as np

from transformer.config import Config
from transformer.errors import UserError
from transformer.functional.cache import Cache, require_causal
from transformer.functional.checks import as_array, as_hidden, as_mask, check_ids, check_range, concrete


def check_inputs(config: Config, cache: Cache | None = None, **given: Any) -> dict[str, Any]:
    """`forward`'s inputs as arrays."""
    if not isinstance(config, Config):
        raise UserError(f"The order is (params, tokens, config), but config is a {type(config).__name__}.")
    inputs = {"embeddings": None} | {name: as_array(name, x) for name, x in given.items()}
    tokens, embeddings = inputs["tokens"], inputs["embeddings"]
    if (tokens is None) == (embeddings is None):
        raise UserError("Pass tokens or embeddings, one and not both: forward(params, None, config, embeddings=x).")
    if tokens is not None and config.vocab_size is None:
        raise UserError("This Config has no token table. Set vocab_size, or pass embeddings=.")
    check_ids("tokens", tokens)
    shape = (as_hidden("embeddings", embeddings, config) if tokens is None else tokens).shape[:2]
    for name in ("segment_ids", "token_type_ids", "positions"):
        check_ids(name, inputs[name], shape)
    if inputs["mask"] is not None and inputs["mask"].dtype != bool:
        as_mask("mask", inputs["mask"], shape)
        check_range("The mask value", inputs["mask"], 2, hint=" Document numbers go in segment_ids.")
    real = inputs["mask"] = as_mask("mask", inputs["mask"], shape)
    if inputs["token_type_ids"] is not None and not config.num_token_types:
        raise UserError("This model has no token types. To keep documents apart, pass segment_ids.")
    for name, label, size in (
        ("tokens", "Token id", config.vocab_size),
        ("token_type_ids", "Token type", config.num_token_types),
        ("positions", "Position", config.max_len if config.positions == "learned" else None),
    ):
        if size and (ids := concrete(inputs[name])) is not None:
            check_range(label, np.broadcast_to(ids, shape), size, real)
    if cache is not None:
        _check_cache(cache, config, shape[0], inputs["segment_ids"])
    _check_lengths(config, shape, inputs, cache)
    return inputs | {"cache": cache}


def _check_cache(cache: Cache, config: Config, batch: int, segment_ids: Any) -> None:
    require_causal(config, "A KV cache")
    if segment_ids is not None:
        raise UserError("A cache holds one document per row, so it cannot be used with segment_ids.")
    if (len(cache.length), len(cache.layers)) != (batch, config.num_layers):
        raise UserError(
            f"The cache has {len(cache.length)} rows and {len(cache.layers)} layers, but the call has "
            f"{batch} and {config.num_layers}. Make it with init_cache(config, {batch}, length)."
        )


def _check_lengths(config: Config, shape: tuple[int, ...], inputs: dict[str, Any], cache: Cache | None) -> None:
    limited = config.positions == "learned" and inputs["positions"] is None
    if cache is None and (not limited or shape[1] <= config.max_len):
        return
    real = np.ones(shape, bool) if inputs["mask"] is None else concrete(inputs["mask"])
    held = 0 if cache is None else concrete(cache.length)
    if real is None or held is None:
        return
    longest = int((held + real.sum(1)).max())
    if inputs["segment_ids"] is not None:
        if (segments := concrete(inputs["segment_ids"])) is None:
            return
        rows = zip(np.broadcast_to(segments, shape), real, strict=True)
        longest = max(np.unique(ids[keep], return_counts=True)[1].max(initial=0) for ids, keep in rows)
    if cache is not None and longest > cache.capacity:
        raise UserError(f"The cache has room for {cache.capacity} tokens, and this call needs {longest}.")
    if limited and longest > config.max_len:
        raise UserError(f"{longest} tokens do not fit the model's context, max_len={config.max_len}.")
