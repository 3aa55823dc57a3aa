"""A whole Hugging Face folder: settings, weights, tokenizer and sentence-transformers pooling."""

import functools
from pathlib import Path
from typing import Any

from transformer.config import Config
from transformer.errors import UserError
from transformer.formats.files import new_folder, read_json, write_json, write_text
from transformer.formats.hf import hub
from transformer.formats.hf.families import read_config, write_config
from transformer.formats.hf.tokenizer_files import read_tokenizer_folder
from transformer.formats.hf.weights import Tensors, write_weights
from transformer.formats.stored import Opened
from transformer.formats.tokenizer import USUAL_NAMES, Tokenizer
from transformer.parts import Params

POOLING = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max", "lasttoken": "last"}


def download_hf(name: str, revision: str | None) -> Path:
    return hub.download(name, hub.SETTINGS_FILES + hub.TOKENIZER_FILES + hub.WEIGHT_FILES, revision)


def open_hf(folder: Path) -> Opened:
    settings = read_json(folder / "config.json")
    family, config = read_config(settings)
    tensors = Tensors(folder, family)
    if settings.get("architectures") != [family.architectures[1]] or config.tie_embeddings or not config.causal:
        config = tensors.settle_head(config)
    tensors.check(config)
    tokenizer = read_tokenizer_folder(folder) if (folder / "tokenizer.json").exists() else None
    if tokenizer is not None:
        generation = folder / "generation_config.json"
        ends = (read_json(generation) if generation.exists() else {}).get("eos_token_id", settings.get("eos_token_id"))
        ends = ends if isinstance(ends, list) else [] if ends is None else [ends]
        tokenizer.settings["end_ids"] = [_whole(folder, "eos_token_id", end) for end in ends]
    details = {"family": family.model_type} | _read_pooling(folder)
    return config, tokenizer, details, functools.partial(tensors.load, config)


def _whole(folder: Path, key: str, value: Any) -> int:
    if type(value) is not int:
        raise UserError(f"{key} in {folder} must be a whole number, without quotes. It is {value!r}.")
    return value


def _read_pooling(folder: Path) -> dict[str, Any]:
    """What a sentence-transformers folder does after the model. `embed` refuses what we cannot do."""
    if not (folder / "modules.json").exists():
        return {}
    pooling: dict[str, Any] = {"mode": "mean", "normalize": False}
    for module in read_json(folder / "modules.json", list):
        kind = str(module.get("type")).rsplit(".", 1)[-1]
        if kind == "Pooling":
            declared = read_json(folder / Path(module.get("path", "")).name / "config.json")
            modes = [
                key.removeprefix("pooling_mode_")
                for key, on in declared.items()
                if on is True and key.startswith("pooling_mode_")
            ]
            mode = "+".join(modes) or str(declared.get("pooling_mode"))
            pooling["mode"] = POOLING.get(mode, mode)
        elif kind == "Normalize":
            pooling["normalize"] = True
        elif kind != "Transformer":
            pooling["unsupported"] = kind
    if (folder / "sentence_bert_config.json").exists():
        declared = read_json(folder / "sentence_bert_config.json")
        limit = declared.get("max_seq_length")
        limit = None if limit is None else _whole(folder, "max_seq_length", limit)
        pooling |= {"max_len": limit, "lower": bool(declared.get("do_lower_case"))}
    return {"pooling": pooling}


def _write_pooling(folder: Path, pooling: dict[str, Any], width: int) -> None:
    if "unsupported" in pooling or pooling["mode"] not in POOLING.values():
        raise UserError("This model's sentence-transformers modules are not supported, so an export would lose them.")
    paths = {"Transformer": "", "Pooling": "1_Pooling"} | ({"Normalize": "2_Normalize"} if pooling["normalize"] else {})
    modules = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for i, (kind, path) in enumerate(paths.items())
    ]
    write_json(folder / "modules.json", modules)
    (folder / "1_Pooling").mkdir()
    modes = {f"pooling_mode_{theirs}": ours == pooling["mode"] for theirs, ours in POOLING.items()}
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": width} | modes)
    limits = {"max_seq_length": pooling.get("max_len"), "do_lower_case": pooling.get("lower", False)}
    write_json(folder / "sentence_bert_config.json", limits)


def save_hf(path: Path, params: Params, config: Config, tokenizer: Tokenizer | None, details: dict[str, Any]) -> None:
    settings = write_config(config, details.get("family"))
    family, theirs = read_config(settings)
    ids = {f"{role}_id": tokenizer and tokenizer.role_id(role) for role in ("bos_token", "eos_token", "pad_token")}
    with new_folder(path) as folder:
        write_json(folder / "config.json", ids | settings | {"dtype": str(params["embed"]["tokens"].dtype)})
        write_weights(folder, params, family, theirs.replace(head=config.head))
        if "pooling" in details:
            _write_pooling(folder, details["pooling"], config.d_model)
        if tokenizer is None:
            return
        write_text(folder / "tokenizer.json", tokenizer.definition)
        described = {key: value for key, value in tokenizer.settings.items() if key != "end_ids"}
        if not described:  # built here, so no family's tokenizer class may stand in for it
            described = {role: name for role in USUAL_NAMES if (name := tokenizer.role(role))}
            described |= {"tokenizer_class": "PreTrainedTokenizerFast", "model_max_length": config.max_len}
        write_json(folder / "tokenizer_config.json", described)
        if config.causal:
            write_json(folder / "generation_config.json", ids | {"eos_token_id": tokenizer.end_ids or None})
