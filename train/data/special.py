"""Special tokens that are typed in a corpus, such as the <|endoftext|> between TinyStories' tales."""

import itertools
import operator
import re
import warnings
from collections.abc import Iterable, Iterator

from transformer.text.tokenizer import END, Tokenizer, any_of


def keep_whole(blocks: Iterable[str], names: re.Pattern[str], longest: int) -> Iterator[str]:
    """The same text, in blocks that part no match of `names`. None is over `longest` characters."""
    pending = ""
    for block in blocks:
        if len(pending) > longest:
            cut = len(pending) - longest  # a match that starts before here is all in `pending`
            for found in names.finditer(pending):
                if found.start() < cut < found.end():
                    cut = found.start()
            yield pending[:cut]
            pending = pending[cut:]
        pending += block
    yield pending


class TypedTokens:
    """Reads a corpus's blocks for special tokens, and remembers the first that stays text."""

    def __init__(self, tokenizer: Tokenizer, parse_special: bool) -> None:
        self.parsed = set(tokenizer.special_ids) if parse_special else set()
        self.ends = self.parsed & {END, tokenizer.role("eos_token")}
        names = set(tokenizer.special_ids)
        if tokenizer.backend.token_to_id(END) is None:  # people type it whatever their tokenizer
            names.add(END)
        self.pattern, self.longest = any_of(names), max(map(len, names), default=0)
        self.unparsed: str | None = None

    def watch(self, blocks: Iterable[str]) -> Iterator[str]:
        """The same text, with each special token inside one block."""
        for block in keep_whole(blocks, self.pattern, self.longest):
            if self.unparsed is None:
                typed = (found[0] for found in self.pattern.finditer(block))
                self.unparsed = next((name for name in typed if name not in self.parsed), None)
            yield block

    def split(self, blocks: Iterable[str]) -> Iterator[Iterator[str]]:
        """The blocks of each document in a text. One ends after each end token that is parsed."""
        for _, document in itertools.groupby(self._numbered(blocks), operator.itemgetter(0)):
            yield (text for _, text in document)

    def _numbered(self, blocks: Iterable[str]) -> Iterator[tuple[int, str]]:
        number = 0
        for block in self.watch(blocks):
            start = 0
            for found in self.pattern.finditer(block) if self.ends else ():
                if found[0] in self.ends:
                    yield number, block[start : found.end()]
                    number, start = number + 1, found.end()
            if start < len(block) or number == 0:
                yield number, block[start:]


def warn_unparsed(name: str | None, tokenizer: Tokenizer) -> None:
    if name is None:
        return
    if name in tokenizer.special_ids:
        advice = "To read it as the special token, tokenise with --parse-special."
    elif (end := tokenizer.role("eos_token")) is not None:
        advice = f"This tokenizer's end token is {end}: write that instead, and tokenise with --parse-special."
    else:
        advice = "This tokenizer has no end token. A run from scratch gets one if you start it with --parse-special."
    warnings.warn(f"The data holds {name}, which is read as plain text. {advice}", stacklevel=1)


def note_typed_token(texts: Iterable[str], tokenizer: Tokenizer) -> None:
    """For the commands that take their text on the command line, and have no switch."""
    for text in texts:
        if found := tokenizer.special_pattern.search(text):
            warnings.warn(f"{found[0]} is read as plain text, not as the special token.", stacklevel=2)
            return
