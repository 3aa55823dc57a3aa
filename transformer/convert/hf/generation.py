"""A folder's generation settings. Its end tokens always apply, and the rest by default. An export keeps them all."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformer.config import Config
from transformer.convert.hf.keys import checked
from transformer.errors import UserError
from transformer.inference.options import SEARCH, Options
from transformer.storage.files import read_json
from transformer.storage.stored import TRAINED

GENERATION = "generation_config.json"
TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
# Settings that change which tokens transformers picks, each with the value at which it does nothing.
SAMPLING = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}
SUPPORTED = {
    **dict.fromkeys(("num_beams", "repetition_penalty"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "min_length", "min_new_tokens"), 0),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id"), None),
}
UNSUPPORTED = {
    **dict.fromkeys(("encoder_repetition_penalty", "typical_p", "guidance_scale", "num_beam_groups"), 1),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "renormalize_logits", "token_healing"), 0),
    **dict.fromkeys(("top_h", "epsilon_cutoff", "eta_cutoff", "penalty_alpha"), 0),
    **dict.fromkeys(("bad_words_ids", "force_words_ids", "suppress_tokens", "begin_suppress_tokens"), None),
    **dict.fromkeys(("sequence_bias", "stop_strings"), None),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config", "dola_layers"), None),
}
# The field of Options that each key sets.
OPTIONS = {key: key for key in (*SAMPLING, *SUPPORTED, *SEARCH, "max_length", "max_new_tokens")}
OPTIONS |= {"num_beams": "beams", "forced_bos_token_id": "first_tokens", "forced_eos_token_id": "last_token"}
USUAL_TOP_K = 50  # what transformers samples with, if a folder does not say
# Before generation_config.json, these stood in config.json.
GENERATION_KEYS = (*OPTIONS, *UNSUPPORTED, "do_sample")


def read_generation(folder: Path, model: Mapping[str, Any]) -> dict[str, Any]:
    if (folder / GENERATION).exists():
        declared = {"bos_token_id": None, "pad_token_id": None} | read_json(folder / GENERATION)
        return {key: declared[key] for key in declared if key not in ("_from_model_config", "transformers_version")}
    return {key: model[key] for key in (*TOKEN_IDS, *GENERATION_KEYS) if model.get(key) is not None}


def end_ids(value: Any, source: Path | str) -> list[int]:
    """An eos_token_id, which is one id, a list or null."""
    if value is None:
        return []
    ends = value if isinstance(value, list) else [value]
    return [checked(end, int, "eos_token_id", source) for end in ends]


def follows_folder(details: Mapping[str, Any], config: Config) -> bool:
    """Whether a model generates as transformers would, unless told otherwise. Our own language models sample."""
    return config.encoder_layers > 0 or (_is_imported(details) and not details.get(TRAINED))


def _is_imported(details: Mapping[str, Any]) -> bool:
    return "family" in details or "generation" in details


def with_folder_settings(options: Options, details: Mapping[str, Any], config: Config) -> Options:
    """`options`, and for what they leave open, the settings with which transformers would generate."""
    if not _is_imported(details) and not config.encoder_layers:
        raise UserError(f"This model did not come from a directory with a {GENERATION}, so it has no settings to use.")
    declared = {key: value for key, value in details.get("generation", {}).items() if value is not None}
    theirs = {name: declared[key] for key, name in OPTIONS.items() if key in declared}
    if "first_tokens" in theirs:
        theirs["first_tokens"] = [theirs["first_tokens"]]
    if isinstance(theirs.get("last_token"), list):  # transformers takes the lowest
        theirs["last_token"] = min(theirs["last_token"], default=None)

    given = options.given()
    if "beams" not in given and given.keys() & SAMPLING.keys() and given.get("temperature") != 0:
        theirs.pop("beams", None)  # a search draws nothing
    replaced = set()
    if "max_new_tokens" in given | theirs:
        replaced.add("max_length")
    if "min_new_tokens" in given | theirs:
        replaced.add("min_length")
    if not config.encoder_layers:
        replaced.add("first_tokens")
    if given.get("beams", theirs.get("beams", 1)) == 1:
        replaced.update(SEARCH)
    if declared.get("do_sample") and not options.has_beams:
        if theirs.get("beams", 1) > 1 and not given.keys() & {"beams", "temperature"}:
            raise UserError(
                f"The model's {GENERATION} asks for sampling with beams, which is not supported. "
                "Pass beams=1 (--beams 1) to sample, or more to search."
            )
        theirs.setdefault("top_k", USUAL_TOP_K)
    else:
        theirs = {name: value for name, value in theirs.items() if name not in SAMPLING}
        if not given.keys() & SAMPLING.keys():
            theirs["temperature"] = 0
    return Options(**{name: value for name, value in theirs.items() if name not in replaced} | given)


def notice_unapplied(details: Mapping[str, Any], config: Config, options: Options, uses_folder: bool) -> None:
    """Name the model's generation settings that a call leaves out. A caller's own setting replaces the model's."""
    declared, given = details.get("generation", {}), options.given()

    def active(neutral: Mapping[str, Any]) -> str:
        keys = [key for key in neutral if declared.get(key) not in (None, [], neutral[key])]
        return ", ".join(f"{key}={declared[key]!r}" for key in keys if OPTIONS.get(key) not in given)

    # Without an encoder, transformers forces that token only after a prompt of one token.
    lacking = UNSUPPORTED if config.encoder_layers else UNSUPPORTED | {"forced_bos_token_id": None}
    if listed := active(lacking):
        warnings.warn(f"The model's {GENERATION} sets {listed}, which is not applied here.", stacklevel=4)
    if uses_folder:
        return
    advice = "Pass folder_settings=True (--folder-settings) to generate as it does."
    supported = {key: neutral for key, neutral in SUPPORTED.items() if key not in lacking}
    searches = options.has_beams or (declared.get("num_beams") or 1) > 1
    if listed := active(supported | {"length_penalty": 1, "early_stopping": False} if searches else supported):
        warnings.warn(f"The model's {GENERATION} sets {listed}, which is not applied here. {advice}", stacklevel=4)
    is_default = (options.temperature, options.top_k, options.top_p, options.has_beams) == (1, None, None, False)
    if is_default and declared.get("do_sample") and (listed := active(SAMPLING)):
        warnings.warn(f"The model's {GENERATION} suggests {listed}. {advice}", stacklevel=4)
