"""What to call each token. One that holds only part of a character is named by its bytes."""

import functools
import re
from collections.abc import Callable, Collection
from typing import Any

from transformer.text.tokenizer import BYTE_TOKEN, REPLACEMENT, Tokenizer

# A byte-level vocabulary spells a visible byte as itself, and the others as the characters from U+0100 on.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = sorted(set(range(256)) - set(_VISIBLE))
BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {chr(256 + place): byte for place, byte in enumerate(_OTHERS)}


def piece_reader(tokenizer: Tokenizer) -> Callable[[int], str]:
    """A function from an id to what that token adds to the middle of a text."""
    special = set(tokenizer.special_ids.values())
    decode = functools.partial(tokenizer.backend.decode, skip_special_tokens=False)

    @functools.cache
    def piece(number: int) -> str:
        text = decode([number])
        if REPLACEMENT not in text:
            # Many decoders drop a text's first space, so the token is read after a copy of itself.
            text = text if number in special else decode([number, number])[len(text) :]
            return text or f"<{number}>"
        name = tokenizer.backend.id_to_token(number) or text
        if BYTE_TOKEN.fullmatch(name) or not set(name) <= BYTE_OF.keys():
            return name
        text = bytes(BYTE_OF[letter] for letter in name).decode(errors="surrogateescape")
        return re.sub("[\udc80-\udcff]", lambda stray: f"<0x{ord(stray[0]) & 255:02X}>", text)

    return piece


def text_pieces(text: str, encoding: Any, piece: Callable[[int], str]) -> list[str]:
    """The tokens of a known text, with its own spaces. A whole character stands for each of its parts."""
    pieces, previous_end = [""], 0
    for number, (start, end), added in zip(encoding.ids, encoding.offsets, encoding.special_tokens_mask, strict=True):
        name = piece(number)
        if BYTE_TOKEN.search(name) and not text[start:end].isascii():
            name = f"{text[start:end]}…"
        if not added and name.strip():
            follows_space = text[previous_end:end][:1].isspace()
            if not follows_space:  # SentencePiece puts one before the text, and WordPiece's decoder before each word
                name = name.removeprefix(" ")
            elif not name[0].isspace() and not pieces[-1][-1:].isspace():
                name = f" {name}"
        pieces.append(name)
        previous_end = max(previous_end, end)
    return pieces[1:]


def reply_pieces(text: str, ids: list[int], special: Collection[int], piece: Callable[[int], str]) -> list[str]:
    """The tokens that were decoded to `text`. The first has no space unless the text has."""
    pieces = list(map(piece, ids))
    first = next((place for place, number in enumerate(ids) if number not in special), None)
    if first is not None and pieces[first].strip() and not text.startswith(" "):
        pieces[first] = pieces[first].removeprefix(" ")
    return pieces
