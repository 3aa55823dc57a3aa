"""From whatever names a model to its Config, its tokenizer and a way to read its weights."""

import os

from transformer.convert.hf.folder import download_hf, open_hf
from transformer.errors import UserError
from transformer.storage import stored
from transformer.storage.files import local_path


def open_model(
    source: str | os.PathLike[str], step: int | str = "latest", parts: stored.Parts = (), revision: str | None = None
) -> stored.Opened:
    """Check a model and read all but its weights."""
    path = local_path(source)
    if not path.exists():
        _require_latest(source, step)
        return open_hf(download_hf(str(source), revision))
    if revision is not None:
        raise UserError(f"{source} is a folder here, so it has no revision {revision!r}. Only Hub models have them.")
    if stored.is_stored(path):
        return stored.open_stored(path, step, parts)
    _require_latest(source, step)
    return open_hf(path)


def _require_latest(source: str | os.PathLike[str], step: int | str) -> None:
    if step != "latest":
        raise UserError(f"{source} is not a run folder, so it has no step {step!r}. Only run folders have steps.")
