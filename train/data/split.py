"""Which records validate, and keeping those out of training. It never depends on the run's seed."""

import hashlib
import warnings
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Int, UInt64

from train.data.windows import scramble
from train.recipe.schema import Recipe
from train.stored_run import StoredRun
from transformer.errors import UserError


@dataclass(frozen=True)
class Split:
    """Records by number. Any first few of `val` are a fair sample of it."""

    train: Int[np.ndarray, " N"]
    val: Int[np.ndarray, " M"]


def split_records(
    recipe: Recipe,
    stored: StoredRun,
    given: int,
    groups: Sequence[str],
    wholes: Sequence[str],
    kinds: Sequence[Hashable],
) -> Split:
    """The first `given` records are from `data`, and any others from `val_data`.

    Records with equal `groups` fall on one side, and `kinds`, such as classes, are held out in proportion. A record
    does not train if `val_data` has one with the same text in `wholes`.
    """
    hashes, numbers = text_hashes(groups), numbered(kinds)
    is_shared = np.zeros(len(hashes), bool)
    if recipe.val_data:
        is_held = np.arange(len(hashes)) >= given
        if stored.separates_equals:
            own = text_hashes(wholes)
            is_shared[:given] = find_shared(own[:given], own[given:], ", ".join(recipe.data), stored.is_new_or_branch)
    else:
        is_held = choose_held_out(hashes, numbers, recipe.val_fraction)
        if recipe.val_fraction and not is_held.any():
            warn_none_held_out()
    val = np.flatnonzero(is_held)
    return Split(np.flatnonzero(~is_held & ~is_shared), val[fair_order(scramble(hashes[val], val), numbers[val])])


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


def id_hashes(records: Iterable[np.ndarray]) -> UInt64[np.ndarray, " N"]:
    digests = (hashlib.blake2b(ids.astype("<u4").tobytes(), digest_size=8).digest() for ids in records)
    return np.frombuffer(b"".join(digests), "<u8")


def report_all_shared(name: str, refuses: bool) -> None:
    problem = f"All of {name} is validation data too, so the validation score shows only memorising."
    if refuses:
        raise UserError(
            f"{problem} Give --val-data other records, or leave it out to have a part of the data held out. "
            "To train on everything, leave it out and pass --val-fraction 0."
        )
    warnings.warn(problem, stacklevel=2)


def find_shared(
    train: UInt64[np.ndarray, " N"], val: UInt64[np.ndarray, " M"], name: str, refuses: bool
) -> Bool[np.ndarray, " N"]:
    """The training records to leave out, with a notice. If that would leave none, it `refuses` or they all stay."""
    is_shared = np.isin(train, val)
    if not is_shared.any():
        return is_shared
    if is_shared.all():
        report_all_shared(name, refuses)
        return ~is_shared
    counts = f"{is_shared.sum():,} of the {len(train):,} records of {name}"
    warnings.warn(f"{counts} are also in the validation data, and are left out of training.", stacklevel=2)
    return is_shared


def regroup(
    hashes: UInt64[np.ndarray, " N"], sizes: Int[np.ndarray, " N"], cut: int, divisible: bool = False
) -> tuple[Int[np.ndarray, " N"], int]:
    """An order of the records, and a place near `cut` that has no record before it and an equal one after it.

    Places count in the unit of `sizes`. With `divisible`, one may lie inside a record that has no equal.
    """
    _, first, group_of, counts = np.unique(hashes, return_index=True, return_inverse=True, return_counts=True)
    ends, total = sizes.cumsum(), int(sizes.sum())
    on_both_sides = np.intersect1d(group_of[ends - sizes < cut], group_of[ends > cut])
    if not (counts[on_both_sides] > 1).any():
        return np.arange(len(hashes)), cut

    # Each group of equal records lines up where its first one was. One that would swamp validation goes to the front.
    group_sizes = np.bincount(group_of, sizes).astype(np.int64)
    is_large = (counts > 1) & (group_sizes > 2 * (total - cut))
    line = np.lexsort((first, ~is_large))
    group_ends = np.empty_like(group_sizes)
    group_ends[line] = group_sizes[line].cumsum()
    group_starts = group_ends - group_sizes
    is_divided = (group_starts < cut) & (cut < group_ends)
    if not divisible or (counts[is_divided] > 1).any():
        places = group_ends[(group_ends >= group_sizes[is_large].sum()) & (group_ends > 0) & (group_ends < total)]
        cut = int(places[np.abs(places - cut).argmin()]) if len(places) else total
    if cut == total:
        warn_none_held_out()
    sides = (group_ends > cut).astype(int) + (group_starts >= cut)  # 1 for a record that is divided
    return np.argsort(sides[group_of], kind="stable"), cut


def warn_none_held_out() -> None:
    warnings.warn("There are too few different examples to hold any out, so there is no validation.", stacklevel=3)
