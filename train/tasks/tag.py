"""Token classification, such as NER: a tag for each word. It is learnt and read at the word's first token."""

import dataclasses
import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int

from train.data import columns
from train.data.conll import TAGS, WORDS, is_conll, read_conll
from train.data.labels import LabelCounts, folded, label_texts, listing
from train.data.read import Table
from train.data.record import Record, as_text, plain, quoted, structure
from train.data.tally import Note
from train.initial_model import InitialModel
from train.stored_run import StoredRun
from train.tasks.examples import Encoded, Example, Result
from train.tasks.head import HeadTask, labelled_row, short, unpadded, with_head
from train.tasks.scores import Confusion, precision_recall_f1
from transformer.config import Config
from transformer.errors import UserError
from transformer.inference.entities import (
    CONTINUING,
    OPEN,
    PREFIXED,
    find_entities,
    group_tags,
    has_entities,
    logits_by_word,
)
from transformer.plurals import counted
from transformer.text.tasks import Window


class RunningText(Example):
    """A text that is not split into words. Its prediction is a list of entities."""


class Tag(HeadTask):
    per_token = (*HeadTask.per_token, "labels")
    fills = {"labels": -1}  # noqa: RUF012

    def read(self, table: Table, note: Note, labelled: bool) -> Iterator[Example]:
        """An example's texts are its words."""
        if is_conll(table, None if labelled else self.config.labels):
            records: Iterable[Record] = read_conll(table, needs_tags=labelled)
            word_field, tag_field = "tokens", "tags"
        else:
            records, found = table, columns.label_field(table, TAGS)
            if found is None and labelled:
                raise columns.no_field(table, "tags", "label_field")
            tag_field = found or ""
            (word_field,) = columns.text_fields(table, [["tokens"], ["words"]], taken=[tag_field])
        for record in records:
            if not labelled and plain(word_field) not in WORDS and not isinstance(record.value(word_field), list):
                yield RunningText(record, (record.text(word_field),))
                continue
            words = tuple(as_text(word, record.where, word_field) for word in _items(record, word_field))
            tags = label_texts(_items(record, tag_field), record.where) if labelled else ()
            if not labelled:
                yield Example(record, words)
            elif not tags:
                note("{} records have no tags, and are skipped", record.where)
            elif len(words) != len(tags):
                counts = f"{counted(len(words), '{} words')} and {counted(len(tags), '{} tags')}"
                raise UserError(f"{record.where}: there are {counts}. Give each word one tag.")
            else:
                yield Example(record, words, _with_beginnings(tags))

    def has_records(self, table: Table) -> bool:
        return is_conll(table) or bool(table.sample)  # a CoNLL file is no table, whatever its name

    def adapt(self, examples: Sequence[Example], initial: InitialModel, stored: StoredRun) -> InitialModel:
        """The tags that the user named, or else the model's if it has all that the data uses, or else the data's."""
        self.asked_head()
        counts, config = LabelCounts(), initial.config
        for example in examples:
            counts.add(example.label, example.where)
        names = counts.names()
        if len(names) == 1:
            raise UserError(f"There is only one class: every tag is {names[0]!r}, from {examples[0].where} on.")
        known = set(map(folded, names))
        if config.head == "tagger" and known <= set(map(folded, config.labels)):
            names = config.labels
        else:  # a word that is split into several tokens, or a longer entity in other data, goes on with I-
            insides = ["I" + name[1:] for name in names if name.startswith("B-")]
            names += tuple(name for name in insides if folded(name) not in known)
            names = tuple(sorted(names, key=lambda name: name != "O"))
        initial = with_head(initial, self.recipe, "tagger", self.recipe.model.labels or names)
        self.best_by = "f1" if has_entities(initial.config.labels) else "accuracy"
        return initial

    def survey(self, examples: Iterable[Example]) -> int:
        names, written, counts, size = self.label_names(), LabelCounts(), LabelCounts(), 0
        for example in examples:
            written.add(example.label, example.where)
            size += 1
        known, spelled = set(map(folded, names)), {}
        for tag, where in written.first.items():  # some models mark no beginnings, or only those of IOB1
            is_unmarked = tag.startswith("B-") and folded(tag) not in known and folded("I" + tag[1:]) in known
            spelled[tag] = "I" + tag[1:] if is_unmarked else tag
            counts.add([spelled[tag]], where)
        places = counts.match(names, "tag")
        self.index = {tag: self.config.labels.index(names[places[spelling]]) for tag, spelling in spelled.items()}
        return size

    def target(self, example: Example, note: Note) -> Int[np.ndarray, " W"]:
        return np.array([self.index[tag] for tag in example.label], np.int32)

    def split_keys(self, examples: Sequence[Example]) -> tuple[list[str], list[str], Sequence[Hashable]]:
        """Each sentence counts as its rarest tag, so that a rare one is both learnt and validated."""
        counts = np.bincount(np.concatenate([example.target for example in examples]))
        texts = [" ".join(example.texts) for example in examples]
        return texts, texts, [int(each.target[counts[each.target].argmin()]) for each in examples]

    def content(self, example: Example) -> Any:
        return example.texts, example.target

    def encode(self, examples: Sequence[Example], limit: int | None, note: Note) -> list[Encoded]:
        encoder, later, encoded = self.encoder(limit), later_tags(self.config.labels), []
        running = iter(encoder.running_texts([each.texts[0] for each in examples if isinstance(each, RunningText)]))
        split = iter(encoder.words([each.texts for each in examples if not isinstance(each, RunningText)]))
        for example in examples:
            windows, spans = next(running) if isinstance(example, RunningText) else (next(split), None)
            tags = example.target
            rows = [labelled_row(each.row, None if tags is None else token_tags(each, tags, later)) for each in windows]
            encoded.append(Encoded(example, rows, (windows, spans)))
        return encoded

    def remark(self) -> str:
        return f"tags {listing(self.config.labels)}"

    def counted(self, batch: Any) -> Bool[Array, "..."]:
        return jnp.asarray(batch["labels"]) >= 0

    def losses(self, logits: Float[Array, "B T C"], batch: Any, config: Config) -> Float[Array, "B T"]:
        return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(batch["labels"], 0))

    def _word_logits(self, encoded: Encoded, logits: list[np.ndarray]) -> Float[np.ndarray, "W C"]:
        windows, spans = encoded.layout
        count = len(encoded.example.texts if spans is None else spans)
        return logits_by_word(count, windows, unpadded(windows, logits), self.config.labels)

    def predicted_fields(self) -> list[str]:
        return ["prediction"]

    def predict(self, encoded: Encoded, logits: list[np.ndarray]) -> Sequence[Any]:
        names, by_word = self.config.labels, self._word_logits(encoded, logits)
        if not isinstance(encoded.example, RunningText):
            return [[names[index] for index in by_word.argmax(-1)]]
        entities = find_entities(encoded.example.texts[0], encoded.layout[1], by_word, names)
        return [[dataclasses.asdict(each) | {"probability": short(each.probability)} for each in entities]]

    def score(self, results: Iterable[Result]) -> dict[str, Any]:
        """F1 is of whole entities, as seqeval's is, if the tags mark any."""
        names, words = self.config.labels, Confusion()
        right = guessed = wanted = sentences = 0
        for encoded, logits in results:
            example, by_word = encoded.example, self._word_logits(encoded, logits)
            words.add(by_word, example.target)
            # A written B- keeps two entities in a row apart, even if the model has no such tag.
            pairs = zip(example.label, example.target.tolist(), strict=True)
            gold = ["B" + names[index][1:] if tag.startswith("B-") else names[index] for tag, index in pairs]
            ours, theirs = set(group_tags([names[index] for index in by_word.argmax(-1)])), set(group_tags(gold))
            right, guessed, wanted = right + len(ours & theirs), guessed + len(ours), wanted + len(theirs)
            sentences += 1
        scores = words.scores() | (precision_recall_f1(right, guessed, wanted) if has_entities(names) else {})
        return scores | {"sentences": sentences, "words": words.counts.total()}


def _items(record: Record, field: str) -> list[Any]:
    """A list, or a text with spaces between its items."""
    value = structure(record.value(field))
    if isinstance(value, list):
        return value
    text = record.text(field)
    if re.search(r"""\[['"].*['"],\s.*['"]\]""", text):
        raise UserError(f"{record.where}: {field!r} looks like a list, but is none in JSON or Python: {quoted(text)}.")
    return list(text.split())


def _with_beginnings(tags: tuple[str, ...]) -> tuple[str, ...]:
    """IOB1 begins an entity with I-, unless it follows one of its own type. IOB2 always begins it with B-."""
    return tuple(
        "B" + tag[1:] if tag.startswith("I-") and folded(before[1:]) != folded(tag[1:]) else tag
        for before, tag in zip(("O", *tags), tags, strict=False)
    )


def later_tags(names: Sequence[str]) -> Int[np.ndarray, " C"]:
    """For each tag, that of its word's later pieces, such as the "S" of "U.S.". Running text makes words of them.

    It is -1 where none would be right: after a tag that closes an entity, as in BIOES.
    """
    later = []
    for name in names:
        prefixed = PREFIXED.fullmatch(name)
        if prefixed is None and name not in OPEN:
            later.append(names.index(name))
            continue
        inside = CONTINUING[0] + name[1:]
        later.append(names.index(inside) if name[0] in OPEN and inside in names else -1)
    return np.array(later, np.int32)


def token_tags(window: Window, tags: Int[np.ndarray, " W"], later: Int[np.ndarray, " C"]) -> Int[np.ndarray, " T"]:
    assert window.words is not None
    assert window.inner is not None
    of_pieces = np.where(window.inner >= 0, later[tags[window.inner]], -1)
    return np.where(window.words >= 0, tags[window.words], of_pieces)
