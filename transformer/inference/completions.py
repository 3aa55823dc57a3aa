"""The host's side of generation: batches, stop strings, streaming and the context limit."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import jax
import numpy as np
from jax.sharding import Mesh

from transformer.config import Config
from transformer.errors import UserError
from transformer.functional.hooks import Edit
from transformer.inference import control, memory
from transformer.inference.batching import bucket, power_of_two, shapes_of
from transformer.inference.beams import slots_needed
from transformer.inference.decoding import Request, State
from transformer.inference.kept_cache import KeptCache
from transformer.inference.options import Options
from transformer.inference.programs import (
    BATCH_SIZES,
    batch_size,
    cache_size,
    compiled_advance,
    compiled_search,
    initial_state,
)
from transformer.inference.replies import Reply
from transformer.inference.rules import Rules, distances
from transformer.inference.sources import decoder_edits, read_sources
from transformer.inference.streaming import TextStream, tidies_spaces
from transformer.parts import Params
from transformer.text.tokenizer import Tokenizer

# Where the device does not say how much memory it has, as on a CPU:
BATCH = 32
SOURCE_TOKENS = 8192  # in a batch, since every layer keeps keys and values for each
BEAMS = 128  # in a batch


@dataclass(frozen=True)
class Completion:
    """The new part only. `text` leaves out the end token or stop string; `tokens` keeps them."""

    text: str
    tokens: list[int]
    stop_reason: Literal["length", "eos", "stop"]


@dataclass(frozen=True)
class Decoder:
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

    def complete(self, replies: list[Reply], report: Callable[[int], None] = lambda count: None) -> list[Completion]:
        """`report` is told the size of each batch that has ended."""
        stride = 8 if self.stops else 2**30  # only the host can see a stop string
        for batch in self._batches(replies):
            if self.options.has_beams:
                self._search(batch)
            else:
                collections.deque(self._grow(batch, stride), maxlen=0)
            report(len(batch))
        return [Completion("".join(r.pieces), r.tokens, r.stop_reason or "length") for r in replies]

    def stream(self, reply: Reply) -> Iterator[str]:
        """Pieces of text. Half a character, or what may become a stop string, waits for the next token."""
        if self.options.has_beams:
            yield from filter(None, [self.complete([reply])[0].text])
            return
        for _ in self._grow([reply], control.steps_per_test(jax.default_backend())):
            yield from filter(None, reply.pieces)
            reply.pieces.clear()

    def _batches(self, replies: list[Reply]) -> Iterator[list[Reply]]:
        """Replies of like length. An edit may hold a value for each row, so the rows keep the prompts' order."""
        waiting = sorted(replies, key=lambda reply: len(reply.prompt) + len(reply.source))
        while waiting:
            count = self._batch_rows(waiting[: BATCH_SIZES[-1]])
            yield sorted(waiting[:count], key=lambda reply: reply.number)
            del waiting[:count]

    def _batch_rows(self, waiting: list[Reply]) -> int:
        """How many of these, from the first, make the next batch. One that may not fit is tried all the same."""
        if self.edits or len(waiting) == 1:
            return BATCH
        room, beams = memory.free_bytes(self.params, self.mesh), self.options.beams or 1
        for rows, more in itertools.pairwise(BATCH_SIZES):
            if rows >= len(waiting):
                return rows
            if room is None:
                is_full = rows == BATCH or rows * len(waiting[rows].source) >= SOURCE_TOKENS or rows * beams >= BEAMS
            else:
                is_full = self._batch_bytes(waiting[:more]) > room
            if is_full:
                return rows
        return BATCH_SIZES[-1]

    def _batch_bytes(self, replies: list[Reply]) -> int:
        source = power_of_two(bucket(max(len(reply.source) for reply in replies)))
        rows, size = batch_size(len(replies)), self._cache_size(replies)
        return memory.batch_bytes(self.config, rows, size, self.mesh, self.options.beams or 1, source)

    def _cache_size(self, replies: list[Reply]) -> int:
        if self.options.has_beams:
            prompt, budget = max(len(reply.prompt) for reply in replies), max(reply.budget for reply in replies)
            return cache_size(slots_needed(prompt, budget, self.options.beams or 1))
        longest = max(len(reply.prompt) + reply.budget for reply in replies)
        return cache_size(min(longest - 1, self.config.max_len))  # the last token is never fed

    def _text_of(self, reply: Reply) -> TextStream:
        if not reply.source:
            return TextStream(self.tokenizer, reply.prompt, self.stops)
        # A target is a text of its own, and the tokens that open one are no part of it.
        unseen = {*reply.prompt, *self.tokenizer.wrapping[0]}
        return TextStream(self.tokenizer, [], self.stops, unseen, tidy=tidies_spaces(self.tokenizer))

    def _add(self, reply: Reply, text: TextStream, tokens: list[int]) -> None:
        """Take new tokens, of which only the last can be an end token."""
        step = 1 if self.stops else max(1, len(tokens))  # a stop string may end at any token
        for start in range(0, len(tokens), step):
            if reply.stop_reason is not None:
                return
            new = tokens[start : start + step]
            reply.tokens += new
            if new[-1] in self.ends:
                is_cut = len(reply.tokens) == reply.budget and self.options.last_token is not None
                reply.stop_reason = "length" if is_cut else "eos"
                new = new[:-1]
            elif len(reply.tokens) == reply.budget:
                reply.stop_reason = "length"
            reply.pieces.append(text.add(new, last=reply.stop_reason is not None))
            if text.stopped:
                reply.stop_reason = "stop"

    def _grow(self, replies: list[Reply], stride: int) -> Iterator[None]:
        """Decode `stride` tokens at a time. A reply that outgrows the context starts again from its latter half."""
        size = self._cache_size(replies)
        if self.kept is not None:
            size = max(size, self.kept.capacity)
        texts = [self._text_of(reply) for reply in replies]
        while any(r.stop_reason is None and r.budget for r in replies):
            request = self._request(replies, size)
            advance = compiled_advance(self.config, self.mesh, shapes_of(request))
            state, step = self._start(replies, len(request.prompt), size), 0
            while True:
                state = advance(self.params, state, request, np.int32(min(step + stride, size)))
                if self.kept is not None:
                    self.kept.state = state
                tokens, reached, done = jax.device_get((state.tokens, state.step, state.done))
                _report(*jax.device_get((state.broken, state.stuck)))
                for reply, text, row in zip(replies, texts, tokens[:, step:reached].tolist(), strict=False):
                    self._add(reply, text, [token for token in row if token >= 0])
                step = int(reached)
                yield
                if all(over or reply.stop_reason for over, reply in zip(done, replies, strict=False)):
                    break
            del state, request  # the next cache must not need room beside this one

    def _start(self, replies: list[Reply], rows: int, size: int) -> State:
        if self.kept is None:
            return initial_state(self.config, rows, size, self.mesh)
        (reply,) = replies
        return self.kept.start(reply.context(self.config.max_len), self.config, size, self.mesh)

    def _search(self, replies: list[Reply]) -> None:
        beams, budget = self.options.beams or 1, max(reply.budget for reply in replies)
        if not budget:
            return
        request = self._request(replies, self._cache_size(replies))
        search = compiled_search(self.config, beams, len(self.ends), shapes_of(request))
        tokens, broken = jax.device_get(search(self.params, request, self.options.search))
        _report(broken, stuck=(tokens[: len(replies), 0] < 0).any())
        for reply, row in zip(replies, tokens.tolist(), strict=False):
            self._add(reply, self._text_of(reply), [token for token in row if token >= 0])

    def _rules(self, replies: list[Reply], rows: int, size: int) -> Rules | None:
        """Steps count from what each reply already holds."""
        options = self.options
        if not options.has_rules:
            return None
        least, forced = np.zeros(rows, np.int32), np.full((rows, size), -1, np.int32)
        for row, reply in enumerate(replies):
            written = len(reply.tokens)
            least[row] = min(reply.least - written, size)
            first = (options.first_tokens or [])[written:][:size]
            forced[row, : len(first)] = first
            if options.last_token is not None and 0 < reply.budget - written <= size:
                forced[row, reply.budget - written - 1] = options.last_token
        ngram_size = min(options.no_repeat_ngram_size or 0, size + 1)
        back = distances(ngram_size)
        return Rules(np.float32(options.repetition_penalty or 1), np.int32(ngram_size), back, least, forced)

    def _request(self, replies: list[Reply], size: int) -> Request:
        """Rows past the replies are padding: the first prompt's first token, with nothing to write."""
        limit, vocab = self.config.max_len, self.config.vocab_size or 0
        rows = len(replies) if self.edits else batch_size(len(replies))  # an edit sees the caller's own batch
        prompt = np.zeros((rows, size), np.int32)
        prompt[:, 0] = replies[0].prompt[0]
        lengths, budgets = np.ones(rows, np.int32), np.zeros(rows, np.int32)
        keys, drawn = np.zeros((rows, 2), np.uint32), np.zeros(rows, np.int32)
        for row, reply in enumerate(replies):
            context = reply.context(limit)
            prompt[row, : len(context)], lengths[row] = context, len(context)
            room = max(1, limit - len(context))
            budgets[row] = min(reply.budget - len(reply.tokens), room)
            keys[row] = self.seed % 2**32, reply.number
            drawn[row] = len(reply.tokens)
        decodable = np.isin(np.arange(vocab), self.tokenizer.ids)
        ends = np.isin(np.arange(vocab), self.ends)
        sampling, rules = self.options.sampling, self._rules(replies, rows, size)
        request = Request(prompt, lengths, budgets, keys, drawn, decodable, ends, sampling, (), rules=rules)  # type: ignore[arg-type]
        source = None
        if self.config.encoder_layers:
            source = read_sources(self.params, [reply.source for reply in replies], rows, self.edits, self.config)
        return dataclasses.replace(jax.device_put(request), edits=decoder_edits(self.edits, self.config), source=source)


def _report(broken: np.ndarray, stuck: np.ndarray | np.bool_) -> None:
    if broken:
        raise UserError("The model's logits are NaN. Its weights, or an edit, are not finite.")
    if stuck:
        raise UserError("no_repeat_ngram_size and min_new_tokens leave no token that may come next. Relax them.")
