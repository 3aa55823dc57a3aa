"""The pieces that a family's table is made of. Each can be run in both directions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from transformer.config import Config


@dataclass(frozen=True)
class Layout:
    """How their tensor becomes ours (`read`), and ours theirs (`write`). `pieces` of ours may share one."""

    read: Callable[[np.ndarray], np.ndarray] = lambda x: x
    write: Callable[[np.ndarray], np.ndarray] = lambda x: x
    pieces: int = 1


SAME = Layout()
TRANSPOSED = Layout(np.transpose, np.transpose)


def third(index: int) -> Layout:
    """One of q, k and v, which lie side by side along the last axis. List the three in order."""
    return Layout(lambda x: np.split(x, 3, -1)[index], pieces=3)


def after_rows(count: int) -> Layout:
    """A table whose first rows are never used for a real token."""
    return Layout(lambda x: x[count:], lambda x: np.pad(x, ((count, 0), (0, 0))))


Tensors = dict[str, tuple[str, Layout]]  # our path: (their name, with {} for the layer; its layout)


def linear(ours: str, theirs: str, kernel: Layout = TRANSPOSED, bias: Layout = SAME) -> Tensors:
    return {f"{ours}/kernel": (f"{theirs}.weight", kernel), f"{ours}/bias": (f"{theirs}.bias", bias)}


def norm(ours: str, theirs: str) -> Tensors:
    return {f"{ours}/scale": (f"{theirs}.weight", SAME), f"{ours}/bias": (f"{theirs}.bias", SAME)}


def table(ours: str, theirs: str, layout: Layout = SAME) -> Tensors:
    return {ours: (f"{theirs}.weight", layout)}


@dataclass(frozen=True)
class Family:
    model_type: str
    architectures: tuple[str, ...]  # the bare model, the one with a head, then others that load
    prefix: str  # before the body's tensor names when there is a head
    fixed: Mapping[str, Any]  # Config fields that all members share
    settings: Mapping[str, tuple[str, Any]]  # Config field: (their key, its default)
    tensors: Tensors  # a row is used only if the Config has that weight
    required: Mapping[str, Any] = field(default_factory=dict)  # their key: the only value we compute
    ignored: str = "$^"  # a pattern for tensors that do not change the result
    spare: str = "$^"  # and for those that only other programs use, which an export must still have
    synonyms: Mapping[str, str] = field(default_factory=dict)  # a second name for a key, which wins: its first
    aliases: Mapping[str, str] = field(default_factory=dict)  # a second name for a tensor: its first
    # For settings that are not one key each: Config fields from their config.json, and the reverse.
    read: Callable[[Mapping[str, Any]], dict[str, Any]] = lambda settings: {}
    write: Callable[[Config], dict[str, Any]] = lambda config: {}
