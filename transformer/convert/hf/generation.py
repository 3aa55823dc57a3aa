"""A folder's generation settings. Its end tokens are applied; the rest is kept for an export, with a notice."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformer.convert.hf.keys import checked
from transformer.storage.files import read_json

GENERATION = "generation_config.json"
TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
# Settings that change which tokens transformers picks, each with the value at which it does nothing.
SAMPLING = {"temperature": 1, "top_k": 0, "top_p": 1}
UNAPPLIED = {
    **dict.fromkeys(("repetition_penalty", "encoder_repetition_penalty", "typical_p", "guidance_scale"), 1),
    **dict.fromkeys(("num_beams", "num_beam_groups"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "min_length", "min_new_tokens"), 0),
    **dict.fromkeys(("min_p", "top_h", "epsilon_cutoff", "eta_cutoff", "penalty_alpha", "token_healing"), 0),
    **dict.fromkeys(("bad_words_ids", "force_words_ids", "suppress_tokens", "begin_suppress_tokens"), None),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "sequence_bias", "stop_strings"), None),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config", "dola_layers"), None),
}
# Before generation_config.json, these stood in config.json.
GENERATION_KEYS = (*SAMPLING, *UNAPPLIED, "do_sample", "max_length", "max_new_tokens", "length_penalty")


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


def notice_unapplied(details: Mapping[str, Any], temperature: float, top_k: int | None, top_p: float | None) -> None:
    """Name the model's generation settings that a call leaves out. A caller's own sampling replaces the model's."""
    declared = details.get("generation", {})

    def active(neutral: Mapping[str, Any]) -> str:
        keys = [key for key in neutral if declared.get(key) not in (None, [], neutral[key])]
        return ", ".join(f"{key}={declared[key]!r}" for key in keys)

    if listed := active(UNAPPLIED):
        warnings.warn(f"The model's {GENERATION} sets {listed}, which is not applied here.", stacklevel=4)
    is_default = (temperature, top_k, top_p) == (1, None, None)
    if is_default and declared.get("do_sample") and (listed := active(SAMPLING)):
        warnings.warn(f"The model's {GENERATION} suggests {listed}. Pass that to sample as it does.", stacklevel=4)
