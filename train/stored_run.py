"""What a run's record has settled. A run that resumes keeps it, whatever the defaults have become since."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from train.recipe.schema import Recipe
from transformer.storage.run_folder import RunFolder
from transformer.text.tokenizer import DROPS_UNKNOWN, Tokenizer, read_tokenizer


@dataclass(frozen=True)
class StoredRun:
    """`record` is its run.json, as `migrate.open_run` has brought it up to date. A new run has none."""

    folder: RunFolder | None = None
    record: Mapping[str, Any] = field(default_factory=dict)
    is_parent: bool = False  # whether it is the run that a new branch begins from

    @property
    def is_new(self) -> bool:
        return not self.record

    @property
    def is_new_or_branch(self) -> bool:
        """Data that these refuse gets only a warning in a run that resumes, which must be able to."""
        return self.is_new or self.is_parent

    @property
    def identity(self) -> Mapping[str, Any]:
        return self.record.get("identity", {})

    @property
    def length(self) -> int | None:
        """Of a window, or of a row's longer side."""
        return None if self.is_new else max(self.identity["window"], int(self.identity.get("source window", 0)))

    @property
    def separates_equals(self) -> bool:
        """Whether equal records fall on one side of its split."""
        return self.record.get("separates_equals", True)

    def tokenizer(self, recipe: Recipe) -> Tokenizer | None:
        """Its own, where making it again would need the network or a BPE trainer, or could give another."""
        is_cheap = recipe.tokenizer in (None, "char") and not self.record.get("keeps_tokenizer")
        is_cheap = is_cheap and "branch" not in self.record  # its data may be new, and its weights are not
        if self.folder is None or is_cheap or self.record.get("tokenizer_source") != tokenizer_source(recipe):
            return None
        path = self.folder.path / "tokenizer.json"
        return read_tokenizer(path, self.record["tokenizer"]) if path.exists() else None

    def for_reading(self, tokenizer: Tokenizer | None) -> Tokenizer | None:
        """Text that was once misread may hold characters for which the run's weights have no row."""
        if tokenizer is None or not self.record.get("keeps_tokenizer") or self.record["init"] is not None:
            return tokenizer
        return Tokenizer(tokenizer.definition, tokenizer.settings | {DROPS_UNKNOWN: True})


NEW_RUN = StoredRun()


def tokenizer_source(recipe: Recipe) -> list[Any]:
    """The settings that a new tokenizer is made from."""
    return [recipe.tokenizer, recipe.model.vocab_size, recipe.model.causal]
