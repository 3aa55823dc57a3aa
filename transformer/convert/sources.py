"""From whatever names a model to its Config, its tokenizer and a way to read its weights."""

import os
import tempfile
import weakref
from pathlib import Path

from jax.sharding import Mesh

from transformer.convert.hf import hub, peft
from transformer.convert.hf.folder import ADAPTER, download_hf, open_hf, save_hf
from transformer.convert.hf.keys import optional
from transformer.convert.hf.peft_tensors import WEIGHTS
from transformer.errors import UserError
from transformer.parts import Params
from transformer.storage import stored
from transformer.storage.bucket import in_bucket
from transformer.storage.copies import local_model
from transformer.storage.files import any_path


def open_model(
    source: str | os.PathLike[str],
    step: int | str = "latest",
    parts: stored.Parts = (),
    revision: str | None = None,
    ema: bool = False,
) -> stored.Opened:
    """Check a model and read all but its weights."""
    path = any_path(source)
    if ema and not stored.is_stored(path):
        raise stored.no_ema(source)
    if not path.exists():
        if in_bucket(path):
            raise UserError(f"{path} does not exist.")
        _require_latest(source, step)
        return _open_folder(_download(str(source), revision))
    if revision is not None:
        raise UserError(
            f"{source} is a local directory, so it has no revision {revision!r}. Only Hub models have them."
        )
    if stored.is_stored(path):
        return stored.open_stored(path, step, parts, ema)
    _require_latest(source, step)
    return _open_folder(path)


def _download(name: str, revision: str | None) -> Path:
    folder = download_hf(name, revision)
    if (folder / ADAPTER).exists() and not (folder / WEIGHTS).exists():
        peft.read_adapter_config(folder)
        hub.download(name, [WEIGHTS], revision=folder.name)
    return folder


def _open_folder(folder: Path, above: tuple[Path, ...] = ()) -> stored.Opened:
    """A Hugging Face model, or a PEFT adapter. `above` holds the adapters that this folder is the base of."""
    if in_bucket(folder) and not any((folder / name).exists() for name in ("config.json", ADAPTER)):
        raise UserError(f"{folder} is not a run directory, a saved model or a model directory with a config.json.")
    folder = local_model(folder)
    if not (folder / ADAPTER).exists():
        return open_hf(folder)
    if folder.resolve() in above:
        raise UserError(f"{folder} is its own base model. Correct {peft.BASE} in its {ADAPTER}.")
    record = peft.read_adapter_config(folder)
    name = record[peft.BASE]
    try:
        base = _find_base(folder, name, optional(record, "revision", str, folder / ADAPTER))
        is_ours = stored.is_stored(base)
        opened = stored.open_stored(base, "latest", ()) if is_ours else _open_folder(base, (*above, folder.resolve()))
    except UserError as error:
        raise UserError(
            f"{folder} adapts {name}, which cannot be read. {error} If it has moved, correct {peft.BASE} in {ADAPTER}."
        ) from None
    if is_ours or (base / ADAPTER).exists():
        return _adapt_export(folder, record, opened)
    return peft.open_adapter(folder, record, local_model(base))


def _find_base(adapter: Path, name: str, revision: str | None) -> Path:
    """As for PEFT, a relative path starts from the current folder. Failing that, it starts from the adapter's."""
    for path in (any_path(name), adapter / name):
        if path.is_dir():
            return path
    return _download(name, revision)


def _adapt_export(folder: Path, record: dict[str, object], base: stored.Opened) -> stored.Opened:
    """An adapter names Hugging Face's tensors, so a base in another form is exported first."""
    scratch = tempfile.TemporaryDirectory(prefix="transformer-base-")
    config, tokenizer, details, read_base = base
    save_hf(Path(scratch.name), read_base("float32", None), config, tokenizer, details)
    config, tokenizer, details, read_merged = peft.open_adapter(folder, record, Path(scratch.name))

    def read(dtype: str, mesh: Mesh | None, int8: bool = False) -> Params:
        return read_merged(dtype, mesh, int8)

    weakref.finalize(read, scratch.cleanup)
    return config, tokenizer, details, read


def _require_latest(source: str | os.PathLike[str], step: int | str) -> None:
    if step != "latest":
        raise UserError(f"{source} is not a run directory, so it has no step {step!r}. Leave out the step.")
