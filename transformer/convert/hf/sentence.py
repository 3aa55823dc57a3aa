"""What a sentence-transformers folder does around its model, as the "pooling" of a Model's details.

`embed` and export refuse a pooling that has "unsupported"; the model itself still loads.
"""

import warnings
from pathlib import Path
from typing import Any

from transformer.convert.hf.keys import checked, optional, positive, read_optional
from transformer.errors import UserError
from transformer.storage.files import read_json, write_json

MODULES, MODEL_CONFIG = "modules.json", "config_sentence_transformers.json"
ENCODER_CONFIGS = [
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
SENTENCE_FILES = [MODULES, MODEL_CONFIG, *ENCODER_CONFIGS, "*Pooling/config.json", "*Normalize/config.json"]

MODES = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max", "lasttoken": "last"}
STEPS = ["Transformer", "Pooling", "Normalize"]
TEXT_ONLY = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}
# Keys of the first step, each with the only value that we compute.
REQUIRED = {
    "transformer_task": "feature-extraction",
    "modality_config": TEXT_ONLY,  # a "message" entry would put each text in the chat template
    "module_output_name": "token_embeddings",
    "tokenizer_name_or_path": None,
}
ARGUMENTS = ("model_args", "model_kwargs", "config_args", "config_kwargs", "processing_kwargs")
TOKENIZER_ARGUMENTS = ("tokenizer_args", "processor_kwargs")
IDLE_ARGUMENTS = ("trust_remote_code", "dtype", "torch_dtype", "attn_implementation", "use_cache", "use_fast")
KEPT = ("query_length", "document_length", "query_expansion")  # for encode_query and encode_document alone


def read_pooling(folder: Path) -> dict[str, Any] | None:
    if not (folder / MODULES).exists():
        return None
    pooling = {"mode": "mean", "normalize": False}
    return pooling | _read_steps(folder) | _read_encoder(folder) | _read_prompts(folder)


def read_cross_encoder(folder: Path) -> dict[str, Any]:
    """For a model with a task head, which has no pooling: its activation, as the key of config.json that holds one."""
    declared = read_optional(folder / MODEL_CONFIG)
    has_more_steps = (folder / MODULES).exists() and len(read_json(folder / MODULES, list)) > 1
    if has_more_steps or declared.get("default_prompt_name"):
        warnings.warn(f"The sentence-transformers modules and prompt of {folder} are not applied.", stacklevel=2)
    activation = optional(declared, "activation_fn", str, folder / MODEL_CONFIG)
    return {} if activation is None else {"sentence_transformers": {"activation_fn": activation}}


def _read_steps(folder: Path) -> dict[str, Any]:
    file = folder / MODULES
    found: dict[str, Any] = {}
    kinds = []
    for module in read_json(file, list):
        checked(module, dict, "Each module", file)
        kind = checked(module.get("type"), str, "type", file)
        if kind.startswith("sentence_transformers."):  # any other is the folder's own code
            kind = kind.rpartition(".")[2]
        kinds.append(kind)
        place = Path(optional(module, "path", str, file) or "").name
        if kind == "Transformer" and place:
            found["unsupported"] = f"Transformer in {place}"
        elif kind == "Pooling":
            found |= _read_mode(folder / place / "config.json")
        elif kind == "Normalize":
            found["normalize"] = True
            names = read_optional(folder / place / "config.json") if place else {}
            for key in ("module_input_name", "module_output_name"):
                if names.get(key) not in (None, "sentence_embedding"):
                    found["unsupported"] = f"Normalize with {key}={names[key]}"
    if kinds not in (STEPS, STEPS[:2]):
        others = [kind for kind in kinds if kind not in STEPS]
        found["unsupported"] = others[0] if others else f"{MODULES} with the steps [{', '.join(kinds)}]"
    return found


def _read_mode(file: Path) -> dict[str, Any]:
    declared = read_json(file)
    modes = declared.get("pooling_mode")
    if modes is None:  # older folders have a switch for each
        switches = [key for key in declared if key.startswith("pooling_mode_") and optional(declared, key, bool, file)]
        modes = [key.removeprefix("pooling_mode_") for key in switches] or "mean"
    mode = "+".join(map(str, modes)) if isinstance(modes, list) else str(modes)
    found: dict[str, Any] = {"mode": MODES.get(mode, mode)}
    if optional(declared, "include_prompt", bool, file) is False:
        found["include_prompt"] = False
    return found


def _read_encoder(folder: Path) -> dict[str, Any]:
    file = next((folder / name for name in ENCODER_CONFIGS if read_optional(folder / name)), None)
    if file is None:
        return {}
    declared = read_json(file)
    found: dict[str, Any] = {
        "max_len": positive(declared, "max_seq_length", file),
        "lower": bool(optional(declared, "do_lower_case", bool, file)),
    }
    for key, only in REQUIRED.items():
        if declared.get(key) not in (None, only):
            found["unsupported"] = f"{key}={declared[key]}"
    for key in (*ARGUMENTS, *TOKENIZER_ARGUMENTS):
        arguments = optional(declared, key, dict, file) or {}
        for name in arguments:
            if key in TOKENIZER_ARGUMENTS and name == "model_max_length":
                found["max_len"] = positive(arguments, name, file)
            elif name not in IDLE_ARGUMENTS:
                found["unsupported"] = f"{key}.{name}"
    if kept := {key: declared[key] for key in KEPT if declared.get(key) is not None}:
        found["kept"] = kept
    return found


def _read_prompts(folder: Path) -> dict[str, Any]:
    file = folder / MODEL_CONFIG
    declared = read_optional(file)
    prompts = optional(declared, "prompts", dict, file) or {}
    found = {
        "prompts": {name: optional(prompts, name, str, file) or "" for name in prompts},
        "default_prompt_name": optional(declared, "default_prompt_name", str, file),
        "truncate_dim": positive(declared, "truncate_dim", file),
        "similarity_fn_name": declared.get("similarity_fn_name"),
    }
    default = found["default_prompt_name"]
    if default is not None and default not in (*prompts, "query", "document"):  # those two always exist
        raise UserError(f"default_prompt_name in {file} is {default!r}, which is not among its prompts.")
    if declared.get("model_type", "SentenceTransformer") != "SentenceTransformer":
        found["unsupported"] = f"model_type={declared['model_type']}"
    return {key: value for key, value in found.items() if value}


def write_pooling(folder: Path, pooling: dict[str, Any], width: int) -> None:
    """In the older spelling, which every version of sentence-transformers reads."""
    if "unsupported" in pooling or pooling["mode"] not in MODES.values():
        name = pooling.get("unsupported", pooling["mode"])
        raise UserError(f"The sentence-transformers module {name!r} is not supported, so an export would lose it.")
    modules = []
    for number, kind in enumerate(STEPS if pooling["normalize"] else STEPS[:2]):
        path = f"{number}_{kind}" if number else ""
        modules.append(
            {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
        )
    write_json(folder / MODULES, modules)

    declared = {f"pooling_mode_{theirs}": ours == pooling["mode"] for theirs, ours in MODES.items()}
    if "include_prompt" in pooling:
        declared["include_prompt"] = pooling["include_prompt"]
    (folder / "1_Pooling").mkdir()
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": width} | declared)

    limits = {"max_seq_length": pooling.get("max_len"), "do_lower_case": pooling.get("lower", False)}
    write_json(folder / ENCODER_CONFIGS[0], limits | pooling.get("kept", {}))
    keys = ("prompts", "default_prompt_name", "truncate_dim", "similarity_fn_name")
    if prompts := {key: pooling[key] for key in keys if key in pooling}:
        write_json(folder / MODEL_CONFIG, prompts)
