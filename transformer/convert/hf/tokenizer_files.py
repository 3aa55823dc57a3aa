"""The tokenizer of a Hugging Face folder: its files become one definition and one dict of settings, and back."""

import json
import warnings
from pathlib import Path
from typing import Any

from tokenizers import AddedToken

from transformer.convert.hf.keys import checked, optional, read_optional
from transformer.convert.hf.tokenizer_classes import (
    CLASSES,
    GENERAL,
    PLAIN,
    USUAL_CLASS,
    Backend,
    class_used,
    token_text,
)
from transformer.convert.hf.vocabulary_files import VOCABULARY_FILES, read_vocabulary
from transformer.errors import UserError
from transformer.storage.files import write_json, write_text
from transformer.text.tokenizer import USUAL_NAMES, Tokenizer, read_tokenizer

CONFIG, TOKEN_MAP, ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
TEMPLATE, MORE_TEMPLATES = "chat_template.jinja", "additional_chat_templates/*.jinja"
TOKENIZER_FILES = ["config.json", "tokenizer.json", CONFIG, TOKEN_MAP, ADDED, TEMPLATE, MORE_TEMPLATES]

ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")
TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
SWITCHES = ("do_lower_case", "strip_accents", "tokenize_chinese_chars", "add_prefix_space", "legacy")

PLAIN_MODULE = '''"""Keeps transformers from putting Qwen's tokenizer in place of tokenizer.json. It need not be run."""

from transformers import PreTrainedTokenizerFast


class PlainTokenizer(PreTrainedTokenizerFast):
    pass
'''


def has_tokenizer(folder: Path) -> bool:
    return (folder / "tokenizer.json").exists() or _older_definition(folder) is not None


def _older_definition(folder: Path) -> str | None:
    if (folder / "tokenizer.json").exists() or not any((folder / name).exists() for name in VOCABULARY_FILES):
        return None
    model, settings = read_optional(folder / "config.json"), _read_settings(folder)
    declared = settings.get("tokenizer_class") or optional(model, "tokenizer_class", str, folder / "config.json")
    return read_vocabulary(folder, class_used(model.get("model_type"), {"tokenizer_class": declared}), settings)


def read_tokenizer_folder(folder: Path, rows: int | None = None) -> Tokenizer:
    """The tokenizer as transformers loads it. `rows` is the size of the model's token table, if there is one."""
    model = read_optional(folder / "config.json")
    settings = _read_settings(folder)
    older = _older_definition(folder)
    tokenizer = read_tokenizer(folder / "tokenizer.json") if older is None else Tokenizer(older)
    backend = tokenizer.backend
    settings = _batch_defaults(tokenizer.definition) | settings
    _refuse_unsupported(folder, settings, model, tokenizer.definition)

    declared = settings.get("tokenizer_class") or optional(model, "tokenizer_class", str, folder / "config.json")
    name = class_used(model.get("model_type"), settings | {"tokenizer_class": declared})
    if declared or model:
        settings["tokenizer_class"] = declared or name  # an export may be of another family
    changed = _add_tokens(backend, _listed_tokens(folder, settings, backend), rows)
    known = CLASSES.get(name)
    if known is None and name != PLAIN:
        warnings.warn(f"The tokenizer_class {name} of {folder} is not applied: tokenizer.json is used.", stacklevel=2)
    more = []
    if known is not None and known.fits(backend, settings):
        settings = _defaults(name, backend) | settings
        if known.pads_left:
            settings.setdefault("padding_side", "left")
        changed |= known.apply(backend, settings)
        more = [AddedToken(text, special=True) for text in known.more_tokens(settings)]
    added = {token.content for token in backend.get_added_tokens_decoder().values()}
    named = [token for token in (*_named_tokens(folder, settings), *more) if token.content not in added]
    changed |= _add_tokens(backend, named, rows)

    if changed:
        return Tokenizer(backend.to_str(), settings)
    tokenizer.settings = settings
    return tokenizer


def _read_settings(folder: Path) -> dict[str, Any]:
    file = folder / CONFIG
    settings = read_optional(file)
    if "added_tokens_decoder" not in settings:  # which took the place of the two older files
        settings |= read_optional(folder / TOKEN_MAP)
    if "max_len" in settings:  # its older name
        settings.setdefault("model_max_length", settings.pop("max_len"))
    for key in SWITCHES:
        optional(settings, key, bool, file)
    optional(settings, "tokenizer_class", str, file)
    limit = settings.get("model_max_length")
    if limit is not None and (type(limit) not in (int, float) or not limit >= 1):  # "no limit" is often 1e30
        raise UserError(f"model_max_length in {file} must be a whole number above 0, without quotes. It is {limit!r}.")
    if settings.get("truncation_side", "right") not in ("left", "right"):
        raise UserError(f"truncation_side in {file} must be 'left' or 'right'. It is {settings['truncation_side']!r}.")
    if template := _read_templates(folder, settings.get("chat_template")):
        settings["chat_template"] = template
    return settings


def _read_templates(folder: Path, inline: Any) -> Any:
    """One template, or a list of named ones. Files come before those in tokenizer_config.json."""
    files = {"default": folder / TEMPLATE}
    files |= {file.stem: file for file in sorted(folder.glob(MORE_TEMPLATES))}
    named = {}
    for name, file in files.items():
        if file.is_file():
            try:
                named[name] = file.read_text(encoding="utf-8-sig")
            except UnicodeDecodeError:
                raise UserError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    if list(named) == ["default"]:
        return named["default"]
    if not named and not isinstance(inline, dict):
        return inline
    return [{"name": name, "template": template} for name, template in (named or inline).items()]


def _batch_defaults(definition: str) -> dict[str, Any]:
    """tokenizer.json's own truncation and padding are never switched on, but they give some settings a default."""
    described = json.loads(definition)
    defaults = {}
    if (described.get("truncation") or {}).get("direction") == "Left":
        defaults["truncation_side"] = "left"
    if described.get("padding"):
        defaults["pad_token"] = described["padding"]["pad_token"]
        if described["padding"]["direction"] == "Left":
            defaults["padding_side"] = "left"
    return defaults


def _refuse_unsupported(folder: Path, settings: dict[str, Any], model: dict[str, Any], definition: str) -> None:
    refused = ["fast_tokenizer_files"]
    if model.get("model_type") == "mistral" and "{Lu}" not in definition:  # the mended rule tells capitals apart
        refused.append("fix_mistral_regex")
    for key in refused:
        if settings.get(key):
            raise UserError(f"The setting {key} in {folder / CONFIG} is not supported: it would change the tokens.")


def _defaults(name: str, backend: Backend) -> dict[str, Any]:
    """A class's special tokens, of those that the vocabulary has."""
    tokens = CLASSES[name].tokens
    return {role: text for role, text in tokens.items() if text is None or backend.token_to_id(text) is not None}


def _token(entry: Any, key: str, file: Path, **fixed: bool) -> AddedToken:
    flags = {}
    if isinstance(entry, dict):
        flags = {flag: checked(entry[flag], bool, f"{key}.{flag}", file) for flag in TOKEN_FLAGS if flag in entry}
    return AddedToken(checked(token_text(entry), str, key, file), **flags | fixed)


def _named_tokens(folder: Path, settings: dict[str, Any]) -> list[AddedToken]:
    """The tokens that the settings call special."""
    file = folder / CONFIG
    entries = [(role, settings[role]) for role in ROLES if settings.get(role) is not None]
    for key, value in settings.items():
        if key.endswith("_token") and key not in ROLES and isinstance(value, str):
            entries.append((key, value))
    for key in TOKEN_LISTS:
        listed = settings.get(key) or []
        listed = list(listed.values()) if isinstance(listed, dict) else checked(listed, list, key, file)
        entries += [(key, entry) for entry in listed]
    return [_token(entry, key, file, special=True) for key, entry in entries]


def _listed_tokens(folder: Path, settings: dict[str, Any], backend: Backend) -> list[AddedToken]:
    """The added tokens of the side files that tokenizer.json lacks or has otherwise, in the order of their ids."""
    present = backend.get_added_tokens_decoder()
    listed = {}
    if "added_tokens_decoder" in settings:
        key, file = "added_tokens_decoder", folder / CONFIG
        for number, entry in (optional(settings, key, dict, file) or {}).items():
            if not number.isdecimal():
                raise UserError(f"{key} in {file} must have ids as its keys. One is {number!r}.")
            listed[int(number)] = _token(entry, key, file)
    else:
        special = {token.content for token in _named_tokens(folder, settings)}
        for text, number in read_optional(folder / ADDED).items():
            if checked(number, int, text, folder / ADDED) not in present:
                listed[number] = AddedToken(text, special=text in special, normalized=text not in special)
    have = {repr(token) for token in present.values()}
    return [listed[number] for number in sorted(listed) if repr(listed[number]) not in have]


def _add_tokens(backend: Backend, tokens: list[AddedToken], rows: int | None) -> bool:
    """Add tokens, and say whether any was. A new special token is left out if the model has no row for it."""
    changed = False
    for token in tokens:
        is_new = backend.token_to_id(token.content) is None
        if is_new and token.special and rows is not None and backend.get_vocab_size() >= rows:
            continue
        backend.add_tokens([token])
        changed = True
    return changed


def write_tokenizer_folder(folder: Path, tokenizer: Tokenizer, model_type: str, max_len: int | None) -> None:
    """Files from which transformers builds this tokenizer. `max_len` replaces the limit of another model."""
    backend = tokenizer.backend
    settings = _plain_settings(tokenizer)
    if settings and "tokenizer_class" not in settings:
        candidates = [USUAL_CLASS.get(model_type, PLAIN), *GENERAL]
        faithful = (name for name in candidates if name in CLASSES and CLASSES[name].reproduces(backend, settings))
        settings["tokenizer_class"] = next(faithful, PLAIN)
    settings.setdefault("tokenizer_class", PLAIN)

    own = class_used(None, settings)
    names_none = not any(role in settings for role in ROLES)
    if own in CLASSES and CLASSES[own].fits(backend, settings):
        settings = _defaults(own, backend) | settings
        if own == "BertTokenizer":
            settings.setdefault("model_input_names", ["input_ids", "token_type_ids", "attention_mask"])
    for role in USUAL_NAMES if names_none else ["eos_token"]:
        if text := tokenizer.role(role):
            settings.setdefault(role, text)

    used = class_used(model_type, settings)
    if used in CLASSES and CLASSES[used].reproduces(backend, settings):
        settings = dict.fromkeys(CLASSES[used].tokens) | settings  # or the class would add its own
    elif used != PLAIN:
        settings["tokenizer_class"] = PLAIN
        if class_used(model_type, settings) != PLAIN:
            settings["auto_map"] = {"AutoTokenizer": [None, "tokenization_plain.PlainTokenizer"]}
            write_text(folder / "tokenization_plain.py", PLAIN_MODULE)
    if max_len is not None:
        settings["model_max_length"] = max_len
    write_text(folder / "tokenizer.json", tokenizer.definition)
    write_json(folder / CONFIG, settings)


def _plain_settings(tokenizer: Tokenizer) -> dict[str, Any]:
    """The settings, with nothing that is ours alone or that could contradict tokenizer.json."""
    settings = {key: value for key, value in tokenizer.settings.items() if key not in ("end_ids", "auto_map")}
    for key, value in settings.items():
        if key in ROLES:
            settings[key] = token_text(value)
        elif key in TOKEN_LISTS and isinstance(value, list):
            settings[key] = [token_text(entry) for entry in value]
    if "added_tokens_decoder" in settings:
        added = sorted(tokenizer.backend.get_added_tokens_decoder().items())
        settings["added_tokens_decoder"] = {str(number): token.__getstate__() for number, token in added}
    return settings
