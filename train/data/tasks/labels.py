"""Whether labels are classes, several labels or a number, and the arrays that a loss takes."""

import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from train.data.tasks.labelled import Labelled
from train.data.tasks.names import Placed, as_number, distinct_names, folded, match_names, tidy
from transformer.errors import UserError

Kind = Literal["classes", "several", "number"]
FEW_CLASSES = 20
WIDE_RANGE = 1000  # a few whole numbers that span this much are amounts, such as prices
FLAGS = {"0": 0.0, "1": 1.0, "false": 0.0, "true": 1.0}


class Labels(NamedTuple):
    kind: Kind
    names: tuple[str, ...] = ()


def _listed(example: Labelled) -> tuple[str, ...]:
    return example.label if isinstance(example.label, tuple) else (example.label,)


def _placed(examples: Sequence[Labelled]) -> Iterator[Placed]:
    return ((label, example.where) for example in examples for label in _listed(example))


def _flag_width(examples: Sequence[Labelled]) -> int:
    """The length of lists such as [0, 1, 1], which have a flag for each label. 0 if the lists are not such."""
    widths = {len(_listed(example)) for example in examples}
    if len(widths) > 1 or min(widths) < 2 or not all(folded(label) in FLAGS for label, _ in _placed(examples)):
        return 0
    return min(widths)


def _kind(examples: Sequence[Labelled], scattered: Kind | None) -> Kind:
    if any(isinstance(example.label, tuple) for example in examples):
        return "several"
    numbers = {label: as_number(label) for label, _ in set(_placed(examples))}
    values = {number for number in numbers.values() if number is not None}
    has_fraction = not all(value.is_integer() for value in values)
    if None in numbers.values():
        words = sum(number is None for number in numbers.values())
        # A stray word among many scores is a mistake, which `encode_labels` will point to.
        return "number" if has_fraction and len(values) > 2 * words else "classes"
    if has_fraction:
        return "number"
    counts_up = min(values) in (-1, 0, 1) and len(values) > 0.9 * max(values) and len(examples) >= 2 * len(values)
    is_few, span = len(values) <= FEW_CLASSES, max(values) - min(values)
    if counts_up or (is_few and span <= max(FEW_CLASSES, 2 * len(values))):
        return "classes"
    if is_few and scattered is not None:
        return scattered
    codes = ",".join(sorted(set(map(tidy, numbers))))
    as_classes = (
        f"pass --model.head classifier --model.labels {codes}" if is_few else "write them as names, such as c17"
    )
    if is_few and span < WIDE_RANGE:
        raise UserError(
            f"The labels are {len(values)} whole numbers from {min(values):.0f} to {max(values):.0f}. Are they amounts "
            f"or codes? For amounts, pass --model.head regression --model.labels score. For codes, {as_classes}."
        )
    warnings.warn(
        f"The labels are {len(values):,} different whole numbers, so the model learns to predict a number. "
        f"If they are classes, {as_classes}.",
        stacklevel=3,
    )
    return "number"


def find_labels(
    examples: Sequence[Labelled], kind: Kind | None = None, scattered: Kind | None = None, refuses: bool = True
) -> Labels:
    """What a model must predict to learn these examples.

    `scattered` is the kind of a few whole numbers that lie far apart, if that is known. Unless it `refuses`, a label
    that looks like a mistake gets only a notice.
    """
    kind = kind or _kind(examples, scattered)
    if kind == "number":
        if len(np.unique(_numbers(examples))) == 1:
            raise UserError(f"Every label is {examples[0].label}, from {examples[0].where} on. They must differ.")
        return Labels(kind)
    if kind == "several" and (width := _flag_width(examples)):
        return Labels(kind, tuple(map(str, range(width))))
    names = distinct_names(_placed(examples))
    if not names:
        raise UserError(f"Every list of labels is empty, from {examples[0].where} on.")
    if len(names) == 1 and (kind == "classes" or all(map(_listed, examples))):
        raise UserError(
            f"There is only one class: every label is {names[0]!r}, from {examples[0].where} on. "
            "A classifier needs examples of two or more."
        )
    if kind == "classes":
        _check_classes(names, len(examples), refuses)
    _check_strays(names, examples, refuses)
    return Labels(kind, names)


def _report(problem: str, refuses: bool) -> None:
    if refuses:
        raise UserError(f"{problem} If the labels are meant as they are, name their field with --label-field.")
    warnings.warn(problem, stacklevel=4)


def _check_strays(names: tuple[str, ...], examples: Sequence[Labelled], refuses: bool) -> None:
    """A slip of the hand makes a class of its own: a word among numbers, or "good." beside "good"."""
    known = set(map(folded, names))
    strays = {name: repr(bare) for name in known if (bare := name.rstrip(".,;:")) != name and bare in known}
    words = [name for name in known if as_number(name) is None]
    if not strays and 2 * len(words) < len(known):
        strays, refuses = dict.fromkeys(words, "classes that are numbers"), False  # "5+" beside 1 to 4 is no slip
    if strays:
        label, where = next((label, where) for label, where in _placed(examples) if folded(label) in strays)
        beside = strays[folded(label)]
        _report(f"{where}: {label[:60]!r} is read as a class of its own, beside {beside}.", refuses)


def _check_classes(names: tuple[str, ...], count: int, refuses: bool) -> None:
    for name in names:
        parts = [part.strip() for part in re.split("[,;|]", name)]
        if len(parts) > 1 and set(parts).intersection(names):
            _report(f'{name!r} is read as one class. Write several labels as a list: ["a", "b"].', refuses)
            break
    if len(names) > max(FEW_CLASSES, count // 2):
        _report(f"There are {len(names):,} classes in {count:,} records, as if the labels were ids.", refuses)
    if {"-1", "0", "1", "2"} <= set(names) and "-2" not in names:
        warnings.warn("The label -1 is read as a class. If it marks records with no label, remove them.", stacklevel=3)


def _single(example: Labelled) -> str:
    labels = _listed(example)
    if len(labels) != 1:
        raise UserError(f"{example.where}: there are {len(labels)} labels, and the model predicts exactly one.")
    return labels[0]


def _numbers(examples: Sequence[Labelled]) -> np.ndarray:
    numbers = []
    for example in examples:
        number = as_number(_single(example))
        if number is None or abs(number) > np.finfo(np.float32).max.item():
            raise UserError(f"{example.where}: the label must be a number, and it is {_single(example)[:60]!r}.")
        numbers.append(number)
    return np.array(numbers, np.float32)


def encode_labels(examples: Sequence[Labelled], labels: Labels) -> np.ndarray:
    """Classes as int32 [N], several labels as float32 [N, labels], or numbers as float32 [N]."""
    if labels.kind == "number":
        return _numbers(examples)
    if labels.kind == "several" and (width := _flag_width(examples)):
        if width == len(labels.names):
            return np.array([[FLAGS[folded(flag)] for flag in _listed(each)] for each in examples], np.float32)
        if any(len(set(map(tidy, _listed(example)))) < width for example in examples):
            raise UserError(f"{examples[0].where}: there are {width} flags, for {len(labels.names)} labels.")
    index = match_names(_placed(examples), labels.names)
    if labels.kind == "classes":
        return np.array([index[_single(example)] for example in examples], np.int32)
    flags = np.zeros((len(examples), len(labels.names)), np.float32)
    for row, example in zip(flags, examples, strict=True):
        row[[index[label] for label in _listed(example)]] = 1
    return flags


def are_among(examples: Sequence[Labelled], names: Sequence[str]) -> bool:
    known = set(map(folded, names))
    return all(folded(label) in known for label, _ in _placed(examples))


def fits(examples: Sequence[Labelled], labels: Labels) -> bool:
    """Whether a model with these labels can be scored on the examples."""
    try:
        with warnings.catch_warnings(action="ignore"):
            encode_labels(examples, labels)
    except UserError:
        return False
    return True
