"""The batches that a caller of `fit` brings, to train on or to validate on."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from train.data.datasets import Dataset
from train.devices.layout import Layout
from transformer.config import Config
from transformer.errors import UserError
from transformer.functional.checks import check_range


def checked_batch(batch: Any, what: str, config: Config, rows: int | None = None) -> Any:
    """A user's batch on the host, checked as far as it can be."""
    if isinstance(batch, Mapping):
        batch = {name: np.asarray(x) if isinstance(x, list) else x for name, x in batch.items()}
    batch = jax.tree.map(np.asarray, batch)
    sizes = {len(x) if x.ndim else 0 for x in jax.tree.leaves(batch)}
    if len(sizes) != 1 or 0 in sizes:
        raise UserError(
            "The arrays of a batch must all have the same first axis, the batch size, which cannot be 0. "
            f"{what} has the shapes {jax.tree.map(np.shape, batch)}."
        )
    if rows is not None and sizes != {rows}:
        raise UserError(
            f"{what} has a batch size of {sizes.pop()}, but step 0 had {rows}. The training step is compiled for one "
            "size, so pad a smaller batch and give its padding negative targets, or leave it out."
        )
    if isinstance(batch, dict) and "tokens" in batch and config.vocab_size:
        masked = np.shape(batch.get("mask", ())) == batch["tokens"].shape
        check_range("Token id", batch["tokens"], config.vocab_size, batch["mask"] if masked else None)
    if isinstance(batch, dict) and config.vocab_size and np.ndim(batch.get("source", ())) == 2:
        masked = np.shape(batch.get("source_mask", ())) == batch["source"].shape
        check_range("Source id", batch["source"], config.vocab_size, batch["source_mask"] if masked else None)
    return batch


def checked_val_batches(batches: Any, config: Config) -> list[Any]:
    if isinstance(batches, Mapping | str) or hasattr(batches, "shape") or not isinstance(batches, Iterable):
        raise UserError(f"val_batches must be a list of batches, got a {type(batches).__name__}. Wrap one as [batch].")
    checked = [checked_batch(batch, f"Validation batch {number}", config) for number, batch in enumerate(batches)]
    if not checked:
        raise UserError("val_batches is empty. Give at least one batch, or leave it out.")
    return checked


def _describe(batches: list[Any]) -> str:
    digest = hashlib.sha256()
    for x in jax.tree.leaves(batches):
        digest.update(f"{x.dtype}{x.shape}".encode() + x.tobytes())
    return f"hash {digest.hexdigest()[:16]}"


class CustomDataset(Dataset):
    """The user's batches, and the recipe's data for what they leave out."""

    def __init__(
        self,
        fallback: Dataset | None,
        batches: Callable[[int], Any] | None,
        first: Any,
        val_batches: list[Any] | None,
        config: Config,
    ) -> None:
        self.fallback, self.batches, self.first, self.val_batches, self.config = (
            fallback,
            batches,
            first,
            val_batches,
            config,
        )
        self.trained = fallback if batches is None else None  # beside the user's batches, it only validates
        self.identity = {} if fallback is None else fallback.identity
        if val_batches is not None:
            self.identity = {**self.identity, "own val_batches": _describe(val_batches)}
        self.summary = None if fallback is None else fallback.summary
        self.train_rows = 0 if self.trained is None else self.trained.train_rows
        self.val_rows = 0 if fallback is None or val_batches is not None else fallback.val_rows

    @property
    def example(self) -> Any:
        return self.first

    @property
    def rows_to_read_all(self) -> int:
        if self.trained is None:
            raise UserError("Your own batches have no end, so epochs cannot count them. Give steps.")
        return self.trained.rows_to_read_all

    def epochs(self, draws: int) -> dict[str, float]:
        return {} if self.trained is None else self.trained.epochs(draws)

    def describe_sources(self, draws: int) -> Iterator[str]:
        return iter(()) if self.trained is None else self.trained.describe_sources(draws)

    def rows(self, seed: int, batch_size: int, step: int, rows: Int[np.ndarray, " N"]) -> Any:
        if self.batches is None:
            assert self.fallback is not None
            return self.fallback.rows(seed, batch_size, step, rows)
        whole = checked_batch(self.batches(step), f"Step {step}", self.config, batch_size)
        return jax.tree.map(lambda x: x[rows], whole)

    def validation(self, layout: Layout, limit: int | None = None) -> Iterator[Any]:
        """The user chose how many batches to give, so no limit cuts them."""
        if self.val_batches is not None:
            yield from map(layout.place_whole, self.val_batches)
        elif self.fallback is not None:
            yield from self.fallback.validation(layout, limit)
