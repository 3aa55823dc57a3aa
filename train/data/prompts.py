"""What `generate --data` reads: one prompt for each line or record, blank ones included."""

import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from train.data import files
from train.data.corpus import Source
from train.data.notices import Notices
from train.data.records import Reading, checked_text, detect_format, read_records
from train.recipe.file import read_recipe
from transformer.errors import UserError
from transformer.storage.files import local_path
from transformer.storage.run_folder import RunFolder


def field_of_run(model: str) -> str | None:
    """The field that the run in the folder `model` was told to read, if it is a run and was told one."""
    folder = RunFolder(local_path(model))
    if not (folder.exists and folder.recipe.is_file()):
        return None
    with warnings.catch_warnings(action="ignore"):
        run = read_recipe(folder.recipe)
    return run.source_field or run.text_field


def read_prompts(patterns: Sequence[str], reading: Reading, runs_field: str | None = None) -> list[str]:
    """Where `reading` names no field, `runs_field` is tried first."""
    source = Source(patterns, reading)
    if not source.is_text:
        raise UserError(f"{source.name} holds tokens, and this command needs text. Give the files they were made from.")
    with Notices().gathered():
        prompts = [prompt for path in source.paths for prompt in _prompts(path, reading, runs_field)]
    if not any(prompt.strip() for prompt in prompts):
        raise UserError(f"{source.name} holds no text: it is empty, or its text field is.")
    return prompts


def _prompts(path: Path, reading: Reading, runs_field: str | None) -> Iterator[str]:
    kind = detect_format(path, reading)
    if kind == "text":
        yield from files.read_aligned_lines(path, reading.encoding)
        return
    field = reading.text_field or _field(path, kind, reading.encoding, runs_field)
    for place, values in read_records(path, kind, field, reading.encoding):
        yield checked_text(values[0], path, place)


def _field(path: Path, kind: str, encoding: str | None, runs_field: str | None) -> str | None:
    """None is the usual text field. "source" comes after it, since it often says where a text is from."""
    for field in dict.fromkeys((runs_field or "prompt", "prompt", None, "source")):
        try:
            with warnings.catch_warnings(record=True, action="always") as notices:
                for _ in read_records(path, kind, field, encoding):
                    pass
        except UserError:
            continue
        is_ignored = any("has no effect" in str(notice.message) for notice in notices)  # bare strings have no fields
        if not is_ignored:
            return field
    return None  # reading the file will say what is wrong
