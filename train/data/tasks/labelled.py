"""Texts, or pairs of texts, each with a label."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from train.data import files
from train.data.corpus import Source
from train.data.records import Reading
from train.data.tasks import columns
from train.data.tasks.rows import NamedClass, Row, format_of, read_rows, structure, text_paths
from transformer.errors import UserError

MISSING = ("", "nan", "NaN", "#N/A", "<NA>", "NULL", "null")  # "none" and "NA" may well be classes
SHEET_ERRORS = ("#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!")
TOTALS = ("total", "sum", "grand total")


class NumberedName(str):
    """A class's name, with the number that the file has in its place."""

    number: int


@dataclass(frozen=True)
class Labelled:
    text: str | tuple[str, str]
    label: str | tuple[str, ...]  # as written. A tuple holds several labels
    where: str
    fields: dict[str, Any]


def label_text(value: Any, where: str) -> str:
    """One label as text, the same from a table as from JSON."""
    if isinstance(value, NamedClass):
        name = NumberedName(value.name)
        name.number = int(value)
        return name
    if isinstance(value, list | dict):
        raise UserError(f"{where}: a label must be a name or a number, or a list of them. Found {str(value)[:40]}.")
    text = "" if value is None else str(value)
    if text.strip() in MISSING:
        raise UserError(f"{where}: the label is missing. Give it one, or remove the record.")
    if text.strip() in SHEET_ERRORS:
        raise UserError(f"{where}: the label is a spreadsheet's error, {text.strip()}. Mend it, or remove the record.")
    return text


def _label(row: Row, field: str) -> str | tuple[str, ...]:
    value = structure(row.get(field))
    if isinstance(value, list):
        return tuple(label_text(item, row.where) for item in value)
    return label_text(value, row.where)


def read_labelled(source: Source, label_field: str | None = None, *, with_labels: bool = True) -> list[Labelled]:
    """Without labels, each line of a text file is a text, and blank texts keep their place."""
    with source.notices.gathered():
        paths = text_paths(source)
        examples = [each for path in paths for each in _read(path, source.reading, label_field, with_labels)]
    if not any("".join(example.text).strip() for example in examples):
        raise UserError(f"{source.name} holds no text: it is empty, or its text field is.")
    for example in examples:
        if isinstance(example.text, str) != isinstance(examples[0].text, str):
            raise UserError(f"The data mixes single texts and pairs: see {examples[0].where} and {example.where}.")
    return examples


def _read(path: Path, reading: Reading, label_field: str | None, with_labels: bool) -> Iterator[Labelled]:
    signs = columns.signs(reading.text_field, label_field)
    kind = format_of(path, reading, signs)
    if kind == "text" and with_labels:
        raise UserError(
            f"{path} is plain text, with no labels. Give a table or JSON records with a text and a label. "
            "If it is a table, pass --data-format csv."
        )
    if kind == "text":
        for number, line in enumerate(files.read_aligned_lines(path, reading.encoding), 1):
            yield Labelled(line, "", f"{path}, line {number}", {"text": line})
        return
    rows = read_rows(path, kind, reading.encoding, signs)
    if not rows:
        return
    if not with_labels and label_field is not None and rows[0].find(label_field) is None:
        label_field = None
    field = columns.find_label(rows, label_field)
    if field is None and with_labels:
        raise columns.no_label(rows)
    names = columns.find_texts(rows, path, reading.text_field, field)
    blank, halves = [], []
    for row in rows:
        texts = [columns.text_in(row, name) for name in names]
        if not "".join(texts).strip():
            blank.append(row.where)
            if with_labels:
                continue
        elif not all(text.strip() for text in texts):
            halves.append(row.where)
        label = _label(row, field) if with_labels and field is not None else ""
        yield Labelled(texts[0] if len(texts) == 1 else (texts[0], texts[1]), label, row.where, row.fields)
    if blank:
        outcome = "are skipped" if with_labels else "still have their rows"
        warnings.warn(f"{len(blank):,} records have no text, and {outcome}. The first is {blank[0]}.", stacklevel=2)
    if halves:
        warnings.warn(f"{len(halves):,} pairs have only one of their texts. The first is {halves[0]}.", stacklevel=2)
    if with_labels and kind == "csv" and columns.text_in(rows[-1], names[0]).strip(" :").casefold() in TOTALS:
        warnings.warn(f"{rows[-1].where} is read as an example. If it is the table's total, remove it.", stacklevel=2)
