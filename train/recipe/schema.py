"""Recipe: everything that describes a training run. Each field is a TOML key and a flag."""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from train.data.files import TEXTS_IN_MEMORY
from train.data.memory import MemoryTable
from train.recipe.mix import cannot_mix, check_counts, checked_weights
from train.recipe.objectives import FINE_TUNING, OBJECTIVES
from train.recipe.parts import choose_parts
from train.recipe.reading import CODE_KEYS, fields_of, read_typed, require_one_duration
from train.recipe.sections import SECTIONS, MeshSizes, Optimizer
from train.recipe.unknown_keys import advise_argument
from transformer.config import Config
from transformer.docstrings import lists_settings
from transformer.errors import UserError
from transformer.settings import Settings, check_settings, given, is_listing, mark_given, replaced, setting, settings_of
from transformer.unknown_names import UnknownNameError

LONGEST_PATH = 4096
Format = Literal["auto", "text", "jsonl", "json", "csv"]
ObjectiveName: Any = Literal[("auto", *OBJECTIVES)]  # type: ignore[assignment, misc]


@lists_settings
@dataclass(frozen=True, kw_only=True)
class Recipe(Settings):
    """The settings of a training run, for `fit`. Each is also a TOML key and a flag of `transformer train`.

    `Recipe.load` reads a built-in recipe or a TOML file, and `replace` makes a changed copy. Besides the settings
    below there are three sections, each given as a dict: `model` has the fields of `Config`, `optimizer` has the
    learning rate and its schedule, and `mesh` shards the run over devices. `transformer train --help-all` lists
    their keys.

    Example:
        >>> from transformer.train import Recipe
        >>> recipe = Recipe(data="book.txt", steps=500, model={"num_layers": 6}, optimizer={"learning_rate": 3e-4})
        >>> recipe.replace(optimizer={"name": "muon"}).optimizer.learning_rate
        0.0003
    """

    data: tuple[str, ...] = setting(
        (), "the data, as files, directories or globs; none: the source of Python's standard library"
    )
    mix: tuple[float, ...] = setting((), "a sampling weight for each path in data, to train on a mixture of them")
    val_data: tuple[str, ...] = setting((), "separate validation data")
    val_fraction: float = setting(0.1, "the fraction of the data to hold out when there is no val_data", 0, 0.9)
    text_field: str | None = setting(None, "the column or key that holds the text; none: detected")
    label_field: str | None = setting(None, "the column or key that holds the label; none: label")
    source_field: str | None = setting(None, "the column or key of an encoder-decoder's input; none: source, or prompt")
    target_field: str | None = setting(
        None, "the column or key of an encoder-decoder's output; none: target, or completion"
    )
    encoding: str | None = setting(None, "the text encoding of the files; none: UTF-8, or what a byte-order mark says")
    data_format: Format = setting("auto", "the format of the files; auto detects it from their names and contents")
    sheet: str | None = setting(None, "the sheet to read from a workbook that has several")
    parse_special: bool = setting(
        False, "read special tokens that are typed in the text, such as <|endoftext|>, as those tokens"
    )
    tokenizer: str | None = setting(
        None, "char, byte, bpe, a Hub name or a path; none: char; a fine-tune keeps its model's"
    )
    objective: ObjectiveName = setting(
        "auto",
        "the objective. auto chooses by the run or the model. next_token is pretraining and SFT. preference is DPO",
    )
    mask_rate: float = setting(0.15, "the fraction of tokens that the masked objective hides", 0.001, 1)
    preference_beta: float = setting(
        0.1, "DPO's beta; a higher value keeps the model closer to the one it began as", 1e-6, 100
    )
    best_metric: Literal["auto", "f1", "accuracy", "spearman", "pearson", "loss"] = setting(
        "auto", "the metric that picks a classifier's best checkpoint; auto is macro F1, or the loss for a regression"
    )
    class_weights: Literal["none", "balanced"] = setting(
        "none", "balanced gives every class of a classifier the same total weight in the loss"
    )
    generations: int | None = setting(
        None, "the number of replies to sample for each prompt; none: 8 for grpo, and 1 for distill", 1, 2**20
    )
    max_new_tokens: int | None = setting(
        None, "the most tokens in a sampled reply; none: 256, or half the context if that is less", 1, 2**24
    )
    temperature: float = setting(1.0, "the temperature at which replies are sampled", 0.01, 100)
    kl_penalty: float = setting(0.0, "GRPO's beta, the weight of the KL divergence from the initial model", 0, 100)
    teacher: str | None = setting(None, "the model to distil from, as a directory or a Hub name")

    out: str | None = setting(
        None, "the run directory, for checkpoints and logs; none: runs/RECIPE on the command line"
    )
    init: str | None = setting(None, "the pretrained model to fine-tune, as a directory or a Hub name")
    revision: str | None = setting(None, "the branch, tag or commit of a Hub model")
    branch: str | None = setting(None, "start this run from the weights, optimizer state and step of another run")
    branch_step: int | None = setting(
        None, "the step of that run's checkpoint to start from; none: its latest", 1, 10**9
    )
    lora_rank: int = setting(0, "train only LoRA adapters of this rank; 0 trains all the weights", 0, 4096)
    lora_alpha: float = setting(16.0, "LoRA's alpha; adapters are scaled by alpha / rank", 1e-6, 1e6)
    quantize: Literal["none", "int8"] = setting("none", "with LoRA, keep the frozen weights in 8 bits")

    steps: int = setting(1000, "the number of optimizer steps", 1, 10**9)
    epochs: float | None = setting(None, "the number of passes over the data, in place of steps", 1e-6, 10**6)
    batch_size: int = setting(16, "the global batch size, in sequences per optimizer step", 1, 2**20)
    micro_batches: int = setting(1, "split each batch into this many parts, for gradient accumulation", 1, 2**20)
    ema_decay: float = setting(
        0.0, "the decay of an exponential moving average (EMA) of the weights; 0 keeps no average", 0, 0.999999
    )
    seed: int = setting(0, "the random seed for the weights, the batch order and dropout", 0, 2**32 - 1)
    dtype: Literal["auto", "float32", "bfloat16"] = setting(
        "auto", "the precision of the computation; auto is bfloat16 on an accelerator that has it"
    )

    log_every: int = setting(20, "the number of steps between log lines", 1, 10**9)
    eval_every: int = setting(500, "the number of steps between validations; 0 validates only at the end", 0, 10**9)
    eval_batches: int = setting(
        16, "the number of batches in each validation; the final one reads all the validation data", 1, 10**9
    )
    checkpoint_every: int = setting(
        500, "the number of steps between checkpoints; 0 saves only the best and the last", 0, 10**9
    )
    keep_checkpoints: int = setting(3, "the number of recent checkpoints to keep, besides the best", 1, 10**6)
    cpu_devices: int | None = setting(
        None, "the number of JAX devices to split the CPU into; none: one for each core", 1, 1024
    )
    tracker: Literal["none", "wandb"] = setting("none", "wandb also sends the metrics to Weights & Biases")
    profile: bool = setting(False, "write a JAX profiler trace of a few steps to the run directory")

    model: Config = dataclasses.field(default_factory=Config)
    optimizer: Optimizer = dataclasses.field(default_factory=Optimizer)
    mesh: MeshSizes = dataclasses.field(default_factory=MeshSizes)

    @staticmethod
    def _check_arguments(values: Mapping[str, Any]) -> None:
        _require_known(Recipe, values, "")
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
            raise UserError("out is empty. Name a directory.")

    @classmethod
    def load(cls, source: str | os.PathLike[str], **changes: Any) -> "Recipe":
        """A built-in recipe by name, a TOML file or a run directory's recipe, with `changes` as in `replace`.

        A run's recipe has no `out`, so it can start another run. To resume the run, add `out=source`.
        """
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
            raise UserError(f"{name} must be a path or a list of paths, and holds {path[:40]!r}. {TEXTS_IN_MEMORY}")
    return tuple(map(os.fspath, paths))


def _changed(owner: Any, changes: Any, prefix: str) -> Any:
    if not isinstance(changes, Mapping):
        example = f"{prefix[:-1]}={{{dataclasses.fields(owner)[0].name!r}: ...}}"
        raise UserError(f"{prefix[:-1]} must be a table of settings, as in {example}, got {changes!r}.")
    _require_known(owner, changes, prefix)
    return replaced(owner, changes)


def _require_known(owner: Any, names: Iterable[str], prefix: str) -> None:
    known = {field.name for field in dataclasses.fields(owner)}
    for name in names:
        if name not in known:
            advice = advise_argument(prefix + name, [*FIELDS, *CODE_KEYS])
            raise UnknownNameError(f"Unknown recipe key {prefix + name!r}. {advice}")
