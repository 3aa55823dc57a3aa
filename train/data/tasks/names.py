"""Labels as people write them: which spellings are one label, and which of a model's labels each means."""

import math
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence

from train.data.tasks.labelled import NumberedName
from train.data.tasks.rows import DECIMAL
from transformer.errors import UserError, suggest

Placed = tuple[str, str]  # a label, and where it is
DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+", re.ASCII)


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
    return ", ".join(map(repr, names[:12])) + (f" and {len(names) - 12:,} more" if len(names) > 12 else "")


def distinct_names(labels: Iterable[Placed]) -> tuple[str, ...]:
    """In order. Of those that differ only in case or spaces, the commonest stands for all."""
    counts: Counter[str] = Counter()
    first_place: dict[str, str] = {}
    for label, where in labels:
        counts[label] += 1
        first_place.setdefault(label, where)
    spellings: dict[str, list[str]] = {}
    for label, _ in counts.most_common():
        spellings.setdefault(folded(label), []).append(label)
    for usual, *others in spellings.values():
        if others and as_number(usual) is None:
            warnings.warn(
                f"The labels {listing([usual, *others])} differ only in case or spaces, and are all read as "
                f"{tidy(usual)!r}. See {first_place[others[0]]}.",
                stacklevel=2,
            )
    chosen = [group[0] for group in spellings.values()]
    return tuple(str(tidy(label)) for label in sorted(chosen, key=_order))


def _order(label: str) -> tuple[float, str]:
    number = label.number if isinstance(label, NumberedName) else as_number(label)
    return (math.inf if number is None else number, folded(label))


def _position(label: str) -> int | None:
    if isinstance(label, NumberedName):
        return label.number
    text = {"false": "0", "true": "1"}.get(folded(label), tidy(label))
    return int(text) if text.isascii() and text.isdigit() and len(text) < 10 else None


def match_names(labels: Iterable[Placed], names: Sequence[str], what: str = "label") -> dict[str, int]:
    """Each label's place in `names`: by name, or if none is a name and all are numbers, by number."""
    first_place: dict[str, str] = {}
    for label, where in labels:
        first_place.setdefault(label, where)
    exact = {name: index for index, name in enumerate(names)}
    loose = {folded(name): index for index, name in enumerate(names)}
    found = {label: exact.get(label, loose.get(folded(label))) for label in first_place}
    # Against the classes 1 to 5, a 0 is an unseen label and not the first of them.
    has_numbers = any(as_number(name) is not None for name in names)
    if not has_numbers and all(index is None for index in found.values()):
        found = {label: _position(label) for label in first_place}
        if found and all(index is not None and index < len(names) for index in found.values()):
            meanings = [f"{tidy(label)} is {names[index or 0]!r}" for label, index in found.items()]
            shown = ", ".join(sorted(set(meanings))[:12])
            warnings.warn(f"The data's {what}s are read as positions among the model's: {shown}.", stacklevel=2)
    matched = {}
    for label, index in found.items():
        if index is None or index >= len(names):
            advice = suggest(label, names) if len(names) > 12 and len(suggest(label, names)) < 200 else ""
            raise UserError(
                f"{first_place[label]}: the {what} {label[:60]!r} is not one that the model has or is trained on. "
                f"Those are {listing(names)}. {advice}".strip()
            )
        matched[label] = index
    _note_spellings(matched, names, first_place)
    return matched


def _note_spellings(matched: dict[str, int], names: Sequence[str], first_place: dict[str, str]) -> None:
    respelled = [
        label
        for label, index in matched.items()
        if label != names[index] and folded(label) == folded(names[index]) and as_number(label) is None
    ]
    if respelled:
        label = respelled[0]
        warnings.warn(
            f"Labels that differ only in case or spaces are taken as the same, such as {label!r} and "
            f"{names[matched[label]]!r} ({first_place[label]}).",
            stacklevel=2,
        )
