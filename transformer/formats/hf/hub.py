"""From a Hub name to a local folder."""

import contextlib
import re
from pathlib import Path

from transformer.errors import UserError

TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"]
SETTINGS_FILES = [
    "config.json",
    "generation_config.json",
    "modules.json",
    "sentence_bert_config.json",
    "*_Pooling/config.json",
]
WEIGHT_FILES = ["model.safetensors", "model.safetensors.index.json", "model-*.safetensors"]


def download(name: str, patterns: list[str], revision: str | None = None) -> Path:
    """The Hub's files that match, or with no network those that were downloaded before."""
    import huggingface_hub as hub
    from huggingface_hub import errors

    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) or ("/" in name and Path(name).parent.is_dir()):
        raise UserError(f"{name} does not exist. Give a run folder, a model's folder or a Hub name.")
    try:
        with contextlib.ExitStack() as quiet:
            if hub.try_to_load_from_cache(name, patterns[0]) and not hub.utils.are_progress_bars_disabled():
                hub.utils.disable_progress_bars()  # they would count files that are already here
                quiet.callback(hub.utils.enable_progress_bars)
            return Path(hub.snapshot_download(name, allow_patterns=patterns, revision=revision))
    except errors.GatedRepoError:
        raise UserError(f"{name} is gated. Accept its licence on the Hub, then run `hf auth login`.") from None
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError, errors.HFValidationError) as error:
        response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        if isinstance(error, errors.HFValidationError) or getattr(response, "status_code", 0) in (401, 403, 404):
            raise UserError(
                f"{name} is not a folder here, and the Hub has no such model that you may read. "
                "Check the spelling, or run `hf auth login` for a private one."
            ) from None
        failure: Exception = error
    except Exception as error:  # the HTTP client's own errors, which differ between versions of the hub
        if isinstance(error, OSError) and error.errno:
            raise
        failure = error
    raise UserError(
        f"{name} is not a folder here, is not downloaded, and the Hub cannot be reached "
        f"({type(failure).__name__}). Check the network and HF_HUB_OFFLINE, or give a local folder."
    )
