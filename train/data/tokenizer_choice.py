"""Which tokenizer a new model gets: one that exists, or one that is built from its data."""

import array
import contextlib
import dataclasses
import functools
import json
import warnings
from collections.abc import Iterator, Sequence

from train.data import vocabulary, workers
from train.data.corpus import Corpus, cached
from train.data.tally import recorded_warnings
from train.initial_model import InitialModel
from train.recipe.schema import Recipe, given_keys
from train.stored_run import StoredRun
from transformer.config import Config
from transformer.errors import UserError
from transformer.storage import files
from transformer.text.tokenizer import END, Tokenizer, read_tokenizer


def with_tokenizer(initial: InitialModel, recipe: Recipe, corpora: Sequence[Corpus], stored: StoredRun) -> InitialModel:
    """A pretrained model has its own, and a run that resumes keeps the one that it has."""
    tokenizer = stored.tokenizer(recipe)
    if initial.read is not None:
        return initial if tokenizer is None else dataclasses.replace(initial, tokenizer=tokenizer)
    if tokenizer is None:
        # A built-in recipe's kind of tokenizer gives way to a prepared folder's own.
        is_suggestion = recipe.tokenizer in vocabulary.KINDS and "tokenizer" not in given_keys(recipe)
        choice = None if is_suggestion and corpora[0].tokenizer is not None else recipe.tokenizer
        tokenizer = choose_tokenizer(choice, corpora, initial.config.vocab_size, not initial.config.causal)
    return dataclasses.replace(initial, config=sized(initial.config, tokenizer), tokenizer=tokenizer)


def sized(config: Config, tokenizer: Tokenizer | None) -> Config:
    """The Config with room for all of the tokenizer's ids."""
    if tokenizer is None:
        if config.vocab_size is None:
            raise UserError(
                "Token files do not record which tokenizer made them. Pass --tokenizer, or --model.vocab-size."
            )
        return config
    if (config.vocab_size or tokenizer.vocab_size) < tokenizer.vocab_size:
        raise UserError(
            f"model.vocab_size={config.vocab_size} is below the tokenizer's {tokenizer.vocab_size}. "
            "Raise it or leave it out."
        )
    return config.replace(vocab_size=config.vocab_size or tokenizer.vocab_size)


def choose_tokenizer(choice: str | None, corpora: Sequence[Corpus], size: int | None, masked: bool) -> Tokenizer | None:
    """The tokenizer for training data and any validation data. Bare token files may have none."""
    train = corpora[0]
    kind = "char" if choice is None else choice.lower()
    if kind not in vocabulary.KINDS:
        return vocabulary.fetch_tokenizer(str(choice))
    if train.tokenizer is not None:
        if choice is not None:
            _check_prepared(train.name, train.tokenizer, kind, size)
        return train.tokenizer
    if kind == "byte":
        return vocabulary.byte_tokenizer(masked)
    if not train.is_text:
        if choice is not None:
            warnings.warn(f"--tokenizer {kind} has no effect: it cannot be built from token files.", stacklevel=2)
        return None
    with recorded_warnings():  # tokenising reads the files again, and gives them
        if kind == "char":
            return _char_tokenizer(corpora, masked)
        with cached("tokenizers", type(train).__name__, train.content_key, size, masked) as file:
            with contextlib.suppress(UserError):
                return read_tokenizer(file)
            tokenizer = vocabulary.bpe_tokenizer(_bpe_sample(train), size or vocabulary.BPE_SIZE, masked)
            files.write_text(file, tokenizer.definition)
            return tokenizer


def _bpe_sample(corpus: Corpus) -> list[str]:
    """The same with any number of processes: they measure all the pieces, and then fetch those of the sample."""
    parts = corpus.parts()
    if not parts:
        return vocabulary.sample(_bpe_pieces(corpus), len)
    with workers.map_parts(_piece_lengths, parts) as results:
        pieces = ((part, *piece) for part, lengths in enumerate(results) for piece in enumerate(lengths))
        wanted: list[set[int]] = [set() for _ in parts]
        for part, number, _ in vocabulary.sample(pieces, length=lambda piece: piece[2]):
            wanted[part].add(number)
    with workers.map_parts(_chosen_pieces, parts, wanted) as results:
        return [piece for chosen in results for piece in chosen]


def _bpe_pieces(corpus: Corpus) -> Iterator[str]:
    texts = vocabulary.texts_of(corpus.documents())
    if corpus.reading.parse_special:  # an end token that will be parsed is no text, and must not use up merges
        texts = (text.replace(END, "\n") for text in texts)
    return vocabulary.bpe_pieces(texts)


def _piece_lengths(part: Corpus) -> Sequence[int]:
    return array.array("H", map(len, _bpe_pieces(part)))


def _chosen_pieces(part: Corpus, wanted: set[int]) -> list[str]:
    return [piece for number, piece in enumerate(_bpe_pieces(part)) if number in wanted]


def _alphabet(corpus: Corpus) -> vocabulary.Alphabet:
    if corpus.is_part or not (parts := corpus.parts()):
        return vocabulary.alphabet_of(corpus.documents())
    with workers.map_parts(_alphabet, parts) as alphabets:
        return functools.reduce(vocabulary.Alphabet.followed_by, alphabets)


def _char_tokenizer(corpora: Sequence[Corpus], masked: bool) -> Tokenizer:
    """It must know the validation set's characters too, and any end token that the text spells out."""
    tokenizer = vocabulary.alphabet_tokenizer(list(map(_alphabet, corpora)), masked)
    if not corpora[0].reading.parse_special:
        return tokenizer
    tokenizer.backend.add_special_tokens([END])
    return Tokenizer(tokenizer.backend.to_str())


def _kind_of(tokenizer: Tokenizer) -> str:
    definition = json.loads(tokenizer.definition)
    model = definition["model"]
    if model.get("type") != "BPE":
        return model.get("type", "another")
    if model["merges"]:
        return "bpe"
    return "char" if definition["pre_tokenizer"] is None else "byte"


def _check_prepared(name: str, tokenizer: Tokenizer, kind: str, size: int | None) -> None:
    found = _kind_of(tokenizer)
    if found != kind:
        raise UserError(
            f"{name} was prepared with a {found} tokenizer, not {kind}. "
            f"Leave out --tokenizer, or prepare the text again with --tokenizer {kind}."
        )
    if kind == "bpe" and size is not None and size > tokenizer.vocab_size:
        warnings.warn(
            f"{name} was prepared with {tokenizer.vocab_size:,} tokens, so model.vocab_size={size} only adds unused "
            "rows. For a larger tokenizer, prepare the text again.",
            stacklevel=2,
        )
