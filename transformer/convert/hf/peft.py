"""A PEFT folder of LoRA adapters, as the model that they make of their base."""

import functools
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformer.convert.hf.families import FAMILIES, read_config, text_settings
from transformer.convert.hf.folder import ADAPTER, open_tensors
from transformer.convert.hf.keys import optional
from transformer.convert.hf.peft_tensors import AdaptedTensors, AdapterFile
from transformer.convert.hf.sentence import read_pooling
from transformer.convert.hf.tables import Family
from transformer.convert.hf.tasks import LABEL_KEYS
from transformer.convert.hf.tokenizer_files import read_tokenizer_folder
from transformer.errors import UserError
from transformer.storage.files import read_json
from transformer.storage.stored import Opened

TASK_TYPES = {"SEQ_CLS": "sequence", "TOKEN_CLS": "tagger", "QUESTION_ANS": "span"}
BASE = "base_model_name_or_path"
# Any other key must be empty or false: PEFT adds one for each variant of LoRA, such as use_dora.
KNOWN = (
    *("peft_type", "task_type", BASE, "revision", "auto_mapping", "init_lora_weights"),
    *("lora_alpha", "alpha_pattern", "use_rslora", "modules_to_save", "ensure_weight_tying"),
    # The file's tensors show what these chose.
    *("r", "rank_pattern", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
    # These do not change a trained adapter's result.
    *("peft_version", "inference_mode", "lora_dropout", "fan_in_fan_out", "merge_weights", "runtime_config"),
    *("megatron_core", "qalora_group_size", "eva_config"),
)
PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")  # the others, such as PiSSA, change the base too
ADVICE = "Merge it with PEFT's merge_and_unload, and save the result to a new folder."


def read_adapter_config(folder: Path) -> dict[str, Any]:
    """A setting that would change the result and is not supported is refused by name."""
    file = folder / ADAPTER
    record = read_json(file)
    refused = [key for key, value in record.items() if key not in KNOWN and value]
    if record.get("init_lora_weights") not in PLAIN_STARTS:
        refused.insert(0, "init_lora_weights")
    if record.get("peft_type") != "LORA":
        refused.insert(0, "peft_type")
    if refused:
        key = refused[0]
        raise UserError(f"{file} sets {key}={record.get(key)!r:.60}, and only plain LoRA is supported. {ADVICE}")
    if not optional(record, BASE, str, file):
        raise UserError(f"{file} does not say which model it adapts. Set its {BASE} to a directory or a Hub name.")
    return record


def open_adapter(folder: Path, record: Mapping[str, Any], base: Path) -> Opened:
    """`base` is a Hugging Face folder that is known to be sound."""
    file = AdapterFile(folder)
    own_settings = text_settings(read_json(base / "config.json"))
    family = FAMILIES[read_config(own_settings)[0].name]
    settings = _with_task(own_settings, family, record, file)
    if (table := file.shape_of(family.tensors["embed/tokens"][0], family)) is not None:  # tokens may have been added
        settings[family.settings["vocab_size"][0]] = table[0]

    family, config = read_config(settings)
    tensors = AdaptedTensors(base, family, settings, file)
    if settings.get("architectures") != own_settings.get("architectures"):
        is_bare = not config.has_task_head and settings["architectures"] == [family.architectures[0]]
        tensors.keep_only(config.replace(head="none") if is_bare else config)
    copied = optional(record, "modules_to_save", list, folder / ADAPTER) or []
    scale_of = functools.partial(_scale, record, folder / ADAPTER)
    tensors.adapt(config, scale_of, copied, bool(record.get("ensure_weight_tying")))

    config, tokenizer, details, read = open_tensors(base, settings, tensors)
    if (folder / "tokenizer.json").exists():  # it may have more tokens, or another chat template
        end_ids = [] if tokenizer is None else tokenizer.settings["end_ids"]
        tokenizer = read_tokenizer_folder(folder, config.vocab_size)
        tokenizer.settings["end_ids"] = end_ids
        details.pop("unread_tokenizer", None)
    if config.has_task_head:
        details.pop("pooling", None)
    elif (pooling := read_pooling(folder)) is not None:
        details["pooling"] = pooling
    return config, tokenizer, details, read


def _architecture(family: Family, record: Mapping[str, Any], file: Path) -> str | None:
    """The class that the base was loaded as, which need not be the one that it was saved as."""
    task_type = optional(record, "task_type", str, file)
    bare, with_head, *_ = family.architectures
    if task_type in TASK_TYPES:
        if TASK_TYPES[task_type] not in family.tasks:
            raise UserError(f"{file} sets task_type={task_type!r}, which is not supported for {family.model_type}.")
        return family.tasks[TASK_TYPES[task_type]].architecture
    if task_type is not None:
        return bare if task_type == "FEATURE_EXTRACTION" else with_head
    return optional(optional(record, "auto_mapping", dict, file) or {}, "base_model_class", str, file)


def _with_task(
    settings: Mapping[str, Any], family: Family, record: Mapping[str, Any], file: AdapterFile
) -> dict[str, Any]:
    """The base's config.json, with the adapter's head and labels."""
    folder = file.path.parent
    architecture = _architecture(family, record, folder / ADAPTER)
    changed = dict(settings) if architecture is None else {**settings, "architectures": [architecture]}
    family, config = read_config(changed)
    shape = file.shape_of(family.tensors["head/out/kernel"][0], family) if config.has_task_head else None
    if not shape or config.head == "span":
        return changed
    beside = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    inherited = settings if changed == settings else {}
    labels: dict[str, Any] = {"num_labels": shape[0]}
    for source in (file.labels, beside, inherited):
        if isinstance(source.get("id2label"), dict) and len(source["id2label"]) == shape[0]:
            labels = {key: source[key] for key in LABEL_KEYS if key in source}
            break
    return {key: value for key, value in changed.items() if key not in LABEL_KEYS} | labels


def _scale(record: Mapping[str, Any], file: Path, module: str, rank: int) -> float:
    alpha = record.get("lora_alpha", 8)
    for pattern, own_alpha in (optional(record, "alpha_pattern", dict, file) or {}).items():
        try:
            matches = re.fullmatch(rf"(.*\.)?({pattern})", module)
        except re.error as error:
            raise UserError(
                f"alpha_pattern in {file} has the key {pattern!r}, which is not a regular expression: {error}."
            ) from None
        if matches:
            alpha = own_alpha
            break
    if isinstance(alpha, bool) or not isinstance(alpha, int | float) or not math.isfinite(alpha):
        raise UserError(f"The alpha of {module} in {file} must be a number, got {alpha!r}.")
    return alpha / math.sqrt(rank) if record.get("use_rslora") else alpha / rank
