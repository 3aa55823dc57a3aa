"""An encoder-decoder model's side of inference: how a pair becomes ids, and reading a source once for a whole reply."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from transformer.config import Config
from transformer.errors import UserError
from transformer.explicit import any_mesh
from transformer.functional.encoder import for_cache, read_source
from transformer.functional.hooks import Edit, in_encoder
from transformer.functional.inputs import Inputs, Sources
from transformer.functional.source import Source
from transformer.inference.batching import bucket, power_of_two, tuned
from transformer.parts import Params
from transformer.text.tokenizer import Tokenizer


def start_of(config: Config) -> list[int]:
    """The decoder's first input."""
    if config.start_token is None:
        raise UserError("This Config has no start_token, the id that its decoder begins with. Set one.")
    return [config.start_token]


def require_own_encoder(config: Config) -> None:
    if config.cross_attention and not config.encoder_layers:
        raise UserError(
            "This model attends to a source and has no encoder, so it cannot start from text. "
            "Give the encoded source to forward or generate, as source=."
        )


def check_sources(sources: list[list[int]], config: Config) -> None:
    for number, ids in enumerate(sources, 1):
        if not ids:
            raise UserError(f"Source {number} has no token, and the model needs one to read. Give it some text.")
        if len(ids) > config.max_len:
            raise UserError(
                f"Source {number} has {len(ids)} tokens, but the model reads at most {config.max_len}. Shorten it."
            )


def target_ids(tokenizer: Tokenizer, text: str) -> list[int]:
    """A target as the model learns to write it: the opening tokens, the text and the end token."""
    ids, closing = tokenizer.encode(text, add_special=True), tokenizer.wrapping[1]
    end = tokenizer.role_id("eos_token")
    is_ended = bool(closing) and closing[-1] in tokenizer.end_ids
    return ids if is_ended or end is None else [*ids, end]


def remember_source(
    params: Params, source: Sources, real: Bool[Array, "B N"] | None, edits: tuple[Edit, ...], config: Config
) -> Source:
    """Each layer's keys and values for cross-attention. Of the edits, it applies the encoder's."""
    own_edits = tuple(edit for edit in edits if in_encoder(edit.site, config))
    encoded, _ = read_source(params, Inputs(source=source, source_mask=real), config, edits=own_edits)
    return for_cache(params, encoded, config)


def decoder_edits(edits: tuple[Edit, ...], config: Config) -> tuple[Edit, ...]:
    return tuple(edit for edit in edits if not in_encoder(edit.site, config))


def source_width(length: int) -> int:
    """A power of two, so that few decoding programs serve all sources."""
    return power_of_two(bucket(length))


def read_sources(
    params: Params, sources: list[list[int]], rows: int, width: int, edits: tuple[Edit, ...], config: Config
) -> Source:
    """`remember_source` for lists of ids, widened to `width` tokens. Rows past them are padding."""
    tokens = np.full((rows, bucket(max(map(len, sources)))), -1, np.int32)
    for row, ids in enumerate(sources):
        tokens[row, : len(ids)] = ids
    return tuned(_read_padded, "config", "width")(params, tokens, edits, config, width)


@any_mesh
def _read_padded(
    params: Params, tokens: Int[Array, "B N"], edits: tuple[Edit, ...], config: Config, width: int
) -> Source:
    source = remember_source(params, tokens, tokens >= 0, edits, config)
    spare = width - tokens.shape[1]

    def widen(heads: Array) -> Array:
        return jnp.pad(heads, ((0, 0), (0, 0), (0, spare), (0, 0)))

    layers = tuple((widen(keys), widen(values)) for keys, values in source.layers or ())
    return Source(None, layers, jnp.pad(tokens >= 0, ((0, 0), (0, spare))))
