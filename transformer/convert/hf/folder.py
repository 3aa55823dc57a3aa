"""A whole Hugging Face folder, in both directions.

What we do not compute with travels in a Model's `details`, so that an export has it again:
"family", "pooling", "config" and "generation" (keys that an export would not write by itself) and "spare" (tensors).
"reranker" says that a regression head's one output is log-odds.
"unread_tokenizer" and "towers" (of vision or audio) mark the two things that an export loses.
"""

import functools
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from transformer.config import Config, pooling_of
from transformer.convert.hf import hub
from transformer.convert.hf.families import other_settings, read_config, text_settings, write_config
from transformer.convert.hf.generation import GENERATION, GENERATION_KEYS, TOKEN_IDS, end_ids, read_generation
from transformer.convert.hf.sentence import MODULES, SENTENCE_FILES, read_cross_encoder, read_pooling, write_pooling
from transformer.convert.hf.tables import Family
from transformer.convert.hf.tasks import is_reranker, number_keys
from transformer.convert.hf.tokenizer_files import (
    TOKENIZER_FILES,
    has_tokenizer,
    read_tokenizer_folder,
    write_tokenizer_folder,
)
from transformer.convert.hf.vocabulary_files import VOCABULARY_FILES
from transformer.convert.hf.weights import INDEX, SINGLE, Tensors, shard_names, write_weights
from transformer.errors import UserError
from transformer.parts import Params
from transformer.storage.files import new_folder, read_json, write_json
from transformer.storage.stored import Opened, write_extra_file
from transformer.text.tasks import padding_id
from transformer.text.tokenizer import Tokenizer
from transformer.weights.int8 import has_int8
from transformer.weights.spec import model_spec
from transformer.weights.target_scale import with_target_scale
from transformer.weights.typed import as_arrays

ADAPTER = "adapter_config.json"
START = "decoder_start_token_id"
OLDER_TOKENIZERS = (
    *("tokenizer_config.json", "vocab.txt", "vocab.json"),
    *("tokenizer.model", "sentencepiece.bpe.model", "spiece.model"),
)


def download_hf(name: str, revision: str | None) -> Path:
    """The small files first, so that a model that we cannot compute is refused before its weights are fetched."""
    small = [*TOKENIZER_FILES, *SENTENCE_FILES, GENERATION, ADAPTER, INDEX]
    folder = hub.download(name, small, revision, partial=True)
    if (folder / ADAPTER).exists():
        return folder
    _, _, config = _read_model_settings(folder, name)
    model_spec(config)  # each part checks its settings against its layer's
    if not has_tokenizer(folder):
        hub.download(name, ["config.json", *VOCABULARY_FILES], revision=folder.name, partial=True)
    shards = shard_names(folder) if (folder / INDEX).exists() else []
    has_shards = bool(shards) and all((folder / shard).exists() for shard in shards)
    if not has_shards and not (folder / SINGLE).exists():
        if has_tokenizer(folder):
            with warnings.catch_warnings(action="ignore"):  # it is read again, once the weights are here
                read_tokenizer_folder(folder, config.vocab_size)
        hub.download(name, [SINGLE, *shards], revision=folder.name)  # that commit, since a branch may have moved
    return folder


def _read_model_settings(folder: Path, name: str | Path) -> tuple[dict[str, Any], Family, Config]:
    if not (folder / "config.json").is_file():
        raise UserError(f"{name} is not a run directory, a saved model or a model directory with a config.json.")
    settings = text_settings(read_json(folder / "config.json"))
    return settings, *read_config(settings)


def open_hf(folder: Path) -> Opened:
    settings, family, _ = _read_model_settings(folder, folder)
    tensors = Tensors(folder, family, settings)
    opened = open_tensors(folder, settings, tensors)
    if tensors.towers:
        skipped = ", ".join(sorted(tensors.towers))
        message = f"Only the text model of {folder} is loaded, and an export holds only that. Left out: {skipped}."
        warnings.warn(message, stacklevel=2)
    return opened


def open_tensors(folder: Path, settings: Mapping[str, Any], tensors: Tensors) -> Opened:
    """The model that `settings` describes, with these weights and the folder's other files."""
    family, config = read_config(settings)
    config = tensors.settle_bias(config)
    # A sentence model may keep the config.json of the language model that it came from.
    declares_head = settings.get("architectures") == [family.architectures[1]] and not (folder / MODULES).exists()
    if not declares_head or config.tie_embeddings or not config.causal:
        config = tensors.settle_head(config)
    tensors.check(config)
    if notice := family.notice(settings, config):
        warnings.warn(notice, stacklevel=2)

    generation = read_generation(folder, settings)
    if config.encoder_layers:
        config = config.replace(start_token=_start_token(config, generation))
    tokenizer = None
    if has_tokenizer(folder):
        tokenizer = read_tokenizer_folder(folder, config.vocab_size)
        tokenizer.settings["end_ids"] = end_ids(generation.get("eos_token_id", settings.get("eos_token_id")), folder)

    others = {key: value for key, value in other_settings(family, settings).items() if key not in GENERATION_KEYS}
    if config.has_task_head:
        others |= read_cross_encoder(folder)
    details = {
        "family": family.name,
        "pooling": None if config.has_task_head else read_pooling(folder),
        "config": _beyond(others, _token_ids(tokenizer, config) | family.write(config)),
        "generation": _beyond(generation, _generation_ids(tokenizer, config)) if config.causal else None,
        "reranker": is_reranker(config, settings),
        "spare": tensors.pack_spare(),
        "towers": sorted(tensors.towers),
        "unread_tokenizer": tokenizer is None and any((folder / name).exists() for name in OLDER_TOKENIZERS),
    }
    details = {key: value for key, value in details.items() if value}
    return config, tokenizer, details, functools.partial(tensors.load, config)


def _start_token(config: Config, generation: Mapping[str, Any]) -> Any:
    """The id that transformers' generate begins with."""
    choices = (generation.get(START), config.start_token, generation.get("bos_token_id"))
    return next((choice for choice in choices if choice is not None), None)


def _beyond(declared: Mapping[str, Any], written: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in declared.items() if key not in written or written[key] != value}


def _token_ids(tokenizer: Tokenizer | None, config: Config) -> dict[str, Any]:
    """Null for a role that has no row: left out, it would take the family's default."""
    ids: dict[str, Any] = dict.fromkeys(TOKEN_IDS)
    if tokenizer is not None:
        for key in TOKEN_IDS:
            number = tokenizer.role_id(key.removesuffix("_id"))
            if number is not None and number < (config.vocab_size or 0):
                ids[key] = number
    return ids


def _generation_ids(tokenizer: Tokenizer | None, config: Config) -> dict[str, Any]:
    ids = _token_ids(tokenizer, config)
    if tokenizer is not None and tokenizer.end_ids:
        ids["eos_token_id"] = tokenizer.end_ids
    if config.encoder_layers:
        ids[START] = config.start_token
    return ids


def _generation(tokenizer: Tokenizer | None, config: Config, details: Mapping[str, Any]) -> dict[str, Any]:
    ids = _generation_ids(tokenizer, config)
    generation = ids | details.get("generation", {})
    # Generation here also stops at the tokenizer's own end token, which fine-tuning teaches.
    if tokenizer is not None and set(tokenizer.end_ids) - set(end_ids(generation["eos_token_id"], "details")):
        generation["eos_token_id"] = ids["eos_token_id"]
    return generation


def _with_padding(tokenizer: Tokenizer, details: Mapping[str, Any]) -> Tokenizer:
    """transformers and sentence-transformers cannot make a batch without a pad token, which many a decoder lacks."""
    number = padding_id(tokenizer, details)
    name = None if number is None else tokenizer.backend.id_to_token(number)
    if name not in tokenizer.special_ids or tokenizer.role("pad_token") is not None:
        return tokenizer
    return Tokenizer(tokenizer.definition, tokenizer.settings | {"pad_token": name})


def save_hf(
    path: Path,
    params: Params,
    config: Config,
    tokenizer: Tokenizer | None,
    details: dict[str, Any],
    extra: Params | None = None,
) -> None:
    params, config = with_target_scale(params, config, 0.0, 1.0)
    settings = write_config(config, details.get("family"))
    if has_int8(params):
        warnings.warn(
            "Hugging Face's format has no int8, so the weights are dequantised, and adapters merged. "
            "Quantising such an "
            "export again would round most of an adapter away. The orbax format keeps both.",
            stacklevel=3,
        )
        params = jax.tree.map(lambda x: x.astype(config.dtype), as_arrays(params))
    family, theirs = read_config(settings)
    source = details if family.name == details.get("family") else {}  # its keys and tensors fit no other
    if tokenizer is not None and (config.has_task_head or "pooling" in details):
        tokenizer = _with_padding(tokenizer, details)
    settings = _token_ids(tokenizer, config) | settings | other_settings(family, source.get("config", {}))
    settings |= number_keys(config, details)
    if tokenizer is not None and pooling_of(config) == "last":  # transformers finds a text's end by it
        settings["pad_token_id"] = padding_id(tokenizer, details)
    if tokenizer is None and details.get("unread_tokenizer"):
        message = f"{path} gets no tokenizer, because its source had no tokenizer.json. Copy the source's files over."
        warnings.warn(message, stacklevel=3)
    with new_folder(path) as folder:
        write_json(folder / "config.json", settings | {"dtype": str(params["embed"]["tokens"].dtype)})
        write_extra_file(folder, extra)
        if "pooling" in details:
            write_pooling(folder, details["pooling"], config.d_model)
        if tokenizer is not None:
            own_limit = None if "family" in details else config.max_len
            write_tokenizer_folder(folder, tokenizer, family.model_type, own_limit)
        generates = config.causal and not config.has_task_head
        if generates and (tokenizer is not None or "generation" in details or config.encoder_layers):
            write_json(folder / GENERATION, _generation(tokenizer, config, details))
        write_weights(folder, params, family, theirs.replace(head=config.head), settings, source.get("spare"))
