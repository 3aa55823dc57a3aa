"""What `generate --data` reads: one prompt for each line or record, blank ones included."""

import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from train.data import files
from train.data.corpus import Source
from train.data.notices import Notices
from train.data.records import Reading, checked_text, detect_format, read_records
from train.recipe.of_run import recipe_of_run
from transformer.errors import UserError

NO_FIELD = "\0"


def field_of_run(model: str) -> str | None:
    """The field that the run in the folder `model` was told to read, if it is a run and was told one."""
    run = recipe_of_run(model)
    return None if run is None else run.source_field or run.text_field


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

    def is_there(field: str | None) -> bool:
        try:
            with warnings.catch_warnings(action="ignore"):  # reading the file will give them
                next(read_records(path, kind, field, encoding), None)
        except UserError:
            return False
        return True

    if is_there(NO_FIELD):  # bare strings, which any name would fit
        return None
    # With none of these, reading the file will say what is wrong.
    return next(filter(is_there, (runs_field or "prompt", "prompt", None, "source")), None)
