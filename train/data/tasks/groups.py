"""Texts that belong together, for training embeddings: pairs, pairs with a score, or triples with a negative."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from train.data.corpus import Source
from train.data.records import Reading
from train.data.tasks import columns
from train.data.tasks.labelled import label_text
from train.data.tasks.labels import FLAGS
from train.data.tasks.names import as_number, folded
from train.data.tasks.rows import Row, format_of, read_rows, text_paths
from transformer.errors import UserError

SCORES = ("label", "score", "similarity", "similarity_score", "relatedness_score", "is_duplicate")
ANCHORS = ("anchor", "query", "question")
NAMES = (
    *((anchor, "positive", "negative") for anchor in ANCHORS),
    *((anchor, "pos", "neg") for anchor in ANCHORS),
    *((anchor, other) for anchor in ANCHORS for other in ("positive", "pos")),
    *columns.PAIRS,
    ("question", "answer"),
    ("query", "answer"),
    ("source", "target"),
    ("prompt", "completion"),
)


@dataclass(frozen=True)
class Group:
    texts: tuple[str, ...]  # an anchor, its match, and perhaps a text that does not match
    score: float | None  # how alike a pair is. A pair with a low one is no match
    where: str
    fields: dict[str, Any]


def read_groups(source: Source, label_field: str | None = None) -> list[Group]:
    with source.notices.gathered():
        groups = [group for path in text_paths(source) for group in _read(path, source.reading, label_field)]
    if not groups:
        raise UserError(f"{source.name} holds no pair of texts.")
    first = groups[0]
    for group in groups:
        if len(group.texts) != len(first.texts) or (group.score is None) != (first.score is None):
            raise UserError(f"The data mixes pairs, scored pairs or triples: see {first.where} and {group.where}.")
    return groups


def _find_texts(rows: Sequence[Row], path: Path, text_field: str | None, score: str | None) -> list[str]:
    if text_field is not None:
        return columns.typed_texts(rows[0], text_field, (2, 3))
    if known := columns.find_named(rows[0], NAMES, score):
        return known
    candidates = columns.text_candidates(rows, score)
    if len(candidates) == 2:  # a third could be a negative, or as well a label or a note
        return candidates
    raise UserError(
        f"{path}: it is not clear which fields hold a text and its match. Choose with --text-field A,B, or with "
        f"A,B,NEGATIVE, from: {rows[0].listing}."
    )


def _score(row: Row, field: str) -> float:
    label = label_text(row.get(field), row.where)
    score = FLAGS.get(folded(label), as_number(label))
    if score is None:
        raise UserError(
            f"{row.where}: {field!r} must be a number that says how alike the texts are, and it is {label[:40]!r}. "
            "Or keep only the pairs that match, and remove this field."
        )
    return score


def _read(path: Path, reading: Reading, label_field: str | None) -> Iterator[Group]:
    signs = [*columns.signs(reading.text_field, label_field), *SCORES, *(names[0] for names in NAMES)]
    kind = format_of(path, reading, signs)
    if kind == "text":
        raise UserError(
            f"{path} is plain text. Give a table or JSON records with two texts that match. "
            "If it is a table, pass --data-format csv."
        )
    rows = read_rows(path, kind, reading.encoding, signs)
    if not rows:
        return
    field = columns.find_label(rows, label_field, SCORES)
    names = _find_texts(rows, path, reading.text_field, field)
    if len(names) == 3 and field is not None:
        warnings.warn(f"{field!r} in {path} is not read: each record has a match and a negative.", stacklevel=2)
        field = None
    blank = []
    for row in rows:
        texts = tuple(columns.text_in(row, name) for name in names)
        if all(text.strip() for text in texts):
            yield Group(texts, None if field is None else _score(row, field), row.where, row.fields)
        else:
            blank.append(row.where)
    if blank:
        warnings.warn(f"Skipped {len(blank):,} records with an empty text. The first is {blank[0]}.", stacklevel=2)
