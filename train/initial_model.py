"""From a recipe to the model that a run begins with."""

import dataclasses
import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import Mesh

from train import base_model
from train.context_extension import with_longer_context
from train.recipe import unused_settings
from train.recipe.objectives import FINE_TUNING, OBJECTIVES
from train.recipe.schema import Recipe
from train.recipe.sections import SHAPE, TUNABLE, is_chosen
from train.recipe.tasks import with_task_defaults
from train.stored_run import NEW_RUN, StoredRun
from transformer.config import CODE, ROTARY, Config, has_rope, to_record
from transformer.devices import Chip
from transformer.errors import UserError
from transformer.parts import Params
from transformer.settings import given
from transformer.sharding import spec_shardings
from transformer.storage.placing import Reader
from transformer.text.tokenizer import Tokenizer
from transformer.weights import lora
from transformer.weights.int8 import has_int8
from transformer.weights.spec import model_spec
from transformer.weights.typed import as_arrays

LENGTH_UNIT = 128  # what fused attention kernels take best


@dataclass(frozen=True)
class InitialModel:
    """The model that a run begins with. `read` is None for new weights."""

    config: Config
    length: int  # of a training window
    tokenizer: Tokenizer | None = None
    details: dict[str, Any] = dataclasses.field(default_factory=dict)
    read: Reader | None = None
    source_length: int | None = None  # of a row's sources, once an encoder-decoder's data has settled it
    may_grow: bool = False  # whether `length` is only the least, so that the data may ask for more

    @property
    def limit(self) -> int:
        """The most tokens that a training example may keep."""
        return self.config.max_len if self.may_grow else self.length

    def fitted(self, longest: int) -> "InitialModel":
        """With a length that holds an example of `longest` tokens, if it may grow so far."""
        if longest <= self.length:
            return self
        return dataclasses.replace(self, length=min(LENGTH_UNIT * math.ceil(longest / LENGTH_UNIT), self.limit))

    def trained_on_chats(self) -> "InitialModel":
        """Its checkpoints say so, and a prompt then goes in the chat template."""
        return dataclasses.replace(self, details=self.details | {"chats": True})


def read_weights(initial: InitialModel, recipe: Recipe, mesh: Mesh) -> Params:
    """Those of `init`, if there is one: int8 if the recipe says so, and otherwise float32."""
    if initial.read is None:
        return {}
    params = initial.read("float32", mesh, int8=recipe.quantize == "int8")
    if recipe.quantize == "none":
        wanted = spec_shardings(model_spec(initial.config), mesh)
        return jax.device_put(as_arrays(params), wanted) if has_int8(params) else params
    if lora.detach(params, initial.config) is not None:
        raise UserError(f"{recipe.init} has adapters over int8 weights already. Resume that run, or drop --quantize.")
    return params


def compute_dtype(recipe: Recipe, chip: Chip) -> str:
    if recipe.dtype != "auto":
        return recipe.dtype
    return "bfloat16" if chip.has_bfloat16 else recipe.model.dtype


def open_initial_model(
    recipe: Recipe, chip: Chip | str, stored: StoredRun = NEW_RUN, own: Collection[str] = ()
) -> InitialModel:
    """Also refuses a setting that contradicts `init`, and gives a notice for one that has no effect."""
    if isinstance(chip, str):  # a bare platform stands for a recent chip of it
        chip = Chip(chip, "9.0" if chip == "gpu" else "")
    dtype = compute_dtype(recipe, chip)
    if recipe.init is None:
        asked = recipe.model.replace(dtype=dtype)
        initial = InitialModel(asked, asked.max_len)
    elif recipe.tokenizer is not None:
        raise UserError("A model from --init keeps its own tokenizer. Leave out --tokenizer.")
    else:
        config, tokenizer, details, read = base_model.open_init(recipe, stored)
        published, config = config, with_longer_context(config, recipe.model, recipe.init)
        if tokenizer is not None and config.max_len > published.max_len:  # or texts would be cut to the old context
            tokenizer = Tokenizer(tokenizer.definition, tokenizer.settings | {"model_max_length": config.max_len})
        has_length = is_chosen(recipe.model, "max_len")
        recipe = with_task_defaults(recipe, config)
        _require_shape(recipe, config)
        asked = recipe.model.replace(dtype=dtype)
        if asked.head_dropout is None:  # a head keeps its published rate
            asked = asked.replace(head_dropout=config.head_dropout)
        config = config.replace(**{name: getattr(asked, name) for name in TUNABLE})
        if is_chosen(recipe.model, "balance_weight"):
            config = config.replace(balance_weight=asked.balance_weight)
        settled = None if "max_len" in given(recipe.model) else stored.length
        length = min(settled or asked.max_len, config.max_len)
        may_grow = not has_length and settled is None and _keeps_examples_whole(recipe, own)
        initial = InitialModel(config, length, tokenizer, details, read, may_grow=may_grow)
    if initial.length % recipe.mesh.sequence:
        raise UserError(f"mesh.sequence={recipe.mesh.sequence} must divide the window of {initial.length} tokens.")
    unused_settings.report(recipe, initial.config, chip.platform, own, stored.is_new_or_branch)
    return initial


def _keeps_examples_whole(recipe: Recipe, own: Collection[str]) -> bool:
    """Tags and spans are read in windows, which lose nothing. Beside the user's batches, a task only validates."""
    defaults = FINE_TUNING.get(recipe.objective)
    return defaults is None or not (defaults.in_windows or "batches" in own)


def _require_shape(recipe: Recipe, config: Config) -> None:
    asked, found, default = to_record(recipe.model), to_record(config), to_record(Config())
    # What a field of None stands for in this model, so that both ways to write one shape agree.
    implied = {
        "vocab_size": config.vocab_size,
        "num_kv_heads": found["num_heads"],
        "head_dim": None if isinstance(config.num_heads, tuple) else config.d_model / config.num_heads,
        "d_ff": 4 * config.d_model,
        "qkv_bias": config.bias,
        "mlp_bias": config.bias,
    }
    has_new_head = recipe.objective in FINE_TUNING and bool(OBJECTIVES[recipe.objective].heads)
    for name in (*SHAPE, *CODE):
        if name in ("head", "labels") and has_new_head:  # they describe the new head
            continue
        wanted, held = (implied.get(name) if side.get(name) is None else side[name] for side in (asked, found))
        is_default = asked.get(name) == default.get(name)
        if wanted == held or (is_default and name not in given(recipe.model)):
            continue
        conflict = f"The recipe sets model.{name} to {asked.get(name)!r}, but {recipe.init} has {held!r}."
        if name in ROTARY and has_rope(config):
            raise UserError(f"{conflict} To change it, also set --model.max-len above {config.max_len}.")
        raise UserError(
            f"{conflict} A fine-tuned model keeps its shape: remove the setting, or use the finetune recipe."
        )
