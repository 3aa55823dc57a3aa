"""CoNLL files: a word and its tag in each line, and an empty line after each sentence."""

import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from train.data import files
from train.data.header import USUAL_FIELDS
from train.data.read import Table
from train.data.record import Record, plain
from transformer.errors import UserError
from transformer.plurals import counted

COMMENT = re.compile(r"# ?[\w.]+( \w+)? ?[=:] |# (newdoc|newpar|id)\b")
ENTITY_TAG = re.compile(r"O|[BIESLU]-\S+")
WORD_NUMBER = re.compile(r"\d+([-.]\d+)?")
UNIVERSAL_WIDTH = 10  # CoNLL-U has a number, the word, its lemma and its part of speech, and six more
NAMED = (".conll", ".conllu", ".iob", ".iob2")
SUFFIXES = (*NAMED, ".bio")  # the last may also be someone's life
WORDS = ("token", "tokens", "word", "words")
TAGS = ("tags", "ner_tags", "labels", "label", "tag", "ner", "upos", "pos_tags")
SAMPLE_LINES = 2000


def _lines(table: Table) -> Iterator[tuple[int, list[str]]]:
    """Each line's number and cells. Only tabs and plain spaces separate: a word may hold a space of another kind."""
    for number, line in enumerate(files.read_aligned_lines(table.path, table.reading.encoding), 1):
        if COMMENT.match(line):
            continue
        line = line.strip(" \t")
        cells = [cell.strip(" ") for cell in re.split("\t+" if "\t" in line else " +", line)] if line else []
        yield number, [] if cells[:1] == ["-DOCSTART-"] else cells


def _sample(table: Table) -> list[list[str]]:
    return [cells for _, cells in itertools.islice(_lines(table), SAMPLE_LINES) if cells]


def is_conll(table: Table, tags: Collection[str] | None = None) -> bool:
    """Whether it has a word in each line. Such files are often named .tsv, and have no header.

    Where the lines may also be sentences without tags, `tags` are those that the model knows.
    """
    if table.format not in ("text", "csv") or files.suffix(table.path) == ".csv":
        return False
    rows = _sample(table)
    if table.format == "csv" and len(rows) > 1:
        names = {plain(name).strip('"') for name in re.split("[,;\t]", "\t".join(rows[0]))}
        is_header = names & {*USUAL_FIELDS, *WORDS, *TAGS, *table.reading.typed_fields}
        if is_header and any(" " in cell or "[" in cell for cell in rows[1]):
            return False
    if tags is None or files.suffix(table.path) in SUFFIXES:
        return True
    ends = [(cells[0], cells[-1]) for cells in rows if len(cells) > 1]
    return sum(any(cell in tags or ENTITY_TAG.fullmatch(cell) for cell in both) for both in ends) > 0.8 * len(rows)


def _choose_columns(table: Table, rows: Sequence[list[str]], heading: list[str]) -> tuple[int, int]:
    """The word's and the tag's. The tag is last, unless only the first column has entity tags."""
    columns = list(zip(*rows, strict=True))
    is_numbers = [all(map(WORD_NUMBER.fullmatch, column)) for column in columns]
    is_tags = [all(map(ENTITY_TAG.fullmatch, column)) for column in columns]

    def named(setting: str, usual: Sequence[str]) -> int | None:
        typed = getattr(table.reading, setting) if setting in table.reading.given else None
        if typed is None:
            return next((heading.index(name) for name in usual if name in heading), None)
        options = heading or [str(number) for number in range(1, len(columns) + 1)]
        if plain(typed) not in options:
            raise UserError(f"{table.path} has no column {typed!r}. Its columns are: {', '.join(options)}.")
        return options.index(plain(typed))

    word, tag = named("text_field", WORDS), named("label_field", TAGS)
    if len(columns) == UNIVERSAL_WIDTH and is_numbers[0]:
        return 1 if word is None else word, 3 if tag is None else tag
    is_guess = word is None and tag is None
    if tag is None:
        tag = 0 if (is_tags[0] and not is_tags[-1]) or word == len(columns) - 1 else len(columns) - 1
    if word is None:
        others = [column for column in range(len(columns)) if column != tag]
        word = next((column for column in others if not is_numbers[column]), others[0])
    if is_guess and not is_tags[tag] and len(set(columns[tag])) > len(set(columns[word])):
        raise UserError(
            f"{table.path}: column {tag + 1} has more different values than column {word + 1}, so it may not hold the "
            "tags. Give the columns' numbers, as in --text-field 2 --label-field 1."
        )
    return word, tag


def read_conll(table: Table, needs_tags: bool) -> Iterator[Record]:
    """A record for each sentence, with `tokens`, and with `tags` if it has any."""
    rows = _sample(table)
    names = list(map(plain, rows[0])) if rows else []
    heading = names if set(names) & set(WORDS) and set(names) & set(TAGS) and len(rows) > 1 else []
    widths = Counter(map(len, rows))
    width = max(widths, key=lambda each: (each > 1, widths[each]), default=0)
    whole = [cells for cells in rows[bool(heading) :] if len(cells) == width]
    word, tag = _choose_columns(table, whole, heading) if width > 1 and whole else (0, 0)

    lines = (line for line in _lines(table) if not heading or list(map(plain, line[1])) != heading)
    for is_sentence, group in itertools.groupby(lines, lambda line: bool(line[1])):
        if not is_sentence:
            continue
        sentence, words, tags = list(group), [], []
        for number, cells in sentence:
            if len(cells) == 1 and not needs_tags:
                words.append(cells[0])
            elif len(cells) != width or width == 1:
                raise UserError(
                    f"{table.path}, line {number}: this line has {counted(len(cells), '{} columns')}, "
                    f"and most have {width}. "
                    "A CoNLL file has a word and its tag in each line. A table needs --data-format csv."
                )
            elif width != UNIVERSAL_WIDTH or cells[0].isdigit() or not WORD_NUMBER.fullmatch(cells[0]):
                words.append(cells[word])  # in CoNLL-U, "1-2" and "1.1" are not words of the sentence
                tags.append(cells[tag])
        yield Record({"tokens": words} | ({"tags": tags} if tags else {}), f"{table.path}, line {sentence[0][0]}")


def as_sentences(table: Table) -> Table:
    """For a command that wants texts, a file that is named as CoNLL has one for each sentence."""
    if table.format in ("text", "csv") and table.reading.data_format == "auto" and files.suffix(table.path) in NAMED:
        sentences = ((" ".join(each.get("tokens")), each.where) for each in read_conll(table, needs_tags=False))
        table.replace_records(Record({"text": text}, where, is_bare=True) for text, where in sentences)
        table.format = "conll"
    return table
