"""How `eval` and `embed` read files for a run: as the run read its own, unless a flag says otherwise."""

import dataclasses
import warnings
from collections.abc import Collection, Sequence
from pathlib import Path

from train.data.fields import PairFields
from train.data.files import TOKEN_SUFFIXES, find_files, suffix
from train.data.pairs import PairSource, note_idle_fields
from train.data.records import Reading, detect_format, read_documents
from train.data.shards import is_prepared
from train.recipe.of_run import recipe_of_run
from train.recipe.schema import Recipe
from transformer.errors import UserError
from transformer.storage.files import any_path


def _text_files(patterns: Sequence[str], encoding: str | None) -> list[Path]:
    """Those that can be found. Reading the data reports the others."""
    found = []
    for pattern in patterns:
        if is_prepared(any_path(pattern)):
            continue
        try:
            found += find_files([pattern], encoding)
        except UserError:
            continue
    return [path.resolve() for path in found if suffix(path) not in TOKEN_SUFFIXES]


def _has_field(path: Path, reading: Reading) -> bool:
    try:
        return detect_format(path, reading) != "text" and any(read_documents([path], reading))
    except UserError:
        return False


def _choices(run: Recipe, patterns: Sequence[str], reading: Reading, typed: Collection[str]) -> Reading:
    def with_runs(reading: Reading, *names: str) -> Reading:
        return dataclasses.replace(reading, **{name: getattr(run, name) for name in names if name not in typed})

    paths = _text_files(patterns, reading.encoding or run.encoding)
    if not paths:
        return reading
    reading = with_runs(reading, "parse_special")
    # Another file may be saved otherwise, and a wrong encoding would garble it without an error.
    if set(paths) <= set(_text_files([*run.data, *run.val_data], run.encoding)):
        reading = with_runs(reading, "encoding", "data_format")
    with_field = with_runs(reading, "text_field")
    if with_field != reading and any(_has_field(path, with_field) for path in paths):
        return with_field
    return reading


def _note_other_field(run: Recipe, patterns: Sequence[str], chosen: Reading) -> None:
    if run.text_field is None or chosen.text_field is not None:
        return
    with warnings.catch_warnings(action="ignore"):
        has_records = any(_has_field(path, chosen) for path in _text_files(patterns, chosen.encoding))
    if has_records:
        warnings.warn(
            f"The run read the field {run.text_field!r}. This data has none, so another is read.", stacklevel=3
        )


def pairs_for(model: str, patterns: Sequence[str], reading: Reading, typed: PairFields) -> PairSource:
    """The pairs in these files. A field that is not `typed` is that of the run in the folder `model`."""
    run = recipe_of_run(model) or Recipe()
    fields = PairFields(typed.source or run.source_field, typed.target or run.target_field)
    pairs = PairSource(patterns, reading, fields)
    note_idle_fields([pairs], reading, typed)
    taken = [f"{flag} {name}" for flag, name in fields.flags.items() if flag not in typed.flags]
    if taken and not pairs.parallel:
        warnings.warn(f"The data is read as the run read its own, with {' '.join(taken)}.", stacklevel=2)
    return pairs


def reading_for(model: str, patterns: Sequence[str], reading: Reading, typed: Collection[str]) -> Reading:
    """`reading`, with the choices of the run in the folder `model` that suit these files and are not `typed`."""
    run = recipe_of_run(model)
    if run is None:
        return reading
    with warnings.catch_warnings(action="ignore"):  # scoring reads the files again, and gives their notices
        chosen = _choices(run, patterns, reading, typed)
    _note_other_field(run, patterns, chosen)
    taken = {name: value for name, value in vars(chosen).items() if value != getattr(reading, name)}
    if taken:
        flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in taken.items())
        warnings.warn(f"The data is read as the run read its own, with {flags}.", stacklevel=2)
    return dataclasses.replace(chosen, inherited=frozenset(taken))
