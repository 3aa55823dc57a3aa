"""CoNLL files: a word and its tag in each line, and an empty line after each sentence."""

import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from train.data import files
from transformer.errors import UserError

COMMENT = re.compile(r"# ?[\w.]+( \w+)? ?[=:] |# (newdoc|newpar|id)\b")
UNIVERSAL_WIDTH = 10  # CoNLL-U has a number, the word, its lemma and its part of speech, and six more
SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio")
WORDS = ("token", "tokens", "word", "words")
TAGS = ("tags", "ner_tags", "labels", "label", "tag", "ner", "upos", "pos_tags")


class Line(NamedTuple):
    number: int
    word: str
    tag: str


def _cells(line: str) -> list[str]:
    """Only tabs and plain spaces separate: a word may be, or hold, a space of another kind."""
    line = line.strip(" \t")
    return [cell.strip(" ") for cell in re.split("\t+" if "\t" in line else " +", line)] if line else []


def looks_like_conll(path: Path, encoding: str | None, tags: Collection[str]) -> bool:
    """Whether its name says so, or its lines end in tags. Otherwise each line is a sentence."""
    if files.suffix(path) in SUFFIXES:
        return True
    lines = itertools.islice(files.read_aligned_lines(path, encoding), 200)
    rows = [cells for line in lines if not COMMENT.match(line) and (cells := _cells(line))]
    tagged = [len(cells) > 1 and (cells[-1] in tags or bool(re.fullmatch(r"O|[BI]-\S+", cells[-1]))) for cells in rows]
    return sum(tagged) > 0.8 * len(rows)


def read_conll(path: Path, encoding: str | None, with_tags: bool = True) -> Iterator[list[Line]]:
    """The word is the first column and the tag the last. Without tags, a word may stand alone."""
    lines = [
        (number, _cells(line))
        for number, line in enumerate(files.read_aligned_lines(path, encoding), 1)
        if not COMMENT.match(line)
    ]
    widths = Counter(len(cells) for _, cells in lines if cells)
    width = max(widths, key=lambda each: (each > 1, widths[each]), default=0)
    sentence: list[Line] = []
    for number, cells in lines:
        is_heading = number == 1 and len(cells) > 1 and cells[0].lower() in WORDS and cells[-1].lower() in TAGS
        if not cells or cells[0] == "-DOCSTART-" or is_heading:
            if sentence:
                yield sentence
            sentence = []
        elif len(cells) == 1 and not with_tags:
            sentence.append(Line(number, cells[0], ""))
        elif len(cells) == 1:
            raise UserError(f"{path}, line {number}: {cells[0][:40]!r} stands alone. A line needs a word and its tag.")
        elif len(cells) != width:
            raise UserError(
                f"{path}, line {number}: this line has {len(cells)} columns, and most have {width}. "
                "A CoNLL file has one word in each line, with its tag last."
            )
        elif width == UNIVERSAL_WIDTH and re.fullmatch(r"\d+([-.]\d+)?", cells[0]):
            if cells[0].isdigit():  # "1-2" and "1.1" are not words of the sentence
                sentence.append(Line(number, cells[1], cells[3]))
        else:
            sentence.append(Line(number, cells[0], cells[-1]))
    if sentence:
        yield sentence
