"""Building a character, byte or BPE tokenizer, or fetching one that exists."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from train.data.documents import Document
from transformer.convert.hf import hub
from transformer.convert.hf.generation import GENERATION, end_ids, read_generation
from transformer.convert.hf.keys import read_optional
from transformer.convert.hf.tokenizer_files import TOKENIZER_FILES, read_tokenizer_folder
from transformer.errors import UserError
from transformer.storage import checkpoint
from transformer.storage.bucket import in_bucket
from transformer.storage.copies import local_copy
from transformer.storage.files import any_path
from transformer.storage.run_folder import RunFolder
from transformer.text.tokenizer import END, MASK, CharacterSet, Tokenizer, has_template, read_tokenizer

T = TypeVar("T")
KINDS = ("char", "byte", "bpe")
BPE_SIZE = 4096
BPE_SAMPLE = 2**24  # characters; the trainer's memory grows with them
BPE_PIECE = 2**11  # and its time with the square of a word's length


def byte_symbols() -> list[str]:
    """The character that stands for each byte in a byte-level vocabulary."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    substitutes = (symbol for symbol in alphabet if ord(symbol) > 255)
    return [chr(byte) if chr(byte) in alphabet else next(substitutes) for byte in range(256)]


def texts_of(documents: Iterable[Document]) -> Iterator[str]:
    for document in documents:
        if document.prompt:
            yield document.prompt
        yield from document.blocks


def _special_tokens(end: bool, masked: bool) -> list[str]:
    wanted = {END: end, MASK: masked}
    return [token for token, is_wanted in wanted.items() if is_wanted]


def _finish(backend: tokenizers.Tokenizer, special: list[str]) -> Tokenizer:
    backend.add_special_tokens(special)
    return Tokenizer(backend.to_str())


class Alphabet(NamedTuple):
    """What a character tokenizer must know of some documents."""

    characters: set[str]
    texts: int  # documents and prompts

    def followed_by(self, other: "Alphabet") -> "Alphabet":
        return Alphabet(self.characters | other.characters, self.texts + other.texts)


def alphabet_of(documents: Iterable[Document]) -> Alphabet:
    found, texts = CharacterSet(), 0
    for document in documents:
        texts += 1 + (document.prompt is not None)
        for text in texts_of([document]):
            found.update(found.missing(text))
    return Alphabet(found.characters, texts)


def alphabet_tokenizer(alphabets: Sequence[Alphabet], masked: bool) -> Tokenizer:
    """One id per character of any alphabet. It has an end token only if there are documents to part."""
    characters = {character for alphabet in alphabets for character in alphabet.characters}
    parted = any(alphabet.texts > 1 for alphabet in alphabets)
    backend = tokenizers.Tokenizer(models.BPE({c: i for i, c in enumerate(sorted(characters))}, []))
    backend.decoder = decoders.Fuse()
    return _finish(backend, _special_tokens(parted, masked))


def _byte_level(model: models.BPE) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend


def byte_tokenizer(masked: bool) -> Tokenizer:
    model = models.BPE({symbol: byte for byte, symbol in enumerate(byte_symbols())}, [])
    return _finish(_byte_level(model), _special_tokens(end=True, masked=masked))


def bpe_pieces(texts: Iterable[str]) -> Iterator[str]:
    return (text[i : i + BPE_PIECE] for text in texts for i in range(0, len(text), BPE_PIECE))


def sample(pieces: Iterable[T], length: Callable[[T], int]) -> list[T]:
    """Evenly spaced pieces of a corpus of unknown size, at most BPE_SAMPLE characters in all."""
    kept: list[T] = []
    stride, held = 1, 0
    for number, piece in enumerate(pieces):
        if number % stride == 0:
            kept.append(piece)
            held += length(piece)
        if held > BPE_SAMPLE:
            kept, stride = kept[::2], 2 * stride
            held = sum(map(length, kept))
    return kept


def bpe_tokenizer(texts: Iterable[str], size: int, masked: bool) -> Tokenizer:
    special = _special_tokens(end=True, masked=masked)
    if size < 256 + len(special):
        raise UserError(
            f"A BPE vocabulary holds all 256 bytes, so model.vocab_size must be at least {256 + len(special)}."
        )
    backend = _byte_level(models.BPE())
    trainer = trainers.BpeTrainer(vocab_size=size - len(special), initial_alphabet=byte_symbols(), show_progress=False)
    backend.train_from_iterator(texts, trainer)
    return _finish(backend, special)


def _with_chat_ends(tokenizer: Tokenizer, folder: Path) -> Tokenizer:
    """The token that ends a chat's turn is often named only beside the model's generation settings."""
    if has_template(tokenizer):
        generation = read_generation(folder, read_optional(folder / "config.json"))
        tokenizer.settings["end_ids"] = end_ids(generation.get("eos_token_id"), folder)
    return tokenizer


def fetch_tokenizer(source: str) -> Tokenizer:
    """From a tokenizer.json, a folder that holds one, or a Hub name."""
    path = any_path(source)
    if (path / checkpoint.MANIFEST).is_file():
        stored = checkpoint.stored_tokenizer(path, checkpoint.read_manifest(path))
        if stored is not None:
            return stored
    if RunFolder(path).exists:
        return read_tokenizer(path / "tokenizer.json", RunFolder(path).read()["tokenizer"])
    try:
        if path.is_file():
            return read_tokenizer(path)
        if in_bucket(path):
            path = local_copy(path, lambda name: "/" not in name and name.endswith((".json", ".txt", ".jinja")))
        folder = path if path.exists() else hub.download(source, [*TOKENIZER_FILES, GENERATION], partial=True)
        return _with_chat_ends(read_tokenizer_folder(folder), folder)
    except UserError as error:
        raise UserError(f"--tokenizer takes {', '.join(KINDS)}, a path or a Hub name. {error}") from None
