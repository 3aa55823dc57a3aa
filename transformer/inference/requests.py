"""One call's settings, and the arrays that tell a compiled program of them and of each row."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool

from transformer.config import Config
from transformer.errors import UserError
from transformer.functional.hooks import Edit
from transformer.inference.batching import pad_right
from transformer.inference.decoding import Request
from transformer.inference.kept_cache import KeptCache
from transformer.inference.options import Options
from transformer.inference.replies import Reply
from transformer.inference.rules import Rules, distances
from transformer.inference.sources import decoder_edits
from transformer.parts import Params
from transformer.text.tokenizer import Tokenizer


@dataclass
class Row:
    """A reply's place in a batch."""

    reply: Reply
    text: list[int]  # what the model sees: the context that it began with, and the tokens since
    room: int  # the tokens that it may still write, before it ends or must slide

    @classmethod
    def of(cls, reply: Reply, config: Config) -> "Row":
        text = reply.context(config.max_len)
        room = config.max_len if reply.source else max(1, config.max_len - len(text))
        return cls(reply, text, min(room, reply.budget - len(reply.tokens)))


@dataclass(frozen=True)
class Settings:
    """One call's settings, and the weights in their per-layer form."""

    params: Params
    config: Config
    tokenizer: Tokenizer
    mesh: Mesh | None
    options: Options
    seed: int
    stops: Sequence[str]
    ends: Sequence[int]
    edits: tuple[Edit, ...]
    kept: KeptCache | None = None  # for one reply at a time, each of which begins much as the last did

    def request(self, rows: Sequence[Row | None], size: int) -> Request:
        """For a cache of `size` slots. A free row has nothing to write."""
        prompt, lengths = pad_right([row.text if row else [0] for row in rows], size)
        budgets, drawn = np.zeros((2, len(rows)), np.int32)
        keys = np.zeros((len(rows), 2), np.uint32)
        for place, row in enumerate(rows):
            if row is not None:
                budgets[place] = min(row.room, size + 1 - len(row.text))  # the last token is never fed
                keys[place], drawn[place] = (self.seed % 2**32, row.reply.number), len(row.reply.tokens)
        sampling, rules = self.options.sampling, self._rules(rows, size)
        request = Request(prompt, lengths, budgets, keys, drawn, *self._masks, sampling, (), rules=rules)  # type: ignore[arg-type]
        return dataclasses.replace(jax.device_put(request), edits=decoder_edits(self.edits, self.config))

    @functools.cached_property
    def _masks(self) -> tuple[Bool[Array, " V"], Bool[Array, " V"]]:
        """The ids that can be decoded, and those that end a reply."""
        ids = np.arange(self.config.vocab_size or 0)
        return jax.device_put((np.isin(ids, self.tokenizer.ids), np.isin(ids, self.ends)))

    def _rules(self, rows: Sequence[Row | None], size: int) -> Rules | None:
        """Steps count from what each reply already holds."""
        options = self.options
        if not options.has_rules:
            return None
        least, forced = np.zeros(len(rows), np.int32), np.full((len(rows), size), -1, np.int32)
        for place, row in enumerate(rows):
            if row is None:
                continue
            written = len(row.reply.tokens)
            least[place] = min(row.reply.least - written, size)
            first = (options.first_tokens or [])[written:][:size]
            forced[place, : len(first)] = first
            if options.last_token is not None and 0 < row.reply.budget - written <= size:
                forced[place, row.reply.budget - written - 1] = options.last_token
        ngram_size = min(options.no_repeat_ngram_size or 0, size + 1)
        back = distances(ngram_size)
        return Rules(np.float32(options.repetition_penalty or 1), np.int32(ngram_size), back, least, forced)


def report_faults(broken: np.ndarray, stuck: np.ndarray | np.bool_) -> None:
    if broken:
        raise UserError("The model's logits are NaN. Its weights, or an edit, are not finite.")
    if stuck:
        raise UserError("no_repeat_ngram_size and min_new_tokens leave no token that may come next. Relax them.")
