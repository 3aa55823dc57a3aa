"""Extractive question answering, as in SQuAD. A window without the answer points at its own first token."""

import re
import string
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float

from train.data import columns
from train.data.read import Table
from train.data.record import Record, as_text, quoted, structure
from train.data.tally import Note
from train.initial_model import InitialModel
from train.stored_run import StoredRun
from train.tasks.examples import Encoded, Example, Result, require_records
from train.tasks.head import HeadTask, labelled_row, short, unpadded, with_head
from train.tasks.scores import cross_entropy, precision_recall_f1
from transformer.config import Config
from transformer.errors import UserError
from transformer.inference.spans import best_answer

ANSWERS = ("answers", "answer", "answer_text", "label")
FIELDS = (("question", "context"), ("question", "passage"), ("question", "text"))
PADDING_LOGIT = -1e9
PUNCTUATION = str.maketrans("", "", string.punctuation)


class Answer(NamedTuple):
    text: str
    start: int  # in characters


class Span(HeadTask):
    best_by = "f1"

    def read(self, table: Table, note: Note, labelled: bool) -> Iterator[Example]:
        """An example's texts are a question and its context."""
        require_records(table, "Give SQuAD's JSON, or records with a question, a context and answers.")
        nested = iter(table)
        table.replace_records(flat for record in nested for flat in _questions(record, {}))
        names = columns.typed_fields(table, "text_field", (2,)) or columns.usual_fields(table, FIELDS)
        if not names:
            raise UserError(
                f"{table.path}: there are no fields 'question' and 'context'. "
                f"Choose with --text-field QUESTION,CONTEXT from: {table.listing}."
            )
        field = columns.label_field(table, ANSWERS) if labelled else None
        if labelled and field is None:
            raise columns.no_field(table, "answers", "label_field")
        for record in table:
            question, context = map(record.text, names)
            is_whole = bool(question.strip() and context.strip())
            if not is_whole:
                outcome = "are skipped" if labelled else "keep their rows"
                note(f"{{}} records have no question or no context, and {outcome}", record.where)
            if field is None:
                yield Example(record, (question, context) if is_whole else ())
            elif is_whole:
                answers = tuple(_locate(*given, context, record.where, note) for given in _answers(record, field))
                if not answers:
                    raise UserError(
                        f"{record.where}: the question has no answer. The model always answers with a span of the "
                        "context, so remove such questions."
                    )
                yield Example(record, (question, context), answers)

    def adapt(self, examples: Sequence[Example], initial: InitialModel, stored: StoredRun) -> InitialModel:
        return with_head(initial, self.recipe, "span")

    def split_keys(self, examples: Sequence[Example]) -> tuple[list[str], list[str], Sequence[Hashable]]:
        wholes = [" \0 ".join(example.texts) for example in examples]
        return [example.texts[1] for example in examples], wholes, [0] * len(examples)

    def content(self, example: Example) -> Any:
        return *example.texts, example.target

    def encode(self, examples: Sequence[Example], limit: int | None, note: Note) -> list[Encoded]:
        encoder, encoded = self.encoder(limit), []
        read, cut = encoder.questions([each.texts[0] for each in examples], [each.texts[1] for each in examples])
        cut_places = set(cut)
        for place, (example, windows) in enumerate(zip(examples, read, strict=True)):
            if place in cut_places:
                note(f"{{}} questions were cut to fit {encoder.limit} tokens", example.where)
            ends: list[tuple[int, int] | None] = [None] * len(windows)
            if example.target is not None:
                text, start = example.target[0]
                ends = [window.locate(start, start + len(text)) for window in windows]
            labels = [np.array(pair or (0, 0), np.int32) for pair in ends]
            rows = [labelled_row(window.row, own) for window, own in zip(windows, labels, strict=True)]
            encoded.append(Encoded(example, rows, (windows, any(ends)), place in cut_places))
        return encoded

    def choose_training(self, encoded: Sequence[Encoded], note: Note) -> Bool[np.ndarray, " N"]:
        """A question whose answer fits in no window would teach that its context has none."""
        is_located, problem = np.array([each.layout[1] for each in encoded]), f"window of {self.limit} tokens"
        if not is_located.any():
            raise UserError(f"No answer fits in a {problem}: see {encoded[0].example.where}. Raise --model.max-len.")
        for place in np.flatnonzero(~is_located).tolist():
            note(
                f"{{}} questions do not train, since no {problem} holds the whole answer", encoded[place].example.where
            )
        return is_located

    def losses(self, logits: Float[Array, "B T 2"], batch: Any, config: Config) -> Float[Array, " B"]:
        """Padding takes no share of the probability, so a row's loss does not depend on its batch."""
        if "mask" in batch:
            logits = jnp.where(batch["mask"][..., None], logits, PADDING_LOGIT)
        return optax.softmax_cross_entropy_with_integer_labels(logits.swapaxes(1, 2), batch["labels"]).mean(-1)

    def predicted_fields(self) -> list[str]:
        return ["prediction", "start", "end", "probability"]

    def predict(self, encoded: Encoded, logits: list[np.ndarray]) -> Sequence[Any]:
        windows = encoded.layout[0]
        answer = best_answer(encoded.example.texts[1], windows, unpadded(windows, logits))
        return answer.text, answer.start, answer.end, short(answer.probability)

    def score(self, results: Iterable[Result]) -> dict[str, Any]:
        """As in SQuAD, a prediction is scored by the answer that suits it best. The loss is a window's."""
        loss = overlap = 0.0
        windows = exact = questions = cut = 0
        for encoded, logits in results:
            for row, own in zip(encoded.rows, unpadded(encoded.layout[0], logits), strict=True):
                loss, windows = loss + float(cross_entropy(own.T, row["labels"]).mean()), windows + 1
            ours = _answer_words(self.predict(encoded, logits)[0])
            options = [_answer_words(answer.text) for answer in encoded.example.target]
            exact, overlap = exact + (ours in options), overlap + max(_overlap(ours, theirs) for theirs in options)
            questions, cut = questions + 1, cut + encoded.is_cut
        scores = {"loss": loss / windows, "exact_match": exact / questions, "f1": overlap / questions}
        return scores | {"questions": questions, "cut": cut}


def _answer_words(text: str) -> list[str]:
    """SQuAD compares answers without case, punctuation and articles."""
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(PUNCTUATION)).split()


def _overlap(ours: list[str], theirs: list[str]) -> float:
    return precision_recall_f1((Counter(ours) & Counter(theirs)).total(), len(ours), len(theirs))["f1"]


def _questions(record: Record, outer: dict[str, Any]) -> Iterator[Record]:
    """A record for each question of an article or a paragraph."""
    for field, part in (("paragraphs", "paragraph"), ("qas", "question")):
        if (key := record.find(field)) is not None:
            inner = record.fields[key]
            if not isinstance(inner, list) or not all(isinstance(each, dict) for each in inner):
                raise UserError(f"{record.where}: {key!r} must be a list of records, as in SQuAD's JSON.")
            around = outer | {name: value for name, value in record.fields.items() if name != key}
            for number, fields in enumerate(inner, 1):
                yield from _questions(Record(fields, f"{record.where}, {part} {number}"), around)
            return
    where = f"{record.where} (id {record.get('id')})" if outer and record.get("id") is not None else record.where
    yield Record(outer | record.fields, where)


def _answers(record: Record, field: str) -> Iterator[tuple[str, int | None]]:
    """Each answer's text, and its start if that is given."""
    if str(record.get("is_impossible")).lower() == "true":
        return
    value, where = record.get(field), record.where
    is_literal = isinstance(value, str) and any(value in str(x) for x in record.fields.values() if x != value)
    value = value if is_literal else structure(value)  # "[1]" may be the answer itself
    if not isinstance(value, list | dict):
        value = {"text": value, "answer_start": record.get("answer_start")}
    for given in value if isinstance(value, list) else [value]:
        fields = {str(key): item for key, item in given.items()} if isinstance(given, dict) else {"text": given}
        answer = Record(fields, where)
        texts, starts = answer.value("text"), answer.get("answer_start")
        texts = texts if isinstance(texts, list) else [texts]
        starts = starts if isinstance(starts, list) else [starts] * len(texts)
        if len(starts) != len(texts):
            raise UserError(f"{where}: there are {len(texts)} answers and {len(starts)} starts.")
        for item, start in zip(texts, starts, strict=True):
            if (text := as_text(item, where, field)).strip():
                yield text, _start(start, where)


def _start(value: Any, where: str) -> int | None:
    if value is None or str(value).strip() in ("", "-1"):
        return None
    whole = re.fullmatch(r"(\d{1,12})(\.0*)?", str(value).strip())
    if whole is None:
        raise UserError(f"{where}: answer_start must be a count of characters, and it is {quoted(str(value))}.")
    return int(whole[1])


def _locate(text: str, start: int | None, context: str, where: str, note: Note) -> Answer:
    bare = text.strip()
    if start is not None and context.startswith(text, start):
        return Answer(bare, start + text.index(bare))
    places = [match.start() for match in re.finditer(re.escape(bare), context)]
    if not places:
        raise UserError(f"{where}: the answer {quoted(bare)} is not in its context. Copy it from there exactly.")
    if start is None:  # "art" is meant as a word, if it can be, and not as the end of "start"
        word = re.search(rf"(?<!\w){re.escape(bare)}(?!\w)", context)
        return Answer(bare, places[0] if word is None else word.start())
    note("{} answers are not at their answer_start, so the nearest place with the same text is taken", where)
    return Answer(bare, min(places, key=lambda place: abs(place - start)))
