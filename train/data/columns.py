"""Which fields of a table hold the texts, and which the label: those that the user named, or else the usual ones."""

import warnings
from collections.abc import Container, Sequence
from typing import Any

from train.data.read import Table
from train.data.record import DECIMAL, is_id, plain
from transformer.errors import UserError
from transformer.settings import flag

Names = Sequence[Sequence[str]]  # groups of names that belong together, the best first
LIKELY = ("content", "body", "document", "sentence")  # these stand in for "text", if there is only one of them
LABELS = ("label", "labels")
PAIRS = (
    ("sentence1", "sentence2"),
    ("sentence_1", "sentence_2"),
    ("sentence_a", "sentence_b"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("text1", "text2"),
    ("text_1", "text_2"),
    ("text_a", "text_b"),
    ("text", "text_pair"),
    ("question", "sentence"),
    ("question", "passage"),
    ("query", "passage"),
    ("query", "document"),
    ("query", "text"),
)


def no_field(table: Table, name: str, setting: str) -> UserError:
    return UserError(f"{table.path}: there is no field {name!r}. Choose with {flag(setting)} from: {table.listing}.")


def typed_fields(table: Table, setting: str, counts: Container[int] = (1,)) -> list[str]:
    """The fields that a setting names, as in `--text-field a,b`. None if it names none that applies to this table."""
    typed, is_inherited = getattr(table.reading, setting), setting in table.reading.inherited
    if typed is None or (setting == "text_field" and table.sample[0].is_bare):
        return []
    names = [typed] if table.find(typed) is not None else typed.split(",")
    found = [key for name in names if (key := table.find(name)) is not None]
    is_sound = len(set(found)) == len(names) and len(names) in counts
    if is_inherited:
        used = f"The data is read as it was in training, with {flag(setting)} {typed}."
        warnings.warn(used if is_sound else f"The run read {typed!r}, which does not suit {table.path}.", stacklevel=1)
        return found if is_sound else []
    if len(found) < len(names):
        raise no_field(table, next(name for name in names if table.find(name) is None), setting)
    if not is_sound:
        wanted = " or ".join(str(count) for count in range(1, 4) if count in counts)
        raise UserError(f"{flag(setting)} must name {wanted} different fields, with commas between. It is {typed!r}.")
    return found


def usual_fields(table: Table, groups: Names, taken: Container[str] = ()) -> list[str]:
    """The first group of names that the table has in full."""
    for group in groups:
        keys = [key for name in group if (key := table.find(name)) is not None and key not in taken]
        if len(keys) == len(group):
            return keys
    return []


def _is_number(value: Any) -> bool:
    if isinstance(value, str):
        return bool(DECIMAL.fullmatch(value.strip().replace(",", ".")))
    return isinstance(value, int | float)


def has_no_header(table: Table) -> bool:
    return table.names == [str(number) for number in range(1, len(table.names) + 1)]


def fields_with_words(table: Table, taken: Container[str] = ()) -> list[str]:
    """Those that hold something other than ids and numbers."""
    names = [name for name in table.names if name not in taken and not is_id(name)]
    return [name for name in names if any(isinstance(x, str) and not _is_number(x) for x in table.values(name))]


def text_fields(
    table: Table, first: Names = (), later: Names = (), counts: Container[int] = (1,), taken: Container[str] = ()
) -> list[str]:
    """Those that the user named; or one of the `first` groups, `text`, or one of the `later`; or the only prose."""
    if typed := typed_fields(table, "text_field", counts):
        if both := [name for name in typed if name in taken]:
            raise UserError(f"The field {both[0]!r} is both the text and the label. Name two.")
        return typed
    likely = [[name] for name in LIKELY if table.find(name) is not None]
    if usual := usual_fields(table, [*first, ["text"], *(likely if len(likely) == 1 else ()), *later], taken):
        return usual
    candidates = [name for name in fields_with_words(table, taken) if plain(name) not in LABELS]
    if len(table.names) == 1 and table.names[0] not in taken:
        candidates = table.names
    if len(candidates) <= 1 and (candidates or not table.names):
        return candidates or ["text"]
    # Beside a column of sentences, those of single words are dates, user names and the like.
    prose = [name for name in candidates if any(" " in str(value).strip() for value in table.values(name))]
    if len(prose) == 1 or (len(prose) == 2 and 2 in counts and has_no_header(table)):
        warnings.warn(f"The text of {table.path} is read from {' and '.join(map(repr, prose))}.", stacklevel=1)
        return prose
    pair = ", or two with --text-field A,B," if 2 in counts else ""
    raise UserError(
        f"{table.path}: it is not clear which field holds the text. Choose with --text-field{pair} from: "
        f"{table.listing}."
    )


def label_field(table: Table, usual: Sequence[str]) -> str | None:
    """The one that the user named, or a usual one. In a table with no header, the one column of numbers."""
    if typed := typed_fields(table, "label_field"):
        return typed[0]
    if not has_no_header(table):
        return table.find(*usual)
    found = []
    for name in table.names:
        values = table.values(name)
        counts_rows = len(values) > 2 and len(set(values)) == len(values) and all(str(x).isdigit() for x in values)
        if values and all(map(_is_number, values)) and not counts_rows:
            found.append(name)
    return found[0] if len(found) == 1 else None
