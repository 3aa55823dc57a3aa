"""A reply's text as its tokens arrive, at a fixed cost for each."""

from collections.abc import Collection, Sequence

from transformer.text.joins import shared_length
from transformer.text.tokenizer import REPLACEMENT, Tokenizer

LOOKBACK = 8  # earlier tokens decoded with a new one, so that a first space or a split character survives
UNFINISHED = 3  # bytes that a character may have without being whole; each decodes to at most one U+FFFD

# transformers' clean_up_tokenization_spaces: each of these, in turn, loses its spaces.
LOOSE = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


def tidies_spaces(tokenizer: Tokenizer) -> bool:
    """As in transformers, a BPE tokenizer's setting is ignored."""
    is_bpe = type(tokenizer.backend.model).__name__ == "BPE"
    return bool(tokenizer.settings.get("clean_up_tokenization_spaces")) and not is_bpe


class TextStream:
    """Half a character, or what may become a stop string, waits for the next token."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        stops: Sequence[str],
        unseen: Collection[int] = (),
        tidy: bool = False,
    ) -> None:
        self.tokenizer, self.stops, self.unseen = tokenizer, stops, unseen
        self.recent = list(prompt[-LOOKBACK:])
        self.known = tokenizer.decode(self.recent)  # the part of `recent`'s text that is accounted for
        self.waiting = ""  # whole characters that a stop string starts with
        self.stopped = False
        self.tidy, self.untidied = tidy, ""

    def add(self, tokens: Sequence[int], last: bool = False) -> str:
        """The text that these tokens settle. After the `last`, nothing waits."""
        new = self._characters(tokens, last)
        text = self.waiting + (self._tidied(new, last) if self.tidy else new)
        found = [text.index(stop) for stop in self.stops if stop in text]
        if found:
            self.stopped = True
            return text[: min(found)]
        settled = len(text) if last else self._possible_stop(text)
        self.waiting = text[settled:]
        return text[:settled]

    def _tidied(self, new: str, last: bool) -> str:
        """A space waits until three more characters show whether it stays."""
        text = self.untidied + new
        end = len(text)
        while not last and " " in text[max(0, end - 3) : end]:
            end = text.rindex(" ", 0, end)
        text, self.untidied = text[:end], text[end:]
        for loose in LOOSE:
            text = text.replace(loose, loose.strip())
        return text

    def _possible_stop(self, text: str) -> int:
        """Where the longest ending of `text` that begins a stop string starts."""
        earliest = len(text) - max(map(len, self.stops), default=0)
        for start in range(max(0, earliest), len(text)):
            if any(stop.startswith(text[start:]) for stop in self.stops):
                return start
        return len(text)

    def _characters(self, tokens: Sequence[int], last: bool) -> str:
        self.recent += [token for token in tokens if token not in self.unseen]
        text = self.tokenizer.decode(self.recent)
        unfinished = 0 if last else min(UNFINISHED, len(text) - len(text.rstrip(REPLACEMENT)))
        whole = text[: len(text) - unfinished]
        if self.known.startswith(whole):
            return ""
        # They differ only if the prompt ended inside a character, which the reply has completed.
        new = whole[shared_length(self.known, whole) :]
        if len(self.recent) > 2 * LOOKBACK:
            self.recent = self.recent[-LOOKBACK:]
            text = self.tokenizer.decode(self.recent)
        self.known = text[: len(text) - unfinished]
        return new
