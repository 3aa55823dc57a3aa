"""A task's records as rows of tokens, and those as batches."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from jaxtyping import Int

from train.start.examples import Split, padded
from train.start.feed import Batch
from train.start.model import InitialModel
from transformer.config import Config
from transformer.functional.checks import check_range
from transformer.text.tasks import Row, TaskEncoder, Window

Encoded = TypeVar("Encoded")


def encode_sides(
    initial: InitialModel, split: Split, encode: Callable[[TaskEncoder, list[int]], Sequence[Encoded]]
) -> list[Encoded]:
    """Each record's rows. Those that train are as long as the recipe allows; the others are read as `eval` reads."""
    assert initial.tokenizer is not None
    by_record: dict[int, Encoded] = {}
    for records, limit in ((split.not_val.tolist(), initial.limit), (sorted(split.val.tolist()), None)):
        if records:
            encoder = TaskEncoder(initial.tokenizer, initial.config, initial.details, limit)
            by_record |= zip(records, encode(encoder, records), strict=True)
    return [by_record[number] for number in range(len(by_record))]


def notice_cut(places: Sequence[str], total: int, limit: int, noun: str = "text") -> None:
    if places:
        counts = f"{len(places):,} of {total:,} {noun}s"
        warnings.warn(f"{counts} were cut to fit {limit} tokens. The first is in {places[0]}.", stacklevel=2)


class TokenRows:
    """The model's inputs for each example."""

    def __init__(self, rows: Sequence[Row], config: Config) -> None:
        self.tokens = [row.tokens for row in rows]
        self.lengths = np.array([len(tokens) for tokens in self.tokens], np.int64)
        check_range("Token id", np.concatenate(self.tokens), config.vocab_size or 0)
        types = [row.types for row in rows]
        self.types = types if np.concatenate(types).any() else None

    def batch(self, index: Int[np.ndarray, " B"], width: int) -> Batch:
        lengths = np.where(index < 0, 0, self.lengths[index])
        batch = {"tokens": padded(self.tokens, index, width), "mask": np.arange(width) < lengths[:, None]}
        if self.types is not None:
            batch["token_type_ids"] = padded(self.types, index, width)
        return batch


@dataclass(frozen=True)
class LabelledRows:
    """Examples with one label each, or one array of labels."""

    inputs: TokenRows
    labels: np.ndarray

    @property
    def lengths(self) -> Int[np.ndarray, " N"]:
        return self.inputs.lengths

    def batch(self, index: Int[np.ndarray, " B"], width: int) -> Batch:
        labels = self.labels[index]
        labels[index < 0] = 0
        return self.inputs.batch(index, width) | {"labels": labels}


class Windowed:
    """Records that are each read in some windows. A window is an example, and they are numbered in order."""

    def __init__(self, by_record: Sequence[Sequence[Window]]) -> None:
        self.by_record = by_record
        self.windows = [window for windows in by_record for window in windows]
        self.owners = np.repeat(np.arange(len(by_record)), [len(windows) for windows in by_record])

    def inputs(self, config: Config) -> TokenRows:
        return TokenRows([window.row for window in self.windows], config)

    def logits_by_record(self, predictions: dict[int, np.ndarray]) -> dict[int, list[np.ndarray]]:
        """The logits of each record's windows, without their padding."""
        found: dict[int, list[np.ndarray]] = {}
        for number in sorted(predictions):
            length = len(self.windows[number].row.tokens)
            found.setdefault(int(self.owners[number]), []).append(predictions[number][:length])
        return found
