"""From a Hub name to a local folder."""

import contextlib
import re
import warnings
from pathlib import Path

from transformer.errors import UserError


def download(name: str, patterns: list[str], revision: str | None = None, partial: bool = False) -> Path:
    """The Hub's files that match, or with no network those that were downloaded before.

    With `partial`, a download that lacks some of them and cannot be completed is used, with a notice.
    """
    import huggingface_hub as hub
    from huggingface_hub import errors

    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) or ("/" in name and Path(name).parent.is_dir()):
        raise UserError(f"{name} does not exist. Give a run directory, a model directory or a Hub name.")
    if not isinstance(revision, str | None) or revision == "":
        raise UserError(f"revision must name a branch, a tag or a commit, got {revision!r}.")
    wanted = name if revision is None else f"{name} (revision {revision})"
    try:
        with contextlib.ExitStack() as quiet:
            cached = hub.try_to_load_from_cache(name, patterns[0], revision=revision)
            if cached and not hub.utils.are_progress_bars_disabled():
                hub.utils.disable_progress_bars()  # they would count files that are already here
                quiet.callback(hub.utils.enable_progress_bars)
            return Path(hub.snapshot_download(name, allow_patterns=patterns, revision=revision))
    except errors.GatedRepoError:
        raise UserError(f"{name} is gated. Accept its licence on the Hub, then run `hf auth login`.") from None
    except errors.RevisionNotFoundError:
        raise UserError(f"{name} has no revision {revision!r}. Give one of its branches, tags or commits.") from None
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError, errors.HFValidationError) as error:
        if partial and (snapshot := getattr(error, "snapshot_path", None)):
            warnings.warn(f"Going on without some settings of {name}. {error}", stacklevel=2)
            return Path(snapshot)
        response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        if isinstance(error, errors.HFValidationError) or getattr(response, "status_code", 0) in (401, 403, 404):
            raise UserError(
                f"{wanted} is not a local directory, and the Hub has no such model that you may read. "
                "Check the spelling, or run `hf auth login` for a private one."
            ) from None
        failure: Exception = error
    except Exception as error:  # the HTTP client's own errors, which differ between versions of the hub
        if isinstance(error, OSError) and error.errno:
            raise
        failure = error
    raise UserError(
        f"{wanted} is not a local directory, is not downloaded, and the Hub cannot be reached "
        f"({type(failure).__name__}). Check the network and HF_HUB_OFFLINE, or give a local directory."
    )
