"""The pieces that a family's table is made of. Each can be run in both directions."""

from collections.abc import Callable, Mapping, Sequence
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
    axis: int = -1  # of theirs, along which the pieces lie
    join: Callable[[list[np.ndarray]], np.ndarray] | None = None  # of the written pieces, if they are not end to end


SAME = Layout()
TRANSPOSED = Layout(np.transpose, np.transpose)
ONE_ROW = Layout(lambda x: x[0], lambda x: x[None])
# Gemma's norms multiply by 1 + w. The sum is taken in float32, whatever the file holds.
LESS_ONE = Layout(lambda x: x.astype(np.float32) + 1, lambda x: (x.astype(np.float32) - 1).astype(x.dtype))


def third(index: int) -> Layout:
    """One of q, k and v, which lie side by side along the last axis. List the three in order."""
    return Layout(lambda x: np.split(x, 3, -1)[index], pieces=3)


def fused(index: int, count: int) -> Layout:
    """The kernel or bias of one of `count` layers that share a torch Linear. List them in order."""
    return Layout(lambda x: np.split(x, count)[index].T, np.transpose, pieces=count, axis=0)


def fused_unevenly(index: int, sizes: Sequence[int]) -> Layout:
    """`fused`, for layers with these numbers of outputs."""
    return Layout(lambda x: np.split(x, np.cumsum(sizes[:-1]))[index].T, np.transpose, pieces=len(sizes), axis=0)


def interleaved(index: int, count: int) -> Layout:
    """One of `count` weights whose columns take turns along the last axis. List them in order."""
    return Layout(
        lambda x: x[..., index::count],
        pieces=count,
        join=lambda pieces: np.stack(pieces, -1).reshape(*pieces[0].shape[:-1], -1),
    )


def after_rows(count: int) -> Layout:
    """A table whose first rows are never used for a real token."""
    return Layout(lambda x: x[count:], lambda x: np.pad(x, ((count, 0), (0, 0))))


# Our path, without any group of layers: (their name, its layout). The name has {} for the layer, and a second {} if
# each expert has a tensor of its own. Such a table also reads files that fuse them as gate_up_proj and down_proj.
Tensors = dict[str, tuple[str, Layout]]


def linear(ours: str, theirs: str, kernel: Layout = TRANSPOSED, bias: Layout = SAME) -> Tensors:
    return {f"{ours}/kernel": (f"{theirs}.weight", kernel), f"{ours}/bias": (f"{theirs}.bias", bias)}


def norm(ours: str, theirs: str, scale: Layout = SAME) -> Tensors:
    return {f"{ours}/scale": (f"{theirs}.weight", scale), f"{ours}/bias": (f"{theirs}.bias", SAME)}


def table(ours: str, theirs: str, layout: Layout = SAME) -> Tensors:
    return {ours: (f"{theirs}.weight", layout)}


def under(folder: str, tensors: Tensors) -> Tensors:
    return {f"{folder}/{path}": row for path, row in tensors.items()}


@dataclass(frozen=True)
class Task:
    """A family's model for one kind of task: whole texts, tokens or spans."""

    architecture: str
    tensors: Tensors  # the head's, in place of the family's own
    fixed: Mapping[str, Any] = field(default_factory=dict)  # Config fields, as in a Family
    settings: Mapping[str, tuple[str, Any]] = field(default_factory=dict)
    prefix: str | None = None  # if it is not the family's


@dataclass(frozen=True)
class Family:
    model_type: str
    architectures: tuple[str, ...]  # the bare model, the one with a head, then others that load
    prefix: str  # before the body's tensor names when there is a head
    fixed: Mapping[str, Any]  # Config fields that all members share
    settings: Mapping[str, tuple[str, Any]]  # Config field: (their key, its default)
    tensors: Tensors  # a row is used only if the Config has that weight
    gated_tensors: Tensors = field(default_factory=dict)  # rows that replace those if the Config is gated
    # From one layer's Config, rows that are added or replaced in that layer.
    layer_tensors: Callable[[Config], Tensors] = lambda layer: {}
    required: Mapping[str, Any] = field(default_factory=dict)  # their key: the only value we compute
    ignored: str = "$^"  # a pattern for tensors that do not change the result
    spare: str = "$^"  # and for those that only other programs use, which an export must still have
    synonyms: Mapping[str, str] = field(default_factory=dict)  # a second name for a key, which wins: its first
    aliases: Mapping[str, str] = field(default_factory=dict)  # a second name for a tensor: its first
    token_copies: tuple[str, ...] = ()  # the token table again, as each stack's own
    unties_copies: bool = False  # whether tie_word_embeddings=false makes transformers need those
    # For a config.json, a pattern for tensors that we have and it lacks. They are read as changing nothing.
    absent: Callable[[Mapping[str, Any]], str] = lambda settings: "$^"
    surplus: Callable[[Mapping[str, Any]], str] = lambda settings: "$^"  # and one for more that are `ignored`
    # What to tell whoever loads that config.json as this Config, if anything.
    notice: Callable[[Mapping[str, Any], Config], str | None] = lambda settings, config: None
    # For settings that are not one key each: Config fields from their config.json, and the reverse.
    read: Callable[[Mapping[str, Any]], dict[str, Any]] = lambda settings: {}
    write: Callable[[Config], dict[str, Any]] = lambda config: {}
    rewritten: tuple[str, ...] = ()  # the keys of those two, which an export never takes from its source
    tasks: Mapping[str, Task] = field(default_factory=dict)  # under "sequence", "tagger" and "span"
    variant: str = ""  # sets it apart from another family of the same model_type
    wrappers: tuple[str, ...] = ()  # the model_types that hold this family as their text_config, beside a tower
    unused_when_wrapped: tuple[str, ...] = ()  # keys that those do not apply as the text model does, so are refused
    accepts: tuple[str, ...] = ()  # keys that are refused for other families, and that `read` deals with

    @property
    def name(self) -> str:
        return f"{self.model_type}-{self.variant}" if self.variant else self.model_type

    @property
    def has_encoder(self) -> bool:
        """Whether it is an encoder and a decoder together."""
        return any(path.startswith("encoder/") for path in self.tensors)

    @property
    def has_experts(self) -> bool:
        return any(path.startswith("blocks/mlp/experts/") for path in self.tensors)
