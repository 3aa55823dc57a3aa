"""The sources of a mixture before they are tokenised: their files, their names and their one tokenizer."""

import copy
import itertools
import json
import warnings
from collections.abc import Sequence
from typing import Any

from train.data.corpus import Source
from train.data.overlap import keep_apart, note_repeats
from train.data.records import note_idle_choices, reading_of
from train.recipe.mix import check_counts
from train.recipe.schema import Recipe
from transformer.errors import UserError
from transformer.storage.files import absolute
from transformer.text.tokenizer import Tokenizer


class MixedSources:
    """A Source for each path of `data`, and one for each path of `val_data`."""

    def __init__(self, recipe: Recipe) -> None:
        check_counts(recipe.mix, recipe.data, recipe.val_data)
        reading = reading_of(recipe)
        self.names = short_names(recipe.data)
        self.train = [Source([path], reading, quiet=True) for path in recipe.data]
        self.val = [Source([path], reading, quiet=True) for path in recipe.val_data]
        for train, val in itertools.product(self.train, self.val):
            train.paths, val.paths = keep_apart(train.paths, val.paths, reading.encoding)
        note_repeats([path for source in self.train for path in dict.fromkeys(source.paths)])
        everything = self.train + self.val
        note_idle_choices(reading, [path for source in everything if source.is_text for path in source.paths])
        _require_one_tokenizer(everything)

    def for_tokenizer(self) -> list[Source]:
        """As `choose_tokenizer` takes them: the first decides. Tokens that exist already overrule any text."""
        prepared = [source for source in self.train if source.prepared is not None]
        with_chats = [source for source in prepared if source.prepared and source.prepared.gaps is not None]
        token_files = [source for source in self.train if not source.is_text]
        if ready := with_chats or prepared or token_files:  # chats come first for their template
            return ready[:1]
        all_text = copy.copy(self.train[0])
        all_text.paths = [path for source in self.train for path in source.paths]
        return [all_text, *self.val]


def short_names(patterns: Sequence[str]) -> list[str]:
    """The shortest end of each path that tells it from the others. It is the same from any current folder."""
    paths = [absolute(pattern).split("/") for pattern in patterns]
    names = []
    for pattern, parts in zip(patterns, paths, strict=True):
        if paths.count(parts) > 1:
            raise UserError(f"{pattern} is in the mixture twice. Name it once, with the sum of its weights.")
        depth = 1
        while parts[-depth].startswith("*") or sum(other[-depth:] == parts[-depth:] for other in paths) > 1:
            depth += 1
        names.append("/".join(parts[-depth:]))
    return names


def _rules(tokenizer: Tokenizer) -> list[Any]:
    """All that decides which ids a text gets."""
    definition = json.loads(tokenizer.backend.to_str())
    return [tokenizer.backend.get_vocab(), *(definition[part] for part in ("normalizer", "pre_tokenizer", "model"))]


def _require_one_tokenizer(sources: Sequence[Source]) -> None:
    prepared = [(source.name, _rules(source.tokenizer)) for source in sources if source.tokenizer is not None]
    if not prepared:
        return
    first, rules = prepared[0]
    for name, other_rules in prepared[1:]:
        if other_rules != rules:
            raise UserError(
                f"{first} and {name} were prepared with different tokenizers, so they cannot be mixed. "
                f"Prepare the text of {name} again with --tokenizer {first}, or both with one such as byte."
            )
    for source in sources:
        if source.prepared is None and not source.is_text:
            warnings.warn(
                f"Token files do not say how they were made. {source.name} is taken to have the tokenizer of {first}.",
                stacklevel=2,
            )
