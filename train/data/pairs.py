"""Sources and their targets, from records or from parallel text files."""

import contextlib
import functools
import itertools
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from train.data import files
from train.data.corpus import Source
from train.data.fields import PairFields
from train.data.overlap import keep_apart
from train.data.records import (
    Document,
    Reading,
    checked_text,
    detect_format,
    note_idle_choices,
    read_records,
    reading_of,
)
from train.recipe.schema import Recipe
from transformer.errors import UserError
from transformer.settings import warn_idle

FORMS = (
    "Give records with a source and a target, or two text files with a pair in each line, the sources first: "
    "--data train.en train.de."
)


class PairSource(Source):
    """One `--data` argument of an encoder-decoder. A document's prompt is a source, and its text the target."""

    def __init__(self, patterns: Sequence[str], reading: Reading, fields: PairFields) -> None:
        if not patterns:
            raise UserError(f"An encoder-decoder model needs pairs, and there is no --data. {FORMS}")
        super().__init__(patterns, reading, quiet=True)
        if not self.is_text:
            raise UserError(f"{self.name} holds tokens, and an encoder-decoder model reads pairs of texts. {FORMS}")
        if len(set(fields.options[0])) == 1:
            raise UserError(f"The source and the target are both the field {fields.options[0][0]!r}. Name two.")
        self.fields = fields
        with warnings.catch_warnings(action="ignore"):  # reading the files will give them
            prose = [path for path in self.paths if detect_format(path, reading, fields) == "text"]
        self.parallel = self._match_files(patterns, prose) if prose else []
        if self.parallel:
            self.name = " to ".join(patterns)

    def _match_files(self, patterns: Sequence[str], prose: list[Path]) -> list[tuple[Path, Path]]:
        """Only the order of two arguments says which side is which: that of one glob's files would be chance."""
        if len(patterns) == 2 and len(prose) < len(self.paths):
            records = files.listed([path for path in self.paths if path not in prose])
            raise UserError(
                f"{files.listed(prose)} is plain text, and {records} looks like records. If they are parallel files, "
                "with a source or a target in each line, pass --data-format text."
            )
        if len(patterns) != 2:
            raise UserError(f"{files.listed(prose)}: this is plain text, and an encoder-decoder needs pairs. {FORMS}")
        with warnings.catch_warnings(action="ignore"):  # they have been given
            sources, targets = (files.find_files([pattern], self.reading.encoding) for pattern in patterns)
        if len(sources) != len(targets):
            raise UserError(
                f"{patterns[0]} names {len(sources)} files of sources, and {patterns[1]} names {len(targets)} of "
                "targets. Give one of each kind for each part of the data."
            )
        return list(zip(sources, targets, strict=True))

    @functools.cached_property
    def key(self) -> list[Any]:
        return ["pairs", self.fields, len(self.parallel), *super().key]

    def documents(self) -> Iterator[Document]:
        found = False
        for path, pairs in self._by_file():
            blank = 0
            for source, target in pairs:
                if source.strip() and target.strip():
                    found = True
                    yield Document(path, [target], source)
                else:
                    blank += 1
            if blank:
                warnings.warn(f"Skipped {blank:,} pairs with an empty source or target in {path}.", stacklevel=2)
        if not found:
            raise UserError(f"{self.name} holds no pair with both a source and a target.")

    def _by_file(self) -> Iterator[tuple[Path, Iterator[tuple[str, str]]]]:
        if self.parallel:
            return ((sources, _lines(sources, targets, self.reading.encoding)) for sources, targets in self.parallel)
        return ((path, self._records(path)) for path in self.paths)

    def _records(self, path: Path) -> Iterator[tuple[str, str]]:
        kind = detect_format(path, self.reading, self.fields)
        for place, values in read_records(path, kind, self.fields, self.reading.encoding):
            if values == [None]:  # an empty record
                yield "", ""
                continue
            if len(values) != 2:
                raise UserError(f"{path}, {place}: this is a single value, and not a pair. {FORMS}")
            source, target = (
                checked_text(value, path, place, "See --source-field and --target-field") for value in values
            )
            yield source, target


def _lines(sources: Path, targets: Path, encoding: str | None) -> Iterator[tuple[str, str]]:
    lines = [files.read_aligned_lines(path, encoding) for path in (sources, targets)]
    for source, target in itertools.zip_longest(*lines):
        if source is None or target is None:
            counts = [sum(1 for _ in files.read_aligned_lines(path, encoding)) for path in (sources, targets)]
            raise UserError(
                f"{sources} has {counts[0]:,} lines and {targets} has {counts[1]:,}. Parallel files must be of equal "
                "length, with each target in the same line as its source."
            )
        yield source, target


def fields_in(recipe: Recipe) -> PairFields:
    return PairFields(recipe.source_field, recipe.target_field)


def open_recipe_pairs(recipe: Recipe) -> list[PairSource]:
    """The training pairs, and then the validation pairs if there are any."""
    reading, fields = reading_of(recipe), fields_in(recipe)
    sources = [PairSource(recipe.data, reading, fields)]
    if recipe.val_data:
        sources.append(PairSource(recipe.val_data, reading, fields))
        _keep_apart(*sources)
    note_idle_fields(sources, reading, fields)
    note_idle_choices(reading.without("text_field"), [path for source in sources for path in source.paths])
    return sources


def note_idle_fields(sources: Sequence[PairSource], reading: Reading, fields: PairFields) -> None:
    if "text_field" in reading.given():
        warn_idle({"--text-field": "a pair's fields are named with --source-field and --target-field"})
    if all(source.parallel for source in sources):
        warn_idle(dict.fromkeys(fields.flags, "parallel text files have no fields"))


def first_source(recipe: Recipe) -> list[str]:
    """A source from the data, as a suggestion for a prompt."""
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(UserError, OSError):
        data = PairSource(recipe.val_data or recipe.data, reading_of(recipe), fields_in(recipe))
        return [(next(data.documents()).prompt or "")[:200]]
    return []


def _keep_apart(train: PairSource, val: PairSource) -> None:
    """Parallel files leave together, and by their sources: the targets of two sets may well be alike."""
    firsts = [[sources for sources, _ in each.parallel] or each.paths for each in (train, val)]
    for each, kept in zip((train, val), keep_apart(firsts[0], firsts[1], train.reading.encoding), strict=True):
        each.parallel = [both for both in each.parallel if both[0] in kept]
        each.paths = list(itertools.chain(*each.parallel)) or kept
