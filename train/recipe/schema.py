"""Recipe: everything that describes a training run. Each field is a TOML key and a flag."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from train.data.memory import MemoryTable
from train.recipe.mix import cannot_mix, check_counts, checked_weights
from train.recipe.objectives import FINE_TUNING, OBJECTIVES
from train.recipe.parts import choose_parts
from train.recipe.reading import fields_of, read_typed, require_one_duration
from train.recipe.sections import SECTIONS, MeshSizes, Optimizer
from transformer.config import Config
from transformer.errors import UserError, suggest
from transformer.settings import Settings, check_settings, given, is_listing, mark_given, replaced, setting, settings_of

LONGEST_PATH = 4096
Format = Literal["auto", "text", "jsonl", "json", "csv"]
ObjectiveName: Any = Literal[("auto", *OBJECTIVES)]  # type: ignore[assignment, misc]


@dataclass(frozen=True, kw_only=True)
class Recipe(Settings):
    """A training run. `model`, `optimizer` and `mesh` also take dicts. docs/training.md lists the fields."""

    data: tuple[str, ...] = setting((), "files, folders or globs; none: Python's standard library")
    mix: tuple[float, ...] = setting((), "a weight for each path of data, which is then a source of its own")
    val_data: tuple[str, ...] = setting((), "a separate validation set")
    val_fraction: float = setting(0.1, "otherwise, the share at the end of the data that validates", 0, 0.9)
    text_field: str | None = setting(None, "the column or key that holds the text")
    label_field: str | None = setting(None, "the column or key that holds the label; none: label")
    source_field: str | None = setting(None, "for an encoder-decoder; none: source, or prompt")
    target_field: str | None = setting(None, "for an encoder-decoder; none: target, or completion")
    encoding: str | None = setting(None, "for text that is not UTF-8 and has no byte-order mark")
    data_format: Format = setting("auto", "how to read the files; auto goes by name and content")
    sheet: str | None = setting(None, "of a workbook that has several")
    parse_special: bool = setting(False, "special tokens typed in the text become their ids, and can end a document")
    tokenizer: str | None = setting(None, "char, byte, bpe, a Hub name or a path; none: char, or init's")
    objective: ObjectiveName = setting("auto", "auto follows the model")
    mask_rate: float = setting(0.15, "the share of tokens that the masked objective hides", 0.001, 1)
    preference_beta: float = setting(0.1, "how closely the preference objective holds the model to init", 1e-6, 100)
    best_metric: Literal["auto", "f1", "accuracy", "spearman", "pearson", "loss"] = setting(
        "auto", "classify: what marks the best checkpoint; auto: macro f1, or loss (as rmse) for a number"
    )
    class_weights: Literal["none", "balanced"] = setting("none", "classify: balanced gives each class the same weight")
    generations: int | None = setting(
        None, "replies to sample for each prompt; none: 8 for grpo, 1 for distill", 1, 2**20
    )
    max_new_tokens: int | None = setting(None, "the longest reply to sample; none: 256, or half the context", 1, 2**24)
    temperature: float = setting(1.0, "the temperature at which grpo and distill sample their replies", 0.01, 100)
    kl_penalty: float = setting(0.0, "grpo: the weight of the KL divergence from the initial model", 0, 100)
    teacher: str | None = setting(None, "distill: the model to learn from, a directory or a Hub name")

    out: str | None = setting(None, "the run folder; the command's default is runs/RECIPE")
    init: str | None = setting(None, "a model to fine-tune: a folder or a Hub name")
    revision: str | None = setting(None, "of a Hub model in init: a branch, a tag or a commit")
    branch: str | None = setting(None, "a run folder whose weights, optimiser state and step this new run begins with")
    branch_step: int | None = setting(None, "the checkpoint of that run to begin with; none: its latest", 1, 10**9)
    lora_rank: int = setting(0, "train only LoRA adapters of this rank; 0: all weights", 0, 4096)
    lora_alpha: float = setting(16.0, "adapters are scaled by alpha / rank", 1e-6, 1e6)
    quantize: Literal["none", "int8"] = setting(
        "none", "hold the large weights in 8 bits; in training, the frozen ones"
    )

    steps: int = setting(1000, "optimiser steps", 1, 10**9)
    epochs: float | None = setting(None, "passes over the data, in place of steps", 1e-6, 10**6)
    batch_size: int = setting(16, "sequences per step, over all devices and micro-batches", 1, 2**20)
    micro_batches: int = setting(1, "accumulate gradients over this many parts of a batch", 1, 2**20)
    ema_decay: float = setting(0.0, "keep an exponential moving average (EMA) of the weights; 0: none", 0, 0.999999)
    seed: int = setting(0, "for weights, batch order and dropout", 0, 2**32 - 1)
    dtype: Literal["auto", "float32", "bfloat16"] = setting("auto", "compute precision; auto: bfloat16 on accelerators")

    log_every: int = setting(20, "steps between lines of metrics.jsonl", 1, 10**9)
    eval_every: int = setting(500, "steps between validations; 0: only at the end", 0, 10**9)
    eval_batches: int = setting(16, "batches in those; the last one reads the whole split", 1, 10**9)
    checkpoint_every: int = setting(500, "steps between checkpoints; 0: only the best and the last", 0, 10**9)
    keep_checkpoints: int = setting(3, "recent checkpoints to keep, besides the best", 1, 10**6)
    cpu_devices: int | None = setting(None, "devices to split the CPU into; none: one per core", 1, 1024)
    tracker: Literal["none", "wandb"] = setting("none", "also send the metrics to Weights & Biases")
    profile: bool = setting(False, "write a JAX profiler trace of a few steps to the run folder")

    model: Config = dataclasses.field(default_factory=Config)
    optimizer: Optimizer = dataclasses.field(default_factory=Optimizer)
    mesh: MeshSizes = dataclasses.field(default_factory=MeshSizes)

    @staticmethod
    def _check_arguments(values: Mapping[str, Any]) -> None:
        if not is_listing(values, settings_of(Recipe)):  # a copy names both
            require_one_duration(values)

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name in ("data", "val_data"):
                value = _paths(name, value)
            elif name == "mix":
                value = checked_weights(value)
            elif name in SECTIONS and not isinstance(value, SECTIONS[name]):
                value = _changed(SECTIONS[name](), value, f"{name}.")
            object.__setattr__(self, name, os.fspath(value) if isinstance(value, os.PathLike) else value)
        check_settings(self)
        if self.dtype == "auto" and "dtype" in given(self.model):  # two spellings of one setting, which `dtype` owns
            object.__setattr__(self, "dtype", self.model.dtype)
        if self.batch_size % self.micro_batches:
            raise UserError(f"micro_batches={self.micro_batches} must divide batch_size={self.batch_size}.")
        if self.lora_rank and self.init is None:
            raise UserError("LoRA adapts a trained model. Name one with --init.")
        if self.quantize != "none" and not self.lora_rank:
            raise UserError(
                "int8 weights cannot train, but adapters over them can. Add --lora-rank, or drop --quantize."
            )
        if self.objective in FINE_TUNING and self.init is None:
            raise UserError(f"The {self.objective} objective fine-tunes a trained model. Name one with --init.")
        if self.teacher is not None and self.init is None:
            raise UserError("Distillation trains a student, which samples from the first step. Name one with --init.")
        if self.branch_step is not None and self.branch is None:
            raise UserError("branch_step chooses a checkpoint of the run that --branch names. Give that too.")
        if self.mix and self.objective in FINE_TUNING:
            raise cannot_mix(self.objective)
        if self.mix and self.data:  # the data may be named later
            check_counts(self.mix, self.data, self.val_data)
        if self.out == "":
            raise UserError("out is empty. Name a folder.")

    @classmethod
    def load(cls, source: str | os.PathLike[str], **changes: Any) -> "Recipe":
        """A built-in recipe by name, or a TOML file, with `changes` as in `replace`."""
        recipe, names = read_typed(cls, source, {})
        recipe = recipe.replace(**changes)
        for field, name in names.items():
            if name is not None and getattr(recipe.model, field) is None:
                recipe = recipe.replace(model={field: choose_parts(field, name, {})})
        return recipe

    def replace(self, **changes: Any) -> "Recipe":
        """A copy with some fields changed. A dict changes only those keys of its section."""
        require_one_duration(changes)
        if "steps" in changes and self.epochs is not None:
            changes["epochs"] = None
        model = changes.get("model", {})
        for name, value in changes.items():
            if name in SECTIONS and isinstance(value, Mapping):
                changes[name] = _changed(getattr(self, name), value, f"{name}.")
        # Of the two spellings of dtype, the later one wins.
        if isinstance(model, Config):
            if "dtype" in given(model) and (model.dtype != self.model.dtype or "dtype" not in given(self.model)):
                changes.setdefault("dtype", model.dtype)
        elif isinstance(model, Mapping) and "dtype" in model:
            changes.setdefault("dtype", changes["model"].dtype)
        elif isinstance(model, Mapping) and "dtype" in changes:
            config = changes.get("model", self.model)
            changes["model"] = mark_given(config.replace(), given(config) - {"dtype"})
        return _changed(self, changes, "")


FIELDS = fields_of(Recipe)


def given_keys(recipe: Recipe) -> set[str]:
    """The dotted keys that the user set, as opposed to defaults and a run's own record."""
    keys = set(given(recipe) - SECTIONS.keys())
    for section in SECTIONS:
        keys.update(f"{section}.{name}" for name in given(getattr(recipe, section)))
    return keys


def _paths(name: str, value: Any) -> tuple[str, ...]:
    """A table in memory stands among them too."""
    if value is None:
        return ()
    paths = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        return (MemoryTable.of(value, name),)
    for path in map(str, paths):
        if not 0 < len(path) <= LONGEST_PATH or "\n" in path or any(len(part) > 255 for part in path.split("/")):
            advice = "Give texts in memory as records, as in [{'text': ...}]."
            raise UserError(f"{name} must be a path or a list of paths, and holds {path[:40]!r}. {advice}")
    return tuple(map(os.fspath, paths))


def _changed(owner: Any, changes: Any, prefix: str) -> Any:
    if not isinstance(changes, Mapping):
        raise UserError(f"{prefix[:-1]} must be a table of settings, got {changes!r}.")
    known = [prefix + field.name for field in dataclasses.fields(owner)]
    for key in changes:
        if prefix + key not in known:
            raise UserError(f"Unknown recipe key {prefix + key!r}. {suggest(prefix + key, known)}")
    return replaced(owner, changes)
