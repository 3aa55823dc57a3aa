"""Whole pairs packed into rows, so that little of either side is padding. No seed plays a part."""

import math

import numpy as np
from jaxtyping import Bool, Int

from train.data.pair_tokens import PairTokens
from train.data.windows import permute, scramble

POOL = 512  # pairs that a row's are chosen among
POOLS_AT_ONCE = 256


def row_widths(sets: list[PairTokens], length: int) -> tuple[int, int]:
    """A row's places for sources and for targets: `length` for the side with more tokens, the other in proportion."""
    sides = [[pairs.sources.lengths for pairs in sets], [pairs.targets.lengths for pairs in sets]]
    lengths = [np.concatenate(side) for side in sides]
    most = max(int(side.sum()) for side in lengths)
    unit = 128 if length >= 1024 else 8  # what fused kernels and vector units take best

    def width(side: np.ndarray) -> int:
        needed = max(int(side.max()), length * int(side.sum()) / most)
        return min(length, unit * math.ceil(needed / unit))

    return width(lengths[0]), width(lengths[1])


def _pack_pools(sizes: Int[np.ndarray, "2 G P"], widths: Int[np.ndarray, "2 1"]) -> tuple[np.ndarray, np.ndarray]:
    """For each of G pools, the order in which its pairs are taken, and whether each begins a row.

    A row takes its pool's first pair that leaves room for a usual one, and otherwise the pair that fills it best.
    """
    _, count, size = sizes.shape
    pools = np.arange(count)
    order, begins = np.empty((count, size), int), np.empty((count, size), bool)
    usual = np.sort(sizes, axis=2)[:, :, size // 2, None]
    waiting: Bool[np.ndarray, "G P"] = np.ones((count, size), bool)
    room = np.full((2, count), -1, np.int32)
    for turn in range(size):
        is_full = ~(waiting & (sizes <= room[:, :, None]).all(0)).any(1)
        room = np.where(is_full, widths, room)
        left = room[:, :, None] - sizes
        waste = np.where((left >= usual).all(0), 0, left.sum(0))
        fits = waiting & (left >= 0).all(0)
        # A new row takes the first pair in any case, so that the awkward ones are not all left to the end.
        chosen = np.where(is_full, waiting.argmax(1), np.where(fits, waste, np.iinfo(np.int32).max).argmin(1))
        order[:, turn], begins[:, turn] = chosen, is_full
        waiting[pools, chosen] = False
        room = left[:, pools, chosen]
    return order, begins


class PairRows:
    """Pairs in rows of `widths` places, for sources and for targets."""

    def __init__(self, pairs: PairTokens, widths: tuple[int, int], start_token: int) -> None:
        self.pairs, self.widths, self.start_token = pairs, widths, start_token
        sizes = np.stack([pairs.sources.lengths, pairs.targets.lengths]).astype(np.int32)
        count = len(pairs)
        mixed = permute(np.arange(count), count, scramble(np.zeros(count, int)))  # files are often sorted
        whole, rest = np.split(mixed, [count - count % POOL])
        pools = whole.reshape(-1, POOL)
        groups = [pools[first : first + POOLS_AT_ONCE] for first in range(0, len(pools), POOLS_AT_ONCE)]
        if len(rest):
            groups.append(rest[None])
        orders, begins = [], []
        for group in groups:
            order, is_first = _pack_pools(sizes[:, group], np.array(widths, np.int32)[:, None])
            orders.append(np.take_along_axis(group, order, 1).ravel())
            begins.append(is_first.ravel())
        self.order = np.concatenate(orders)
        self.bounds = np.append(np.flatnonzero(np.concatenate(begins)), count)  # of each row, in `order`
        self.count = len(self.bounds) - 1
        self.padding = 1 - int(sizes.sum()) / (self.count * sum(widths))

    def shuffled(self, seed: int, draw: Int[np.ndarray, " B"]) -> dict[str, np.ndarray]:
        """The `draw`th rows of a run. Each epoch has a new order."""
        epoch, index = np.divmod(np.maximum(draw, 0), self.count)
        return self.in_order(np.where(draw < 0, -1, permute(index, self.count, scramble(seed, epoch))))

    def in_order(self, index: Int[np.ndarray, " B"]) -> dict[str, np.ndarray]:
        """Rows by number, as a batch. One that does not exist is all padding, which is a segment of its own."""
        source_shape, shape = ((len(index), width) for width in self.widths)
        padding = max(self.widths)
        source, source_segments = np.zeros(source_shape, np.int32), np.full(source_shape, padding, np.int32)
        tokens, segments = np.zeros(shape, np.int32), np.full(shape, padding, np.int32)
        targets = np.full(shape, -1, np.int32)
        for row in np.flatnonzero((index >= 0) & (index < self.count)):
            read = written = 0
            for segment, pair in enumerate(self.order[self.bounds[index[row]] : self.bounds[index[row] + 1]].tolist()):
                given, wanted = self.pairs.sources.text(pair), self.pairs.targets.text(pair)
                here, there = slice(read, read + len(given)), slice(written, written + len(wanted))
                source[row, here], source_segments[row, here] = given, segment
                targets[row, there], segments[row, there] = wanted, segment
                tokens[row, written] = self.start_token
                tokens[row, written + 1 : there.stop] = wanted[:-1]
                read, written = here.stop, there.stop
        return dict(
            source=source, source_segment_ids=source_segments, tokens=tokens, segment_ids=segments, targets=targets
        )
