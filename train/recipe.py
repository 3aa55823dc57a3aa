"""Recipe: everything that describes a training run. Each field is a TOML key and a flag."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from transformer.config import Config
from transformer.errors import UserError, suggest
from transformer.settings import check_settings, setting

Format = Literal["auto", "text", "jsonl", "json", "csv"]


@dataclass(frozen=True, kw_only=True)
class Optimizer:
    name: Literal["adamw", "muon"] = setting("adamw", "muon trains the blocks' matrices, and AdamW the rest")
    learning_rate: float = setting(1e-3, "the peak; Muon's updates are scaled to AdamW's size", 0, 100)
    weight_decay: float = setting(0.1, "on matrices and embedding tables", 0, 100)
    beta1: float = setting(0.9, "decay of the gradient's mean, and Muon's momentum", 0, 0.999999)
    beta2: float = setting(0.99, "decay of the gradient's square", 0, 0.999999)
    clip: float = setting(1.0, "largest global gradient norm; 0: no clipping", 0, 1e9)
    schedule: Literal["cosine", "wsd"] = setting("cosine", "wsd: warm-up, stable, then linear decay")
    warmup_steps: int = setting(100, "at most half of the run", 0, 10**9)
    decay_fraction: float = setting(0.2, "wsd: the share of the run that decays", 0, 1)
    final_fraction: float = setting(0.1, "the last learning rate, as a share of the peak", 0, 1)

    def __post_init__(self) -> None:
        check_settings(self, "optimizer.")


@dataclass(frozen=True, kw_only=True)
class MeshSizes:
    data: int | None = setting(None, "devices that split the batch; none: all that are left", 1, 2**20)
    fsdp: int = setting(1, "devices that split the batch and the weights", 1, 2**20)
    tensor: int = setting(1, "devices that split heads, feed-forward units and vocabulary", 1, 2**20)

    def __post_init__(self) -> None:
        check_settings(self, "mesh.")


SECTIONS: dict[str, type] = {"model": Config, "optimizer": Optimizer, "mesh": MeshSizes}


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A training run. `model`, `optimizer` and `mesh` also take dicts. docs/training.md lists the fields."""

    data: tuple[str, ...] = setting((), "files, folders or globs; none: Python's standard library")
    val_data: tuple[str, ...] = setting((), "a separate validation set")
    val_fraction: float = setting(0.1, "otherwise, the share at the end of the data that validates", 0, 0.9)
    text_field: str | None = setting(None, "the column or key that holds the text")
    encoding: str | None = setting(None, "for text that is not UTF-8 and has no byte-order mark")
    data_format: Format = setting("auto", "how to read the files; auto goes by name and content")
    parse_special: bool = setting(False, "special tokens typed in the text become their ids, and can end a document")
    tokenizer: str | None = setting(None, "char, byte, bpe, a Hub name or a path; none: char, or init's")
    objective: Literal["auto", "next_token", "masked"] = setting("auto", "auto follows model.causal")
    mask_rate: float = setting(0.15, "the share of tokens that the masked objective hides", 0.001, 1)

    out: str | None = setting(None, "the run folder; the command's default is runs/RECIPE")
    init: str | None = setting(None, "a model to fine-tune: a folder or a Hub name")
    lora_rank: int = setting(0, "train only LoRA adapters of this rank; 0: all weights", 0, 4096)
    lora_alpha: float = setting(16.0, "adapters are scaled by alpha / rank", 1e-6, 1e6)

    steps: int = setting(1000, "optimiser steps", 1, 10**9)
    batch_size: int = setting(16, "sequences per step, over all devices and micro-batches", 1, 2**20)
    micro_batches: int = setting(1, "accumulate gradients over this many parts of a batch", 1, 2**20)
    seed: int = setting(0, "for weights, batch order and dropout", 0, 2**32 - 1)
    dtype: Literal["auto", "float32", "bfloat16"] = setting("auto", "auto: bfloat16 on accelerators")

    log_every: int = setting(20, "steps between lines of metrics.jsonl", 1, 10**9)
    eval_every: int = setting(500, "steps between validations; 0: only at the end", 0, 10**9)
    eval_batches: int = setting(16, "batches in those; the last one reads the whole split", 1, 10**9)
    checkpoint_every: int = setting(500, "steps between checkpoints; 0: only the best and the last", 0, 10**9)
    keep_checkpoints: int = setting(3, "recent checkpoints to keep, besides the best", 1, 10**6)
    cpu_devices: int | None = setting(None, "devices to split the CPU into; none: one per core", 1, 1024)
    profile: bool = setting(False, "write a JAX profiler trace of a few steps to the run folder")

    model: Config = dataclasses.field(default_factory=Config)
    optimizer: Optimizer = dataclasses.field(default_factory=Optimizer)
    mesh: MeshSizes = dataclasses.field(default_factory=MeshSizes)

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name in ("data", "val_data"):
                paths = value if isinstance(value, list | tuple) else [] if value is None else [value]
                if not all(isinstance(path, str | os.PathLike) and str(path) for path in paths):
                    raise UserError(f"{name} must be a path or a list of paths, got {value!r}.")
                value = tuple(map(os.fspath, paths))
            elif name in SECTIONS and not isinstance(value, SECTIONS[name]):
                value = _changed(SECTIONS[name](), value, f"{name}.")
            object.__setattr__(self, name, os.fspath(value) if isinstance(value, os.PathLike) else value)
        check_settings(self)
        if self.batch_size % self.micro_batches:
            raise UserError(f"micro_batches={self.micro_batches} must divide batch_size={self.batch_size}.")
        if self.lora_rank and self.init is None:
            raise UserError("LoRA adapts a trained model. Name one with --init.")
        if self.out == "":
            raise UserError("out is empty. Name a folder.")

    @classmethod
    def load(cls, source: str | os.PathLike[str], **changes: Any) -> "Recipe":
        """A built-in recipe by name, or a TOML file, with `changes` as in `replace`."""
        from train.recipe_file import read_recipe

        return read_recipe(source).replace(**changes)

    def replace(self, **changes: Any) -> "Recipe":
        """A copy with some fields changed. A dict changes only those keys of its section."""
        for name, value in changes.items():
            if name in SECTIONS and isinstance(value, Mapping):
                changes[name] = _changed(getattr(self, name), value, f"{name}.")
                if name == "model" and "dtype" in value:
                    changes = {"dtype": changes[name].dtype} | changes
        return _changed(self, changes, "")


def _changed(owner: Any, changes: Any, prefix: str) -> Any:
    if not isinstance(changes, Mapping):
        raise UserError(f"{prefix[:-1]} must be a table of settings, got {changes!r}.")
    known = [prefix + field.name for field in dataclasses.fields(owner)]
    for key in changes:
        if prefix + key not in known:
            raise UserError(f"Unknown recipe key {prefix + key!r}. {suggest(prefix + key, known)}")
    return dataclasses.replace(owner, **changes)
