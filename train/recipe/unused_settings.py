"""Notices for settings that were given and can have no effect. What nobody gave is never mentioned."""

import warnings
from collections.abc import Collection, Mapping

from train.recipe.file import to_flat
from train.recipe.objectives import OBJECTIVES
from train.recipe.schema import Recipe, given_keys
from train.recipe.sections import NEW_WEIGHTS, Optimizer
from train.recipe.tasks import objective_of
from transformer.config import Config, has_rope, idle_fields
from transformer.plan import encoder_of, plan_of
from transformer.settings import settings_of, warn_idle

Reasons = dict[str, str]  # for each idle key, why
CORPUS = ("tokenizer", "text_field", "encoding", "data_format", "sheet", "parse_special", "objective", "mask_rate")
PAIR_FIELDS = ("source_field", "target_field")
# These values ask for nothing, so where the setting is idle the user has what they asked for.
OFF = {
    "model.rope_scaling": "none",
    "model.rope_factor": 1.0,
    "val_fraction": 0.0,
    "eval_every": 0,
    "checkpoint_every": 0,
    "parse_special": False,
    "data_format": "auto",
    "objective": "auto",
    "best_metric": "auto",
    "class_weights": "none",
    "kl_penalty": 0.0,
}


def _idle_in_model(config: Config) -> Reasons:
    idle = {f"model.{name}": reason for name, reason in idle_fields(config).items()}
    stacks = [config, encoder_of(config)] if config.encoder_layers else [config]
    windows = [layer.window for stack in stacks for layer in plan_of(stack).kinds]
    if config.window is not None and not any(isinstance(size, int) and size < config.max_len for size in windows):
        idle["model.window"] = f"it spans the whole context, model.max_len={config.max_len}"
    return idle


def _idle_in_optimizer(recipe: Recipe, own: Collection[str]) -> Reasons:
    optimizer, idle = recipe.optimizer, {}
    if optimizer.schedule != "wsd":
        idle["optimizer.decay_fraction"] = f"optimizer.schedule is {optimizer.schedule}, not wsd"
    elif optimizer.decay_fraction == 0:
        idle["optimizer.final_fraction"] = "optimizer.decay_fraction is 0, so the rate never falls"
    elif optimizer.final_fraction == 1:
        idle["optimizer.decay_fraction"] = "optimizer.final_fraction is 1, so the rate never falls"
    if optimizer.final_fraction == 1:
        idle["optimizer.schedule"] = "optimizer.final_fraction is 1, so the rate never falls"
    if optimizer.name == "muon" and recipe.lora_rank and "extra_weights" not in own:
        idle["optimizer.beta2"] = "it is AdamW's, and Muon trains all of LoRA's adapters"
    return idle


def _validation_keys(own: Collection[str]) -> list[str]:
    """Those that are idle when the recipe's data holds nothing out."""
    return ["eval_batches"] if "val_batches" in own or "validate" in own else ["eval_every", "eval_batches"]


def idle_settings(recipe: Recipe, config: Config, own: Collection[str] = ()) -> Reasons:
    """The keys that cannot change this run, given or not.

    `config` is that of the model which trains. `own` names the arguments that `fit` was given besides.
    """
    idle = _idle_in_optimizer(recipe, own)
    if recipe.init is None:
        idle |= _idle_in_model(config) | {"revision": "there is no init"}
    else:
        idle |= {f"model.{name}": "the weights come from init" for name in NEW_WEIGHTS}
    if not recipe.lora_rank:
        idle["lora_alpha"] = "there are no adapters without lora_rank"
    objective = objective_of(recipe, config)
    special = {key for each in OBJECTIVES.values() for key in each.settings} - set(OBJECTIVES[objective].settings)
    idle |= dict.fromkeys(sorted(special), f"the objective is {objective}")
    if recipe.val_data:
        idle["val_fraction"] = "val_data is the validation set"
    if "val_batches" in own:
        idle["eval_batches"] = "each validation reads all of your val_batches"
    elif not recipe.val_data and recipe.val_fraction == 0:
        idle |= dict.fromkeys(_validation_keys(own), "val_fraction is 0, so nothing validates")
    elif recipe.eval_every == 0:
        idle["eval_batches"] = "eval_every is 0, and the last validation reads the whole set"
    return idle


def report(recipe: Recipe, config: Config, platform: str, own: Collection[str], is_new: bool) -> None:
    """The notices of `train`, `plan` and `fit` alike."""
    idle, chosen = idle_settings(recipe, config, own), given_keys(recipe)
    if platform != "cpu":
        idle["cpu_devices"] = f"the run is on a {platform.upper()}"
    if recipe.model.dtype != config.dtype:
        idle["model.dtype"] = f"dtype is {config.dtype}, and overrules it"
    _warn(recipe, idle)
    if is_new and not _ends_by_data(recipe):  # a resumed run's recipe gives even a warm-up that nobody chose
        _report_warmup(recipe)
    depth = max(config.num_layers, config.encoder_layers)
    for name, values in vars(config).items():
        if f"model.{name}" in chosen and isinstance(values, tuple) and len(values) > depth:
            warnings.warn(f"model.{name}={values} is cut to {values[:depth]}, one for each layer.", stacklevel=2)
    if "model.max_len" in chosen and recipe.model.max_len > config.max_len:
        advice = " To extend that, add --model.rope-scaling yarn." if has_rope(config) else ""
        warnings.warn(
            f"model.max_len={recipe.model.max_len} is cut to {config.max_len}, the context of {recipe.init}.{advice}",
            stacklevel=2,
        )


def _ends_by_data(recipe: Recipe) -> bool:
    return recipe.epochs is not None or (recipe.init is not None and "steps" not in given_keys(recipe))


def _report_warmup(recipe: Recipe) -> None:
    warmup, half = recipe.optimizer.warmup_steps, recipe.steps // 2
    if "optimizer.warmup_steps" in given_keys(recipe) and warmup > half:
        warnings.warn(f"optimizer.warmup_steps={warmup} is cut to {half}, half of the run.", stacklevel=3)


def report_steps(recipe: Recipe) -> None:
    """The notice that had to wait until the data said how long the run is."""
    if _ends_by_data(recipe):
        _report_warmup(recipe)


def report_unused(recipe: Recipe, config: Config, own: Collection[str], rows: int) -> None:
    """The notices of `fit` alone. `own` names the arguments that it was given, and a batch has `rows` rows."""
    idle: Reasons = {}
    if recipe.out is None:
        idle |= dict.fromkeys(("checkpoint_every", "keep_checkpoints"), "without out, nothing is saved")
    if "optimizer" in own:
        idle |= {f"optimizer.{name}": "you passed your own optimizer" for name in settings_of(Optimizer)}
    if "val_batches" in own and recipe.val_data:
        idle["val_data"] = "you passed your own val_batches"
    if "batches" in own:
        idle |= _idle_with_own_batches(recipe, config, rows, own)
    _warn(recipe, idle)


def _idle_with_own_batches(recipe: Recipe, config: Config, rows: int, own: Collection[str]) -> Reasons:
    idle: Reasons = {}
    if rows != recipe.batch_size:
        idle["batch_size"] = f"your own batches have {rows} rows"
    if not recipe.data:
        unread = [*CORPUS, *PAIR_FIELDS, *_validation_keys(own), "val_fraction"]
        if recipe.init is not None:
            unread.append("model.max_len")
        idle |= dict.fromkeys(unread, "you passed your own batches, and no data")
    if config.vocab_size is None:
        headless = ["model.tie_embeddings"] if config.head == "none" else ["model.tie_embeddings", "model.head"]
        idle |= dict.fromkeys(headless, "with your own batches, a head needs model.vocab_size")
    drops = any((config.dropout, config.attention_dropout, config.mlp_dropout))
    if recipe.init is not None and not (recipe.lora_rank or drops or "loss" in own):
        idle["seed"] = "nothing is random in a fine-tune on your own batches without dropout"
    return idle


def _warn(recipe: Recipe, idle: Mapping[str, str]) -> None:
    values, chosen = to_flat(recipe), given_keys(recipe)
    warn_idle({key: why for key, why in idle.items() if key in chosen and values[key] not in (None, OFF.get(key))})
