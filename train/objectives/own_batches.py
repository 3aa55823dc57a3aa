"""The batches that a caller of `fit` brings, to train on or to validate on."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from train.devices.layout import Layout
from train.objectives.base import Data
from transformer.config import Config
from transformer.errors import UserError
from transformer.functional.checks import check_range


def checked_batch(batch: Any, what: str, config: Config, rows: int | None = None) -> Any:
    """A user's batch on the host, checked as far as it can be."""
    if isinstance(batch, Mapping):
        batch = {name: np.asarray(x) if isinstance(x, list) else x for name, x in batch.items()}
    batch = jax.tree.map(np.asarray, batch)
    sizes = {len(x) if x.ndim else 0 for x in jax.tree.leaves(batch)}
    if len(sizes) != 1 or 0 in sizes or (rows is not None and sizes != {rows}):
        raise UserError(
            f"Each array of each batch needs the same first axis. {what} has {jax.tree.map(np.shape, batch)}."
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


@dataclass(frozen=True)
class OwnData:
    """The user's batches, and the recipe's data for what they leave out."""

    fallback: Data | None
    batches: Callable[[int], Any] | None
    example: Any
    val_batches: list[Any] | None
    config: Config

    @property
    def identity(self) -> dict[str, Any]:
        identity = {} if self.fallback is None else dict(self.fallback.identity)
        if self.val_batches is not None:
            identity["own val_batches"] = _describe(self.val_batches)
        return identity

    @property
    def summary(self) -> str | None:
        return None if self.fallback is None else self.fallback.summary

    @property
    def train_rows(self) -> int:
        if self.batches is not None or self.fallback is None:
            raise UserError("Your own batches have no end, so epochs cannot count them. Give steps.")
        return self.fallback.train_rows

    @property
    def val_rows(self) -> int:
        return 0 if self.fallback is None or self.val_batches is not None else self.fallback.val_rows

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
