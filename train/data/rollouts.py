"""Rollouts: the replies that a model has sampled for a batch of prompts, as a batch to train on."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from train.data.datasets import Batch, Dataset
from train.data.example_dataset import ExampleDataset
from train.data.length_buckets import width_for
from train.devices.layout import Layout
from transformer.inference.batching import power_of_two

SHORTEST_WIDTH, MOST_HALVINGS = 4, 4  # of the replies in a batch; each width compiles a step of its own
Ids = Sequence[int] | np.ndarray


@dataclass(frozen=True)
class Rollouts:
    """One entry for each reply. The replies to one prompt stand together."""

    prompts: Sequence[Ids]
    replies: Sequence[Ids]
    widths: tuple[int, int]  # P and N of the batch
    advantages: Float[np.ndarray, " R"] | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)
    samples: Sequence[Mapping[str, Any]] = ()  # a few of the replies, for the user to read

    def batch(self, rows: Int[np.ndarray, " B"]) -> Batch:
        """`tokens` and `mask` are [B,P+N]: a prompt that ends in column P, and its reply without the last token.

        The last N columns predict `targets`, [B,N]. A row that is negative, or past the replies, is a filler.
        """
        prefix, width = self.widths
        tokens, targets = (np.full((len(rows), size), -1, np.int32) for size in (prefix + width, width))
        is_real = (rows >= 0) & (rows < len(self.replies))
        for place in np.flatnonzero(is_real):
            prompt, reply = self.prompts[rows[place]], self.replies[rows[place]]
            tokens[place, prefix + 1 - len(prompt) : prefix + len(reply)] = [*prompt, *reply[:-1]]
            targets[place, : len(reply)] = reply
        batch = {"tokens": np.maximum(tokens, 0), "mask": tokens >= 0, "targets": targets}
        if self.advantages is not None:
            batch["advantages"] = np.where(is_real, self.advantages.take(rows, mode="clip"), 0).astype(np.float32)
        return batch

    def batches(self, layout: Layout) -> Iterator[Any]:
        """All the replies on the devices, a micro-batch at a time."""
        size = layout.rows.shape[1]
        return (layout.place(self.batch, first + np.arange(size)[None]) for first in range(0, len(self.replies), size))


def reply_width(longest: int, most: int) -> int:
    """One of a few sizes, up to the `most` tokens that a reply may have."""
    return min(power_of_two(max(longest, SHORTEST_WIDTH, most >> MOST_HALVINGS)), most)


class PromptDataset(Dataset):
    """Which prompts each step samples replies for. Its own batches only stand in for those, at their widest."""

    def __init__(self, prompts: ExampleDataset, generations: int, stand_in: Rollouts) -> None:
        self.prompts, self.generations, self.stand_in = prompts, generations, stand_in
        self.identity, self.summary = prompts.identity, prompts.summary
        self.train_rows, self.val_rows = prompts.train_rows * generations, prompts.val_rows

    def chosen(self, seed: int, batch_size: int, step: int) -> Int[np.ndarray, " N"]:
        """The numbers of this step's prompts. An epoch that does not fill its batches has fewer in each."""
        numbers = self.prompts.chosen(seed, batch_size // self.generations, step)
        return numbers[numbers >= 0]

    def width(self, numbers: Int[np.ndarray, " N"]) -> int:
        return width_for(self.prompts.lengths[numbers].max(), self.prompts.widths)

    def rows(self, seed: int, batch_size: int, step: int, rows: Int[np.ndarray, " N"]) -> Batch:
        return self.stand_in.batch(np.minimum(rows, 0))

    def validation(self, layout: Layout, limit: int | None = None) -> Iterator[Any]:
        """None is fixed: each validation samples its own."""
        return iter(())
