"""Which head a classifier's labels need: one class for each text, several labels, or a number."""

import re
import warnings
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from train.data.labels import FLAGS, LabelCounts, as_number, folded, tidy
from train.data.record import quoted
from transformer.errors import UserError

Label = str | tuple[str, ...] | dict[str, bool]  # one, a list of them, or a column of flags for each
FEW_CLASSES = 20
WIDE_RANGE = 1000  # a few whole numbers that span this much are amounts, such as prices
RARE_COUNT, RARE_SHARE = 3, 1 / 200


class Labels(NamedTuple):
    head: str
    names: tuple[str, ...]


def listed(label: Label) -> tuple[str, ...]:
    if isinstance(label, dict):
        return tuple(name for name, is_set in label.items() if is_set)
    return (label,) if isinstance(label, str) else label


def single(label: Label, where: str) -> str:
    if len(labels := listed(label)) != 1:
        raise UserError(f"{where}: there are {len(labels)} labels, and the model predicts exactly one.")
    return labels[0]


def number_of(label: Label, where: str) -> float:
    number = as_number(text := single(label, where))
    if number is None or abs(number) > np.finfo(np.float32).max.item():
        raise UserError(f"{where}: the label must be a number, and it is {quoted(text)}.")
    return number


class LabelSurvey(LabelCounts):
    """The labels of a classifier's records, each given with its place."""

    def __init__(self, records: Iterable[tuple[Label, str]]) -> None:
        super().__init__()
        self.size, self.has_lists, self.has_repeats = 0, False, False
        self.widths: set[int] = set()
        self.start = ""
        for label, where in records:
            labels = listed(label)
            self.add(label if isinstance(label, dict) else (), where, count=0)
            self.add(labels, where)
            self.widths.add(len(labels))
            self.size, self.start = self.size + 1, self.start or where
            if not isinstance(label, str):
                self.has_lists, self.has_repeats = True, self.has_repeats or len(set(map(tidy, labels))) < len(labels)

    @property
    def flag_width(self) -> int:
        """The length of lists such as [0, 1, 1], which have a flag for each label. 0 if the lists are not such."""
        are_flags = len(self.widths) == 1 and min(self.widths) > 1 and all(folded(x) in FLAGS for x in self.counts)
        return min(self.widths) if are_flags else 0

    def drop_unlabelled(self, names: Sequence[str]) -> None:
        """SNLI and others write -1 for no label. Among as many numbers as `names`, it may well be a class."""
        marks = [label for label in self.counts if tidy(label) == "-1"]
        are_positions = not any(folded(label) in map(folded, names) for label in self.counts)
        is_a_scale = are_positions and 1 < len(set(map(tidy, self.counts))) <= len(names)
        if len(names) > 1 and "-1" not in names and not self.has_lists and not is_a_scale:
            for label in marks:
                del self.counts[label], self.first[label]

    def suits(self, labels: Labels) -> bool:
        """Whether a model with these labels can be scored on the records."""
        if labels.head == "multilabel" and self.flag_width == len(labels.names):
            return True
        if labels.head != "multilabel" and self.widths != {1}:
            return False
        if labels.head == "regression":
            return all(as_number(label) is not None for label in self.counts)
        return None not in self.places_in(labels.names).values()

    def find(self, head: str | None, scattered: str | None, refuses: bool) -> Labels:
        """What a model must predict to learn these records, with that `head` if the user named one.

        `scattered` is the head for a few whole numbers that lie far apart, if that is known. Unless it `refuses`, a
        label that looks like a mistake gets only a warning.
        """
        head = head or self._head(scattered)
        if head == "regression":
            if len({np.float32(number_of(label, where)) for label, where in self.first.items()}) == 1:
                raise UserError(f"Every label is {next(iter(self.first))}, from {self.start} on. They must differ.")
            return Labels(head, ("score",))
        if head == "multilabel" and self.flag_width:
            return Labels(head, tuple(map(str, range(self.flag_width))))
        names = self.names()
        if not self.counts.total():
            raise UserError(f"Every list of labels is empty, from {self.start} on.")
        if len(names) == 1 and (head == "classifier" or 0 not in self.widths):
            raise UserError(
                f"There is only one class: every label is {names[0]!r}, from {self.start} on. "
                "A classifier needs examples of two or more."
            )
        if head == "classifier":
            self._check_classes(names, refuses)
        self._check_strays(names, refuses, counts_matter=head == "classifier")
        return Labels(head, names)

    def _head(self, scattered: str | None) -> str:
        if self.has_lists:
            return "multilabel"
        numbers = {label: as_number(label) for label in self.counts}
        values = {number for number in numbers.values() if number is not None}
        has_fraction = not all(value.is_integer() for value in values)
        if None in numbers.values() or not values:
            words = sum(number is None for number in numbers.values())
            # A stray word among many scores is a mistake, which `number_of` will point to.
            return "regression" if has_fraction and len(values) > 2 * words else "classifier"
        if has_fraction:
            return "regression"
        counts_up = min(values) in (-1, 0, 1) and len(values) > 0.9 * max(values) and self.size >= 2 * len(values)
        is_few, span = len(values) <= FEW_CLASSES, max(values) - min(values)
        if counts_up or (is_few and span <= max(FEW_CLASSES, 2 * len(values))):
            return "classifier"
        if is_few and scattered is not None:
            return scattered
        codes = ",".join(sorted(set(map(tidy, numbers))))
        as_classes = f"pass --model.head classifier --model.labels {codes}" if is_few else "write them as names, as c17"
        if is_few and span < WIDE_RANGE:
            raise UserError(
                f"The labels are {len(values)} whole numbers from {min(values):.0f} to {max(values):.0f}. Are they "
                f"amounts or codes? For amounts, pass --model.head regression --model.labels score. For codes, "
                f"{as_classes}."
            )
        warnings.warn(
            f"The labels are {len(values):,} different whole numbers, so the model learns to predict a number. "
            f"If they are classes, {as_classes}.",
            stacklevel=3,
        )
        return "regression"

    def _check_strays(self, names: tuple[str, ...], refuses: bool, counts_matter: bool) -> None:
        """A slip of the hand makes a class of its own: "good." beside "good", a word among numbers, or one N/A."""
        known = set(map(folded, names))
        strays = {name: f"beside {bare!r}" for name in known if (bare := name.rstrip(".,;:")) != name and bare in known}
        words = [name for name in known if as_number(name) is None]
        if not strays:
            refuses = False  # "5+" beside 1 to 4 is no slip
            if 2 * len(words) < len(known):
                strays = dict.fromkeys(words, "beside classes that are numbers")
            totals = dict.fromkeys(known, 0)
            for label, count in self.counts.items():
                totals[folded(label)] += count
            for name, count in totals.items():
                if counts_matter and count <= RARE_COUNT and count < RARE_SHARE * self.size:
                    strays.setdefault(name, f"though only {count} of {self.size:,} records have it")
        if stray := next((label for label in self.first if folded(label) in strays), None):
            problem = f"{self.first[stray]}: {quoted(stray)} is read as a class of its own, {strays[folded(stray)]}."
            _report(problem, refuses)

    def _check_classes(self, names: tuple[str, ...], refuses: bool) -> None:
        for name in names:
            parts = [part.strip() for part in re.split("[,;|]", name)]
            if len(parts) > 1 and set(parts).intersection(names):
                _report(f'{quoted(name)} is read as one class. Write several labels as a list: ["a", "b"].', refuses)
                break
        if len(names) > max(FEW_CLASSES, self.size // 2):
            _report(f"There are {len(names):,} classes in {self.size:,} records, as if the labels were ids.", refuses)
        if {"-1", "0", "1", "2"} <= set(names) and "-2" not in names:
            advice = "If it marks records with no label, name the classes with --model.labels, and those are skipped."
            warnings.warn(f"The label -1 is read as a class. {advice}", stacklevel=3)


def _report(problem: str, refuses: bool) -> None:
    if refuses:
        raise UserError(f"{problem} If the labels are meant as they are, name their field with --label-field.")
    warnings.warn(problem, stacklevel=4)
