"""One warning for all the records that share a fate, and warnings that must be kept to be repeated elsewhere."""

import contextlib
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from transformer.plurals import counted

Note = Callable[[str, str], None]  # takes a message, with {} for the count, and the record's place


def unnoted(message: str, where: str) -> None:
    """The Note of a first look at records that are read again."""


@contextlib.contextmanager
def tally() -> Iterator[Note]:
    """Count each message that the block notes, and warn of each at its end."""
    counts: Counter[str] = Counter()
    first: dict[str, str] = {}

    def note(message: str, where: str) -> None:
        counts[message] += 1
        first.setdefault(message, where)

    yield note
    for message, count in counts.items():
        warnings.warn(f"{counted(count, message)}. The first is {first[message]}.", stacklevel=1)


@contextlib.contextmanager
def recorded_warnings() -> Iterator[list[str]]:
    """Hold back the block's warnings, for a cache or for a parent process. The list is filled at its end."""
    messages: list[str] = []
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        yield messages
    messages += dict.fromkeys(str(each.message) for each in caught)


def warn_again(messages: Iterable[str]) -> None:
    for message in messages:
        warnings.warn(message, stacklevel=2)
