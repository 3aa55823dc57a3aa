"""Token files in a bucket, read by range and never stored."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from transformer.storage.transfer import at_once

NEAR = 4096  # ids that are this close share a request


@dataclass(frozen=True)
class BucketArray:
    """It stands in for a memory-mapped row of ids."""

    path: Any
    dtype: np.dtype
    offset: int  # in bytes
    length: int

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: slice) -> np.ndarray:
        start, stop, _ = index.indices(self.length)
        first, last = (self.offset + place * self.dtype.itemsize for place in (start, max(start, stop)))
        return np.frombuffer(self.path.read_range(first, last), self.dtype)

    def read_spans(self, spans: Sequence[tuple[int, int]]) -> list[np.ndarray]:
        """The ids from each start to its stop."""
        requests: list[list[int]] = []
        for start, stop in sorted(spans):
            if requests and start - requests[-1][1] < NEAR:
                requests[-1][1] = max(requests[-1][1], stop)
            else:
                requests.append([start, stop])
        blocks = at_once(lambda request: self[request[0] : request[1]], requests)
        firsts = [first for first, _ in requests]
        ids = []
        for start, stop in spans:
            block = bisect.bisect_right(firsts, start) - 1
            ids.append(blocks[block][start - firsts[block] : stop - firsts[block]])
        return ids
