"""Labels as people write them: which spellings are one label, and which of a model's labels each one means."""

import math
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from train.data.record import DECIMAL, NamedClass, quoted
from transformer.errors import UserError, suggest

MISSING = ("", "nan", "NaN", "#N/A", "<NA>", "NULL", "null")  # "none" and "NA" may well be classes
SHEET_ERRORS = ("#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!")
FLAGS = {"0": 0.0, "1": 1.0, "false": 0.0, "true": 1.0}
DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+", re.ASCII)


class NumberedName(str):
    """A label's name, with the class id or the column that it has in the file."""

    number: int


def numbered_name(name: str, number: int) -> NumberedName:
    label = NumberedName(name)
    label.number = number
    return label


def label_text(value: Any, where: str) -> str | None:
    """One label as text, the same from a table as from JSON. None if it is missing."""
    if isinstance(value, NamedClass):
        return numbered_name(value.name, int(value))
    if isinstance(value, list | dict):
        raise UserError(f"{where}: a label must be a name or a number, or a list of them. Found {str(value)[:40]}.")
    text = "" if value is None else str(value)
    if text.strip() in SHEET_ERRORS:
        raise UserError(f"{where}: the label is a spreadsheet error, {text.strip()}. Fix it, or remove the record.")
    return None if text.strip() in MISSING else text


def label_texts(values: Iterable[Any], where: str) -> tuple[str, ...]:
    """The labels of a list, in which none may be missing."""
    labels = [label_text(value, where) for value in values]
    if None in labels:
        raise UserError(f"{where}: a label in the list is missing. Give it one, or remove the record.")
    return tuple(label for label in labels if label is not None)


def as_number(label: str) -> float | None:
    text = unicodedata.normalize("NFKC", label).strip()
    if DECIMAL_COMMA.fullmatch(text):  # as spreadsheets write it in much of the world
        text = text.replace(",", ".")
    if DECIMAL.fullmatch(text) and math.isfinite(float(text)):
        return float(text)
    return None


def tidy(label: str) -> str:
    """Without outer spaces, and with 1.0 as 1: pandas writes whole numbers so once a column has had a gap."""
    return re.sub(r"^([-+]?\d+)[.,]0+$", r"\1", label.strip())


def folded(label: str) -> str:
    """The same for spellings that differ in case, in spaces, or in how Unicode writes a letter."""
    return "".join(tidy(unicodedata.normalize("NFKC", label)).casefold().split())


def listing(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:60]) for name in names[:12]) + (
        f" and {len(names) - 12:,} more" if len(names) > 12 else ""
    )


class LabelCounts:
    """The different labels of some records. Its memory grows with those, and not with the records."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.first: dict[str, str] = {}  # where each was first seen

    def add(self, labels: Iterable[str], where: str, count: int = 1) -> None:
        for label in labels:
            self.counts[label] += count
            self.first.setdefault(label, where)

    def names(self) -> tuple[str, ...]:
        """In order. Of those that differ only in case or spaces, the commonest stands for all."""
        spellings: dict[str, list[str]] = {}
        for label, _ in self.counts.most_common():
            spellings.setdefault(folded(label), []).append(label)
        for usual, *others in spellings.values():
            if others and as_number(usual) is None:
                warnings.warn(
                    f"The labels {listing([usual, *others])} differ only in case or spaces, and are all read as "
                    f"{tidy(usual)!r}. See {self.first[others[0]]}.",
                    stacklevel=2,
                )
        chosen = [group[0] for group in spellings.values()]
        return tuple(str(tidy(label)) for label in sorted(chosen, key=_order))

    def places_in(self, names: Sequence[str]) -> dict[str, int | None]:
        """Each label's place: by name, or if none is a name and all are numbers, by number. None for one with none."""
        exact = {name: index for index, name in enumerate(names)}
        loose = {folded(name): index for index, name in enumerate(names)}
        found = {label: exact.get(label, loose.get(folded(label))) for label in self.first}
        # Against the classes 1 to 5, a 0 is an unseen label and not the first of them.
        if any(as_number(name) is not None for name in names) or any(index is not None for index in found.values()):
            return found
        return {label: _position(label, len(names)) for label in self.first}

    def match(self, names: Sequence[str], what: str = "label") -> dict[str, int]:
        """`places_in`, with an error for a label that has no place, and a warning for a loose match."""
        matched = {}
        for label, index in self.places_in(names).items():
            if index is None:
                advice = suggest(label, names) if len(names) > 12 and len(suggest(label, names)) < 200 else ""
                raise UserError(
                    f"{self.first[label]}: the {what} {quoted(label)} is not one that the model has or is trained on. "
                    f"Those are {listing(names)}. {advice}".strip()
                )
            matched[label] = index
        loose = {label: names[index] for label, index in matched.items() if tidy(label) != names[index]}
        meanings = ", ".join(sorted({f"{tidy(label)} is {name!r}" for label, name in loose.items()})[:12])
        if any(folded(label) != folded(name) for label, name in loose.items()):
            warnings.warn(f"The data's {what}s are read as positions among the model's: {meanings}.", stacklevel=2)
        elif loose:
            warnings.warn(f"Labels that differ only in case or spaces are taken as the same: {meanings}.", stacklevel=2)
        return matched


def _order(label: str) -> tuple[float, str]:
    number = label.number if isinstance(label, NumberedName) else as_number(label)
    return (math.inf if number is None else number, folded(label))


def _position(label: str, count: int) -> int | None:
    text = str(label.number) if isinstance(label, NumberedName) else tidy(label)
    text = {"false": "0", "true": "1"}.get(folded(text), text)
    return int(text) if text.isascii() and text.isdigit() and len(text) < 10 and int(text) < count else None
