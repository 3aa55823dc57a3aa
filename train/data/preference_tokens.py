"""Comparisons as tokens: a prompt, and two answers that are scored."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from train.data.preferences import Comparison
from train.data.special import TypedTokens, warn_unparsed
from transformer.errors import UserError
from transformer.text.tokenizer import Tokenizer
from transformer.text.turns import encode_answer


class Encoded(NamedTuple):
    """Both sides begin with the same `prompt` tokens, which are not scored."""

    prompt: int
    chosen: Int[np.ndarray, " T"]
    rejected: Int[np.ndarray, " U"]


def encode_comparisons(
    comparisons: Sequence[Comparison], tokenizer: Tokenizer, limit: int, parse_special: bool
) -> list[Encoded | None]:
    """Each side is cut at its end to `limit` tokens. None for a record that then has nothing to teach."""
    typed = TypedTokens(tokenizer, parse_special)
    results: list[Encoded | None] = []
    same, crowded, cut = [], [], []
    for each in comparisons:
        try:
            prompt, *sides = _chat_ids(each, tokenizer) if each.is_chat else _plain_ids(each, tokenizer, typed)
        except UserError as error:
            raise UserError(f"{each.where}: {error}") from None
        chosen, rejected = (np.array(side[:limit], np.int32) for side in sides)
        teaches = not np.array_equal(chosen, rejected)
        results.append(Encoded(prompt, chosen, rejected) if teaches else None)
        if sides[0] == sides[1]:
            same.append(each.where)
        elif not teaches:
            crowded.append(each.where)
        elif max(map(len, sides)) > limit:
            cut.append(each.where)

    warn_unparsed(typed.unparsed, tokenizer)
    advice = "See --model.max-len."
    notices = [
        (same, "have the same chosen and rejected answer, and are skipped."),
        (crowded, f"fill all {limit} tokens before their answers differ, and are skipped. {advice}"),
        (cut, f"have an answer cut, to fit in {limit} tokens. {advice}"),
    ]
    for places, what in notices:
        if places:
            warnings.warn(f"{len(places):,} of {len(results):,} records {what} The first is {places[0]}.", stacklevel=2)
    return results


def _chat_ids(each: Comparison, tokenizer: Tokenizer) -> tuple[int, list[int], list[int]]:
    assert not isinstance(each.prompt, str)
    prompt, chosen = encode_answer(tokenizer, each.prompt, each.chosen)
    _, rejected = encode_answer(tokenizer, each.prompt, each.rejected)
    return len(prompt), prompt + chosen, prompt + rejected


def _plain_ids(each: Comparison, tokenizer: Tokenizer, typed: TypedTokens) -> tuple[int, list[int], list[int]]:
    """Prompt and answer are tokenised as one text. A token that spans the join is the answer's."""
    end, end_id = tokenizer.role("eos_token"), tokenizer.role_id("eos_token")

    def encode(text: str) -> list[int]:
        return tokenizer.wrapping[0] + tokenizer.encode("".join(typed.watch([text])), parse_special=bool(typed.parsed))

    def whole(answer: str) -> list[int]:
        return encode(f"{each.prompt}{answer.removesuffix(end or '')}") + ([] if end_id is None else [end_id])

    chosen, rejected = whole(each.chosen), whole(each.rejected)
    shared = 0
    for tokens in zip(encode(str(each.prompt)), chosen, rejected, strict=False):
        if len(set(tokens)) > 1:
            break
        shared += 1
    if shared:
        return shared, chosen, rejected
    # No token comes before the answers' first, so they follow a start token, as in generation with no prompt.
    start = tokenizer.role_id("bos_token") if tokenizer.role("bos_token") else end_id
    if start is None:
        raise UserError("The prompt has no token of its own, and this tokenizer has no start token.")
    return 1, [start, *chosen], [start, *rejected]
