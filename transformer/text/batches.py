"""Texts, or pairs of texts, as padded arrays. `tokenizers` does the cutting, as it does for transformers."""

import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tokenizers

from transformer.errors import UserError

_SETTINGS = threading.Lock()  # truncation is a setting of the backend, so calls take turns; each uses all cores


class TokenBatch(NamedTuple):
    """What `Tokenizer.batch` returns: `forward`'s arguments of the same names, each [batch, length].

    Example:
        >>> import transformer as tj
        >>> model = tj.load("distilbert/distilgpt2")
        >>> batch = model.tokenizer.batch(["Hello world", "Hello"])
        >>> tj.forward(model.params, batch.tokens, model.config, mask=batch.mask).logits.shape
        (2, 2, 50257)
    """

    tokens: np.ndarray
    mask: np.ndarray  # false at padding
    token_type_ids: np.ndarray  # as the tokenizer numbers a pair's texts; for models that have token types


def encode_rows(
    backend: tokenizers.Tokenizer,
    inputs: Sequence[str | tuple[str, str]],
    add_special: bool,
    max_length: int | None,
    strategy: str | None,
    side: str,
) -> list[tokenizers.Encoding]:
    """Rows of at most `max_length` tokens. With no `strategy` to cut it by, a longer one is refused."""
    has_pairs = any(isinstance(row, tuple) for row in inputs)
    added = backend.num_special_tokens_to_add(has_pairs) if add_special else 0
    if max_length is not None and max_length <= added:
        raise UserError(f"max_length={max_length} leaves no room for text beside {added} special tokens.")
    with _SETTINGS:
        if strategy is None or max_length is None:
            backend.no_truncation()
        else:
            backend.enable_truncation(max_length, strategy=strategy, direction=side)
        try:
            rows = backend.encode_batch(inputs, add_special_tokens=add_special)  # the fast form loses type ids
        except Exception as error:  # the library raises nothing narrower
            if "Truncation" not in str(error):
                raise
            raise UserError(f"truncation={strategy!r} cannot cut every row to {max_length} tokens. {error}.") from None
    for index, row in enumerate(rows):
        if max_length is not None and len(row) > max_length:
            raise UserError(f"Row {index} has {len(row)} tokens, over max_length={max_length}. Pass truncation=True.")
    return rows


def pad_rows(rows: list[tokenizers.Encoding], length: int | None, pad_id: int, side: str) -> TokenBatch:
    """To `length`, or else to the longest row."""
    width = max(map(len, rows), default=0) if length is None else length
    shape = (len(rows), width)
    batch = TokenBatch(np.full(shape, pad_id, np.int32), np.zeros(shape, bool), np.zeros(shape, np.int32))
    for index, row in enumerate(rows):
        place = slice(width - len(row), width) if side == "left" else slice(len(row))
        batch.tokens[index, place] = row.ids
        batch.mask[index, place] = True
        batch.token_type_ids[index, place] = row.type_ids
    return batch
