"""A mixture's sources: their names, their one tokenizer, and which of them each row comes from, with no memory."""

import json
import warnings
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from jaxtyping import Int

from train.data.corpus import Corpus
from transformer.errors import UserError
from transformer.storage.files import absolute
from transformer.text.tokenizer import Tokenizer


def _exact(number: float) -> Fraction:
    """The decimal that was typed, so that 0.7 of ten rows is seven."""
    return Fraction(str(number))


def shares_of(weights: Sequence[float]) -> tuple[float, ...]:
    """Weights that sum to 1. Those of `7 3` and of `0.7 0.3` are the same to the last bit."""
    total = sum(map(_exact, weights))
    return tuple(float(_exact(weight) / total) for weight in weights)


def counts_before(shares: Sequence[float], draws: Int[np.ndarray, " N"]) -> Int[np.ndarray, "N K"]:
    """How many rows each source has given, after so many draws in all.

    The sources are halved again and again, and each half gets its share of the draws, rounded. So one more draw adds
    one to exactly one count, and no count is further from its share than half a row for each halving.
    """
    whole_numbers = draws.astype(object)  # Python's, since the products outgrow 64 bits
    return np.stack(_deal(list(map(_exact, shares)), whole_numbers), axis=1).astype(np.int64)


def _deal(shares: Sequence[Fraction], draws: np.ndarray) -> list[np.ndarray]:
    if len(shares) == 1 or not any(shares):
        return [draws] * len(shares)  # sources with no share were dealt no draws
    first, second = shares[: len(shares) // 2], shares[len(shares) // 2 :]
    part = Fraction(sum(first), sum(shares))
    to_first = (2 * draws * part.numerator + part.denominator) // (2 * part.denominator)
    return _deal(first, to_first) + _deal(second, draws - to_first)


def locate(
    shares: Sequence[float], draws: Int[np.ndarray, " N"]
) -> tuple[Int[np.ndarray, " N"], Int[np.ndarray, " N"]]:
    """Each draw's source, and its number among that source's draws."""
    before, after = counts_before(shares, draws), counts_before(shares, draws + 1)
    sources = (after - before).argmax(axis=1)
    return sources, before[np.arange(len(draws)), sources]


def even_parts(sizes: Sequence[int], total: int) -> list[int]:
    """`total` in equal parts, none above its size. What a small one cannot take goes to the others; each gets one."""
    parts = [0] * len(sizes)
    smallest_first = sorted(range(len(sizes)), key=sizes.__getitem__)
    for served, place in enumerate(smallest_first):
        fair = (total - sum(parts)) // (len(sizes) - served)
        parts[place] = min(sizes[place], max(1, fair))
    return parts


def for_tokenizer(train: Sequence[Corpus], val: Sequence[Corpus]) -> list[Corpus]:
    """As `choose_tokenizer` takes them: the first decides. Tokens that exist already overrule any text."""
    if len(train) == 1:
        return [*train, *val]
    _require_one_tokenizer([*train, *val])
    prepared = [corpus for corpus in train if corpus.prepared is not None]
    with_chats = [corpus for corpus in prepared if corpus.prepared and corpus.prepared.gaps is not None]
    token_files = [corpus for corpus in train if not corpus.is_text]
    if ready := with_chats or prepared or token_files:  # chats come first for their template
        return ready[:1]
    return [train[0].with_paths([path for corpus in train for path in corpus.paths]), *val]


def short_names(patterns: Sequence[str]) -> list[str]:
    """The shortest end of each path that tells it from the others. It is the same from any current folder."""
    paths = [absolute(pattern).split("/") for pattern in patterns]
    names = []
    for pattern, parts in zip(patterns, paths, strict=True):
        if paths.count(parts) > 1:
            raise UserError(f"{pattern} is in the mixture twice. Name it once, with the sum of its weights.")
        depth = 1
        while parts[-depth].startswith("*") or sum(other[-depth:] == parts[-depth:] for other in paths) > 1:
            depth += 1
        names.append("/".join(parts[-depth:]))
    return names


def _rules(tokenizer: Tokenizer) -> list[Any]:
    """All that decides which ids a text gets."""
    definition = json.loads(tokenizer.backend.to_str())
    return [tokenizer.backend.get_vocab(), *(definition[part] for part in ("normalizer", "pre_tokenizer", "model"))]


def _require_one_tokenizer(sources: Sequence[Corpus]) -> None:
    prepared = [(source.name, _rules(source.tokenizer)) for source in sources if source.tokenizer is not None]
    if not prepared:
        return
    first, rules = prepared[0]
    for name, other_rules in prepared[1:]:
        if other_rules != rules:
            raise UserError(
                f"{first} and {name} were prepared with different tokenizers, so they cannot be mixed. "
                f"Prepare the text of {name} again with --tokenizer {first}, or both with one such as byte."
            )
    for source in sources:
        if source.prepared is None and not source.is_text:
            warnings.warn(
                "Token files do not record their tokenizer. "
                f"{source.name} is assumed to have the tokenizer of {first}.",
                stacklevel=2,
            )
