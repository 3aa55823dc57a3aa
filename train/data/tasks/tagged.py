"""Sentences with a tag for each word."""

import dataclasses
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from train.data import files
from train.data.corpus import Source
from train.data.fields import plain
from train.data.records import Reading
from train.data.tasks import columns
from train.data.tasks.conll import TAGS, WORDS, looks_like_conll, read_conll
from train.data.tasks.labelled import label_text
from train.data.tasks.names import Placed, distinct_names, folded, match_names
from train.data.tasks.rows import Row, format_of, read_rows, structure, text_paths
from transformer.errors import UserError

SENTENCES = ("tokens", "words", "text", "sentence")


@dataclass(frozen=True)
class Tagged:
    words: tuple[str, ...]
    tags: tuple[str, ...]
    where: str
    fields: dict[str, Any]
    lines: tuple[str, ...] = ()  # where each word is, if each has a line of its own

    def placed(self) -> Iterator[Placed]:
        return zip(self.tags, self.lines or [self.where] * len(self.tags), strict=True)


def read_tagged(source: Source, label_field: str | None = None, *, with_tags: bool = True) -> list[Tagged]:
    with source.notices.gathered():
        paths = text_paths(source)
        examples = [each for path in paths for each in _read(path, source.reading, label_field, with_tags)]
    if not examples:
        raise UserError(f"{source.name} holds no tagged words.")
    return [dataclasses.replace(example, tags=_with_beginnings(example.tags)) for example in examples]


def _with_beginnings(tags: tuple[str, ...]) -> tuple[str, ...]:
    """IOB1 begins an entity with I-, unless it follows one of its own type. IOB2 always begins it with B-."""
    return tuple(
        "B" + tag[1:] if tag.startswith("I-") and folded(before[1:]) != folded(tag[1:]) else tag
        for before, tag in zip(("O", *tags), tags, strict=False)
    )


def is_conll(path: Path, reading: Reading, label_field: str | None = None) -> bool:
    """Whether it has a word in each line. Such files are often named .tsv, and have no header."""
    with warnings.catch_warnings(action="ignore"):
        kind = format_of(path, reading, _signs(reading, label_field))
    if kind != "csv":
        return kind == "text"
    if files.suffix(path) == ".csv":
        return False
    lines = (line for line in files.read_aligned_lines(path, reading.encoding) if line.strip())
    heading, below = next(lines, ""), next(lines, "")
    names = {plain(cell).strip('"') for cell in heading.replace(",", "\t").replace(";", "\t").split("\t")}
    has_header = len(names.intersection(map(plain, _signs(reading, label_field)))) > 1
    return not has_header or not (" " in below or "[" in below)


def holds_words(source: Source, tags: Sequence[str]) -> bool:
    """Whether a tagger's input is split into words already. If not, it is running text."""
    reading, signs = source.reading, _signs(source.reading, None)

    def is_split(path: Path) -> bool:
        if is_conll(path, reading):
            return looks_like_conll(path, reading.encoding, tags)
        rows = read_rows(path, format_of(path, reading, signs), reading.encoding, signs)
        field = rows[0].find(*([reading.text_field] if reading.text_field else SENTENCES)) if rows else None
        return field is not None and (plain(field) in WORDS or isinstance(rows[0].get(field), list))

    with warnings.catch_warnings(action="ignore"):  # reading the files will give them
        forms = {is_split(path): path for path in text_paths(source)}
    if len(forms) > 1:
        raise UserError(f"{forms[True]} holds lists of words, and {forms[False]} running text. Give one kind.")
    return True in forms


def _signs(reading: Reading, label_field: str | None) -> list[str]:
    return [*filter(None, (label_field, reading.text_field)), *SENTENCES, *WORDS, *TAGS]


def _read(path: Path, reading: Reading, label_field: str | None, with_tags: bool) -> Iterator[Tagged]:
    if is_conll(path, reading, label_field):
        if label_field is not None or "text_field" in reading.given():
            warnings.warn(f"{path} has no fields: its first column is the word, and its last the tag.", stacklevel=2)
        for sentence in read_conll(path, reading.encoding, with_tags):
            numbers, words, tags = zip(*sentence, strict=True)
            lines = tuple(f"{path}, line {number}" for number in numbers)
            fields = {"tokens": list(words), "tags": list(tags)} if any(tags) else {"tokens": list(words)}
            yield Tagged(words, tags, lines[0], fields, lines)
        return
    signs = _signs(reading, label_field)
    rows = read_rows(path, format_of(path, reading, signs), reading.encoding, signs)
    if not rows:
        return
    word_field = find_words(rows[0], reading.text_field)
    if not with_tags:
        yield from (Tagged(words_in(row, word_field), (), row.where, row.fields) for row in rows)
        return
    tag_field = columns.find_label(rows, label_field, TAGS)
    if tag_field is None:
        raise columns.no_label(rows, "tags")
    for row in rows:
        words = words_in(row, word_field)
        tags = tuple(label_text(tag, row.where) for tag in _items(row, tag_field))
        if len(words) != len(tags):
            raise UserError(f"{row.where}: there are {len(words)} words and {len(tags)} tags. Give each word one tag.")
        if words:
            yield Tagged(words, tags, row.where, row.fields)


def find_words(first: Row, text_field: str | None) -> str:
    if text_field is not None:
        return columns.typed_texts(first, text_field, (1,))[0]
    found = first.find(*SENTENCES)
    if found is None:
        raise UserError(
            f"{first.where}: there is no field 'tokens' with a sentence's words. "
            f"Choose with --text-field from: {first.listing}."
        )
    return found


def _items(row: Row, field: str) -> list[Any]:
    value = structure(row.get(field))
    if isinstance(value, list):
        return value
    if value is None:
        raise UserError(f"{row.where}: the record has no {field!r}.")
    if isinstance(value, str) and re.search(r"""\[['"].*['"],\s.*['"]\]""", value):
        raise UserError(f"{row.where}: {field!r} looks like a list, but is not one in JSON or Python: {value[:40]!r}.")
    return str(row.get(field)).split()


def words_in(row: Row, field: str) -> tuple[str, ...]:
    """A list of words, or a text with spaces between them."""
    return tuple(columns.text_in(Row(row.where, {field: word}), field) for word in _items(row, field))


def _placed(examples: Sequence[Tagged]) -> Iterator[Placed]:
    return (placed for example in examples for placed in example.placed())


def find_tags(examples: Sequence[Tagged]) -> tuple[str, ...]:
    """The tags that a model must have to learn these examples, with O first."""
    names = distinct_names(_placed(examples))
    if len(names) == 1:
        raise UserError(f"There is only one class: every tag is {names[0]!r}, from {examples[0].where} on.")
    # A word that is split into several tokens, or a longer entity in other data, goes on with I-.
    insides = ["I" + name[1:] for name in names if name.startswith("B-")]
    known = set(map(folded, names))
    names += tuple(name for name in insides if folded(name) not in known)
    return tuple(sorted(names, key=lambda name: name != "O"))


def encode_tags(examples: Sequence[Tagged], names: Sequence[str]) -> list[np.ndarray]:
    """For each sentence, its tags' places in `names`, as int32 [words]."""
    known = set(map(folded, names))

    def as_known(tag: str) -> str:
        """Some models mark no beginnings, or only those of IOB1."""
        inside = "I" + tag[1:]
        return inside if tag.startswith("B-") and folded(tag) not in known and folded(inside) in known else tag

    spelled = {tag: as_known(tag) for tag in {tag for example in examples for tag in example.tags}}
    index = match_names(((spelled[tag], where) for tag, where in _placed(examples)), names, "tag")
    return [np.array([index[spelled[tag]] for tag in example.tags], np.int32) for example in examples]
