"""Which records validate: a fair sample, whatever the order of the file. It never depends on the run's seed."""

import hashlib
from collections.abc import Hashable, Sequence

import numpy as np
from jaxtyping import Bool, Int, UInt64

from train.data.windows import scramble


def text_hashes(texts: Sequence[str]) -> UInt64[np.ndarray, " N"]:
    """Equal for texts that differ only in case or spaces."""
    plain = (" ".join(text.casefold().split()).encode(errors="surrogatepass") for text in texts)
    return np.frombuffer(b"".join(hashlib.blake2b(text, digest_size=8).digest() for text in plain), "<u8")


def numbered(values: Sequence[Hashable]) -> Int[np.ndarray, " N"]:
    """The same number for equal values."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(value, len(numbers)) for value in values], np.int64)


def fair_order(bits: UInt64[np.ndarray, " N"], kinds: Int[np.ndarray, " N"]) -> Int[np.ndarray, " N"]:
    """An order by random `bits`, each beginning of which holds every kind in proportion."""
    by_kind = np.lexsort((bits, kinds))
    sorted_kinds = kinds[by_kind]
    first, last = (np.searchsorted(sorted_kinds, sorted_kinds, side) for side in ("left", "right"))
    place_in_kind = (np.arange(len(bits)) - first + 0.5) / (last - first)
    return by_kind[np.lexsort((bits[by_kind], place_in_kind))]


def choose_held_out(
    hashes: UInt64[np.ndarray, " N"], kinds: Int[np.ndarray, " N"], fraction: float
) -> Bool[np.ndarray, " N"]:
    """About `fraction` of the records. Those of one hash stay together, and every kind keeps some to train on."""
    distinct, first, group_of, sizes = np.unique(hashes, return_index=True, return_inverse=True, return_counts=True)
    order = fair_order(scramble(distinct), kinds[first])
    _, from_end = np.unique(kinds[first][order[::-1]], return_index=True)
    order = np.delete(order, len(order) - 1 - from_end)

    wanted, taken = max(1, round(fraction * len(hashes))), 0
    is_held = np.zeros(len(distinct), bool)
    for group in order if fraction else ():
        if taken >= wanted:
            break
        if sizes[group] <= 2 * wanted:  # one text, repeated all through a file, would be all that validates
            is_held[group] = True
            taken += sizes[group]
    return is_held[group_of]
