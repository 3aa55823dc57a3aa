"""PairCorpus: an encoder-decoder's sources and targets, from records or from parallel text files."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from train.data import files
from train.data.chats import prompt_text
from train.data.columns import typed_fields, usual_fields
from train.data.corpus import Corpus
from train.data.documents import COMPLETIONS, INSTRUCTIONS, Document
from train.data.read import Reading, Table
from train.data.tally import tally
from transformer.errors import UserError
from transformer.plurals import counted
from transformer.settings import flag, warn_idle

SIDES = ("source_field", "target_field")
FORMS = (
    "Give records with a source and a target, or two text files with a pair in each line, the sources first: "
    "--data train.en train.de."
)


class PairCorpus(Corpus):
    """A document's prompt is a source, and its text is the target."""

    def __init__(self, patterns: Sequence[str], reading: Reading) -> None:
        if not patterns:
            raise UserError(f"An encoder-decoder model needs pairs, and there is no --data. {FORMS}")
        super().__init__(patterns, reading)
        if not self.is_text:
            raise UserError(f"{self.name} holds tokens, and an encoder-decoder model reads pairs of texts. {FORMS}")
        prose = [table.path for table in self.tables() if table.format == "text"]
        self.parallel = self._match_files(patterns, prose) if prose else []
        if self.parallel:
            self.name = " to ".join(patterns)
            warn_idle({flag(name): "parallel text files have no fields" for name in SIDES if name in reading.given})
        elif "text_field" in reading.given:
            warn_idle({"--text-field": "a pair's fields are named with --source-field and --target-field"})

    def _match_files(self, patterns: Sequence[str], prose: list[Path]) -> list[tuple[Path, Path]]:
        """Only the order of two arguments says which side is which: that of one glob's files would be chance."""
        if len(patterns) != 2:
            raise UserError(f"{files.listed(prose)}: this is plain text, and an encoder-decoder needs pairs. {FORMS}")
        if records := [path for path in self.paths if path not in prose]:
            raise UserError(
                f"{files.listed(prose)} is plain text, and {files.listed(records)} looks like records. If they are "
                "parallel files, with a source or a target in each line, pass --data-format text."
            )
        sources = files.find_files(patterns[:1], self.reading.encoding)
        targets = self.paths[len(sources) :]
        if len(sources) != len(targets):
            raise UserError(
                f"{patterns[0]} names {counted(len(sources), '{} files')} of sources, "
                f"and {patterns[1]} names {len(targets)} of "
                "targets. Give one of each kind for each part of the data."
            )
        return list(zip(sources, targets, strict=True))

    @property
    def leading_paths(self) -> list[Path]:
        """Parallel files are compared by their sources: the targets of two sets may well be alike."""
        return [sources for sources, _ in self.parallel] or self.paths

    def keep(self, leading_paths: list[Path]) -> None:
        self.parallel = [both for both in self.parallel if both[0] in leading_paths]
        self.paths = list(itertools.chain(*self.parallel)) or leading_paths

    @property
    def content_key(self) -> list[Any]:
        return ["pairs", len(self.parallel), *super().content_key]

    def documents(self, has_template: bool = False) -> Iterator[Document]:
        by_file = itertools.starmap(self._lines, self.parallel) if self.parallel else map(_records, self.tables())
        found = False
        with tally() as note:
            for where, source, target in itertools.chain.from_iterable(by_file):
                if source.strip() and target.strip():
                    found = True
                    yield Document(where, [target], source)
                else:
                    note("Skipped {} pairs with an empty source or target", where)
        if not found:
            raise UserError(f"{self.name} holds no pair with both a source and a target.")

    def _lines(self, *paths: Path) -> Iterator[tuple[str, str, str]]:
        for source, target in itertools.zip_longest(*(Table(path, self.reading) for path in paths)):
            if source is None or target is None:
                counts = [sum(1 for _ in Table(path, self.reading)) for path in paths]
                raise UserError(
                    f"{paths[0]} has {counted(counts[0], '{} lines')} and {paths[1]} has {counts[1]:,}. "
                    "Parallel files must be of "
                    "equal length, with each target in the same line as its source."
                )
            yield source.where, source.fields["text"], target.fields["text"]


def _records(table: Table) -> Iterator[tuple[str, str, str]]:
    if not table.sample:
        return
    if table.sample[0].is_bare:
        raise UserError(f"{table.sample[0].where}: this is a single value, and not a pair. {FORMS}")
    source, target = (typed_fields(table, setting) for setting in SIDES)
    options = [[*(source or [first]), *(target or [second])] for first, second in (("source", "target"), COMPLETIONS)]
    names = usual_fields(table, options if source or target else [*options, *INSTRUCTIONS])
    if not names:
        missing = next(name for name in options[0] if table.find(name) is None)
        raise UserError(
            f"{table.path}: there is no field {missing!r}. Choose with --source-field and --target-field from: "
            f"{table.listing}."
        )
    if names[0] == names[1]:
        raise UserError(f"The source and the target are both the field {names[0]!r}. Name two.")
    for record in table:
        yield record.where, record.text(names[0]) if source else prompt_text(record, names[0]), record.text(names[1])
