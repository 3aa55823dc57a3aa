"""Batches of examples that are about equally long, padded to one of a few widths. Each width is compiled once."""

import math

import numpy as np
from jaxtyping import Int

from train.data.windows import scramble

POOL = 50  # batches whose examples are sorted by length together
MOST_WIDTHS = 4
# Another width must spare this many tokens of an epoch, and this share of them, to be worth compiling.
LEAST_SAVING, LEAST_SHARE = 15_000, 0.05
FINEST_STEPS = 32  # between a width and its double


def epoch_batches(lengths: Int[np.ndarray, " N"], batch_size: int, seed: int, epoch: int) -> Int[np.ndarray, "S B"]:
    """Each example's number once, and -1 for a filler. Batches share the fillers, so that none is nearly empty."""
    count = math.ceil(len(lengths) / batch_size)
    shuffled = np.argsort(scramble(seed, epoch, np.arange(len(lengths))), kind="stable")
    batch_of = np.arange(len(lengths)) * count // len(lengths)
    pool_of = batch_of * math.ceil(count / POOL) // count
    ordered = shuffled[np.lexsort((lengths[shuffled], pool_of))]
    batches = np.full((count, batch_size), -1)
    batches[batch_of, np.arange(len(lengths)) - np.searchsorted(batch_of, batch_of)] = ordered

    order = np.argsort(scramble(seed, epoch, np.arange(count), 1), kind="stable")
    if epoch == 0:  # the widest comes first, so that a run which will not fit in memory fails at once
        widest = int(longest_of(batches[order], lengths).argmax())
        order[[0, widest]] = order[[widest, 0]]
    return batches[order]


def longest_of(batches: Int[np.ndarray, "S B"], lengths: Int[np.ndarray, " N"]) -> Int[np.ndarray, " S"]:
    return np.where(batches < 0, 0, lengths[batches]).max(1)


def choose_widths(longest: Int[np.ndarray, " S"], rows: int, limit: int, least_saving: int = LEAST_SAVING) -> list[int]:
    """The few widths that pad these batches least, in rising order. The last holds all, and none is over `limit`."""
    step = 2 ** np.floor(np.log2(np.maximum(longest / FINEST_STEPS, 1))).astype(int)
    sizes, counts = np.unique(np.minimum(-(-longest // step) * step, limit), return_counts=True)
    served = np.cumsum(counts)
    # For each size, the cheapest choice that ends with it: the tokens of all batches up to that size, and its widths.
    costs, choices = served * sizes * rows, [[int(size)] for size in sizes]
    for _ in range(MOST_WIDTHS - 1):
        above = (served[None] - served[:, None]) * sizes[None] * rows
        totals = np.where(above > 0, costs[:, None] + above, np.inf)
        saving = costs[-1] - totals[:, -1].min()
        if saving < max(least_saving, LEAST_SHARE * costs[-1]):
            break
        costs = totals.min(0)
        choices = [[*choices[below], int(size)] for below, size in zip(totals.argmin(0), sizes, strict=True)]
    return choices[-1]


def width_for(longest: int, widths: list[int]) -> int:
    return next(width for width in widths if width >= longest)
