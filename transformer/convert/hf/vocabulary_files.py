"""A tokenizer from the files that came before tokenizer.json: vocab.txt, or vocab.json with merges.txt."""

from pathlib import Path

import tokenizers
from tokenizers import models, pre_tokenizers

from transformer.convert.hf.tokenizer_classes import CLASSES, Settings, token_text
from transformer.errors import UserError
from transformer.storage.files import read_json

WORD_PIECES, TOKENS, MERGES = VOCABULARY_FILES = ["vocab.txt", "vocab.json", "merges.txt"]


def read_vocabulary(folder: Path, class_name: str, settings: Settings) -> str | None:
    """What tokenizer.json would hold. None unless the class is one that we know, and its files are there."""
    known = CLASSES.get(class_name)
    if known is None:
        return None
    settings = {**known.tokens, **settings}
    if known.model is models.WordPiece and (folder / WORD_PIECES).is_file():
        pieces = {piece: number for number, piece in enumerate(_lines(folder / WORD_PIECES)) if piece}
        unknown = token_text(settings["unk_token"])
        if unknown not in pieces:
            return None
        backend = tokenizers.Tokenizer(models.WordPiece(pieces, unk_token=unknown))
    elif known.byte_level and (folder / TOKENS).is_file() and (folder / MERGES).is_file():
        backend = tokenizers.Tokenizer(_byte_pairs(folder))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel()
    else:
        return None
    if not known.fits(backend, settings):
        return None
    for name, step in known.steps(backend, settings).items():
        setattr(backend, name, step)
    return backend.to_str()


def _byte_pairs(folder: Path) -> models.BPE:
    tokens = read_json(folder / TOKENS)
    lines = [line for line in _lines(folder / MERGES) if line and not line.startswith("#version")]
    merges = [(first, second) for first, _, second in (line.partition(" ") for line in lines)]
    try:
        return models.BPE(tokens, merges)
    except Exception as error:  # the library raises nothing narrower
        raise UserError(f"{MERGES} and {TOKENS} in {folder} do not fit each other: {error}.") from None


def _lines(file: Path) -> list[str]:
    """Only a newline ends one: other line separators are tokens in some vocabularies."""
    try:
        return file.read_text(encoding="utf-8-sig").removesuffix("\n").split("\n")
    except UnicodeDecodeError:
        raise UserError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
