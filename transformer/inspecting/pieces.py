"""What to call each token. One that holds only part of a character is named by its bytes."""

import functools
import re
from collections.abc import Callable
from typing import Any

from transformer.text.tokenizer import BYTE_TOKEN, REPLACEMENT, Tokenizer

# A byte-level vocabulary spells a visible byte as itself, and the others as the characters from U+0100 on.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = sorted(set(range(256)) - set(_VISIBLE))
BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {chr(256 + place): byte for place, byte in enumerate(_OTHERS)}


def piece_reader(tokenizer: Tokenizer) -> Callable[[int], str]:
    @functools.cache
    def piece(number: int) -> str:
        text = tokenizer.backend.decode([number], skip_special_tokens=False)
        if REPLACEMENT not in text:
            return text or f"<{number}>"
        name = tokenizer.backend.id_to_token(number) or text
        if BYTE_TOKEN.fullmatch(name) or not set(name) <= BYTE_OF.keys():
            return name
        text = bytes(BYTE_OF[letter] for letter in name).decode(errors="surrogateescape")
        return re.sub("[\udc80-\udcff]", lambda stray: f"<0x{ord(stray[0]) & 255:02X}>", text)

    return piece


def text_pieces(text: str, encoding: Any, piece: Callable[[int], str]) -> list[str]:
    """Here the whole character is known, so it stands for each of its parts."""
    pieces = []
    for number, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
        is_part_of_a_character = BYTE_TOKEN.search(piece(number)) and not text[start:end].isascii()
        pieces.append(f"{text[start:end]}…" if is_part_of_a_character else piece(number))
    return pieces
