"""Which tokens make up which word. A tagger labels a word by its first token."""

import functools
import string
import unicodedata

import numpy as np
import tokenizers
from jaxtyping import Bool, Int


def word_of_tokens(encoding: tokenizers.Encoding, ends: Int[np.ndarray, "W"]) -> Int[np.ndarray, "T"]:
    """For words that end at these characters, each token's word. A space belongs to the word after it."""
    starts = [start for start, _ in encoding.offsets]
    return np.minimum(np.searchsorted(ends, starts, side="right"), len(ends) - 1)


def word_starts(text: str, encoding: tokenizers.Encoding) -> Bool[np.ndarray, "T"]:
    """True at the tokens that begin a word. As in BERT, each mark of punctuation is a word.

    Other tokenizers split only at spaces, or not at all, and "Paris," would be one word.
    """
    begins = np.zeros(len(encoding), bool)
    last_word, last_end, last_character = None, 0, " "
    for index, (word, (start, end)) in enumerate(zip(encoding.word_ids, encoding.offsets, strict=True)):
        piece = text[start:end]
        if index and start < last_end:  # more bytes of the same character
            begins[index] = False
        elif not piece.strip():  # a space on its own begins the word that follows it at once
            begins[index] = piece in ("", " ") and bool(text[end : end + 1].strip())
        elif index and begins[index - 1] and last_character.isspace() and not piece[0].isspace():
            begins[index] = False
        else:
            begins[index] = word != last_word or _parts_words(text[start - 1]) or _parts_words(piece[0])
        last_word, last_end, last_character = word, end, piece[-1:] or " "
    return begins


@functools.cache
def _parts_words(character: str) -> bool:
    return character.isspace() or character in string.punctuation or unicodedata.category(character).startswith("P")
