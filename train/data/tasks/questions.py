"""Questions whose answers are spans of a context: SQuAD's nested JSON, or a record for each question."""

import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from train.data.corpus import Source
from train.data.records import Reading
from train.data.tasks import columns
from train.data.tasks.rows import Row, format_of, read_rows, structure, text_paths
from transformer.errors import UserError

ANSWERS = ("answers", "answer", "answer_text", "label")
NAMES = (("question", "context"), ("question", "passage"), ("question", "text"))
FORMS = "Give SQuAD's JSON, or records with a question, a context and answers."


class Span(NamedTuple):
    text: str
    start: int  # in characters

    @property
    def end(self) -> int:
        return self.start + len(self.text)


@dataclass(frozen=True)
class Question:
    question: str
    context: str
    answers: tuple[Span, ...]
    where: str
    fields: dict[str, Any]


def read_questions(
    source: Source, label_field: str | None = None, *, with_answers: bool = True, unanswerable: bool = False
) -> list[Question]:
    """With `unanswerable`, a question may have no answer, as in SQuAD 2. Without answers, it may be blank."""
    with source.notices.gathered():
        paths = text_paths(source)
        questions = [each for path in paths for each in _read(path, source.reading, label_field, with_answers)]
    if not questions:
        raise UserError(f"{source.name} holds no questions. {FORMS}")
    without = [question for question in questions if not question.answers]
    if without and with_answers and not unanswerable:
        raise UserError(
            f"{without[0].where}: the question has no answer ({len(without):,} of {len(questions):,} have none). "
            "The model always answers with a span of the context, so remove such questions."
        )
    return questions


def _records(row: Row, field: str) -> list[dict[str, Any]]:
    records = row.get(field)
    if not isinstance(records, list) or not all(isinstance(record, dict) for record in records):
        raise UserError(f"{row.where}: {field!r} must be a list of records, as in SQuAD's JSON.")
    return records


def _flat(row: Row, outer: dict[str, Any]) -> Iterator[Row]:
    """A record for each question of an article or a paragraph."""
    for field, part in (("paragraphs", "paragraph"), ("qas", "question")):
        key = row.find(field)
        if key is not None:
            around = outer | {name: value for name, value in row.fields.items() if name != key}
            for number, record in enumerate(_records(row, key), 1):
                yield from _flat(Row(f"{row.where}, {part} {number}", record), around)
            return
    where = f"{row.where} (id {row.get('id')})" if outer and row.get("id") is not None else row.where
    yield Row(where, outer | row.fields)


def _read(path: Path, reading: Reading, label_field: str | None, with_answers: bool) -> Iterator[Question]:
    signs = ["question", *columns.signs(reading.text_field, label_field)]
    kind = format_of(path, reading, signs)
    if kind == "text":
        raise UserError(f"{path} is plain text. {FORMS}")
    rows = [flat for row in read_rows(path, kind, reading.encoding, signs) for flat in _flat(row, {})]
    if not rows:
        return
    if reading.text_field is not None:
        names = columns.typed_texts(rows[0], reading.text_field, (2,))
    elif not (names := columns.find_named(rows[0], NAMES, None)):
        raise UserError(
            f"{rows[0].where}: there are no fields 'question' and 'context'. "
            f"Choose with --text-field QUESTION,CONTEXT from: {rows[0].listing}."
        )
    field = columns.find_label(rows, label_field, ANSWERS) if with_answers else None
    if with_answers and field is None:
        raise columns.no_label(rows, "answers")
    moved = []
    for row in rows:
        question, context = (columns.text_in(row, name) for name in names)
        if with_answers and not (question.strip() and context.strip()):
            raise UserError(f"{row.where}: the {'context' if question.strip() else 'question'} is empty.")
        spans = []
        for text, start in [] if field is None else _answers(row, field):
            span = _locate(text, start, context, row.where)
            if start is not None and not context.startswith(text, start):
                moved.append(row.where)
            spans.append(span)
        yield Question(question, context, tuple(spans), row.where, row.fields)
    if moved:
        warnings.warn(
            f"{len(moved):,} answers are not at their answer_start, so the nearest place with the same text is taken. "
            f"The first is {moved[0]}.",
            stacklevel=2,
        )


def _answers(row: Row, field: str) -> Iterator[tuple[str, int | None]]:
    """Each answer's text, and its start if that is given."""
    if str(row.get("is_impossible")).lower() == "true":
        return
    value = row.get(field)
    is_literal = isinstance(value, str) and any(value in str(other) for other in row.fields.values() if other != value)
    value = value if is_literal else structure(value)  # "[1]" may be the answer itself
    if not isinstance(value, list | dict):
        value = {"text": value, "answer_start": row.get("answer_start")}
    for answer in value if isinstance(value, list) else [value]:
        if not isinstance(answer, dict):
            answer = {"text": answer}
        record = Row(row.where, {str(key): item for key, item in answer.items()})
        if record.find("text") is None:
            raise UserError(f"{row.where}: an answer needs a 'text'. This one has: {record.listing}.")
        texts, starts = record.get("text"), record.get("answer_start")
        texts = texts if isinstance(texts, list) else [texts]
        starts = starts if isinstance(starts, list) else [starts] * len(texts)
        if len(starts) != len(texts):
            raise UserError(f"{row.where}: there are {len(texts)} answers and {len(starts)} starts.")
        for item, start in zip(texts, starts, strict=True):
            text = columns.text_in(Row(row.where, {"text": item}), "text")
            if text.strip():
                yield text, _start(start, row.where)


def _start(value: Any, where: str) -> int | None:
    if value is None or str(value).strip() in ("", "-1"):
        return None
    whole = re.fullmatch(r"(\d{1,12})(\.0*)?", str(value).strip())
    if whole is None:
        raise UserError(f"{where}: answer_start must be a count of characters, and it is {str(value)[:40]!r}.")
    return int(whole[1])


def _locate(text: str, start: int | None, context: str, where: str) -> Span:
    bare = text.strip()
    if start is not None and context.startswith(text, start):
        return Span(bare, start + text.index(bare))
    places = [match.start() for match in re.finditer(re.escape(bare), context)]
    if not places:
        raise UserError(f"{where}: the answer {bare[:60]!r} is not in its context. Copy it from there exactly.")
    if start is None:  # "art" is meant as a word, if it can be, and not as the end of "start"
        word = re.search(rf"(?<!\w){re.escape(bare)}(?!\w)", context)
        return Span(bare, places[0] if word is None else word.start())
    return Span(bare, min(places, key=lambda place: abs(place - start)))
