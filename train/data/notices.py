"""The reader's notices: each said once, however often the data is read, and kept for when it is cached."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator

MOST = 10  # a folder of a thousand like files would give a thousand


class Notices:
    def __init__(self) -> None:
        self.said: set[str] = set()

    def say(self, messages: Iterable[str]) -> None:
        for message in messages:
            if message not in self.said:
                self.said.add(message)
                warnings.warn(message, stacklevel=2)

    @contextlib.contextmanager
    def gathered(self) -> Iterator[list[str]]:
        """Hold back the block's notices until it ends. They are then said, and put in the list."""
        messages: list[str] = []
        with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
            yield messages
        distinct = list(dict.fromkeys(str(each.message) for each in caught))
        messages += distinct[:MOST]
        if len(distinct) > MOST:
            messages.append(f"There are {len(distinct) - MOST:,} more notices about the data's files.")
        self.say(messages)
