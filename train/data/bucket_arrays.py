"""Token files in a bucket, read by range and never stored."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from transformer.storage.transfer import at_once

NEAR = 4096  # ids that are this close share a request


@dataclass(frozen=True)
class BucketArray:
    """It stands in for a memory-mapped row of ids, and is indexed by a slice or by an array of offsets."""

    path: Any
    dtype: np.dtype
    offset: int  # in bytes
    length: int

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: slice | np.ndarray) -> np.ndarray:
        if isinstance(index, slice):
            start, stop, _ = index.indices(self.length)
            first, last = (self.offset + place * self.dtype.itemsize for place in (start, max(start, stop)))
            return np.frombuffer(self.path.read_range(first, last), self.dtype)
        wanted, places = np.unique(index, return_inverse=True)
        runs = np.split(wanted, np.flatnonzero(np.diff(wanted) > NEAR) + 1)
        ids = at_once(lambda run: self[int(run[0]) : int(run[-1]) + 1][run - run[0]], runs)
        return np.concatenate(ids)[places].reshape(index.shape)
