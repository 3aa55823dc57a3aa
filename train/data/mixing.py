"""Which source each row of a mixture comes from: a pure function of the row's number, with no memory."""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np
from jaxtyping import Int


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
