"""The host's side of generation: batches, stop strings, streaming and the context limit."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import jax
import numpy as np
from jax.sharding import Mesh

from transformer.arguments import whole_number
from transformer.config import Config
from transformer.errors import UserError
from transformer.functional.hooks import Edit
from transformer.inference.batching import shapes_of
from transformer.inference.decoding import Request
from transformer.inference.programs import BATCH_SIZES, batch_size, cache_size, compiled_advance, initial_state
from transformer.inference.sampling import Sampling
from transformer.inference.sources import check_sources, decoder_edits, read_sources, start_of
from transformer.inference.streaming import TextStream
from transformer.parts import Params
from transformer.text.tokenizer import Tokenizer

BATCH = BATCH_SIZES[-1]
SOURCE_TOKENS = 8192  # in a batch, since every layer keeps keys and values for each


@dataclass(frozen=True)
class Completion:
    """The new part only. `text` leaves out the end token or stop string; `tokens` keeps them."""

    text: str
    tokens: list[int]
    stop_reason: Literal["length", "eos", "stop"]


@dataclass
class Reply:
    """One prompt's completion as it grows."""

    number: int
    prompt: list[int]
    budget: int
    source: list[int] = field(default_factory=list)  # with an encoder; the prompt is then the start token
    tokens: list[int] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)
    stop_reason: Literal["length", "eos", "stop"] | None = None

    def context(self, limit: int) -> list[int]:
        """The prompt and the reply so far, or their latest `limit` / 2 tokens once they fill the context."""
        latest = self.prompt[-limit:] + self.tokens[-limit:]
        half = max(1, limit // 2)
        return latest if len(latest) < limit else latest[-half:]


@dataclass(frozen=True)
class Decoder:
    """One call's settings, and the weights in their per-layer form."""

    params: Params
    config: Config
    tokenizer: Tokenizer
    mesh: Mesh | None
    sampling: Sampling
    seed: int
    stops: Sequence[str]
    ends: Sequence[int]
    edits: tuple[Edit, ...]

    def complete(self, replies: list[Reply]) -> list[Completion]:
        for batch in self._batches(replies):
            stride = 8 if self.stops else 2**30  # only the host can see a stop string
            for _ in self._grow(batch, stride):
                pass
        return [Completion("".join(r.pieces), r.tokens, r.stop_reason or "length") for r in replies]

    def stream(self, reply: Reply) -> Iterator[str]:
        """Pieces of text. Half a character, or what may become a stop string, waits for the next token."""
        for _ in self._grow([reply], 1):
            yield from filter(None, reply.pieces)
            reply.pieces.clear()

    def _batches(self, replies: list[Reply]) -> Iterator[list[Reply]]:
        """Replies of like length. An edit may hold a value for each row, so the rows keep the prompts' order."""
        batch: list[Reply] = []
        for reply in sorted(replies, key=lambda reply: len(reply.prompt) + len(reply.source)):
            holds_enough = len(batch) in BATCH_SIZES and len(batch) * len(reply.source) >= SOURCE_TOKENS
            if len(batch) == BATCH or (holds_enough and not self.edits):
                yield sorted(batch, key=lambda reply: reply.number)
                batch = []
            batch.append(reply)
        if batch:
            yield sorted(batch, key=lambda reply: reply.number)

    def _text_of(self, reply: Reply) -> TextStream:
        if not reply.source:
            return TextStream(self.tokenizer, reply.prompt, self.stops)
        # A target is a text of its own, and the tokens that open one are no part of it.
        return TextStream(self.tokenizer, [], self.stops, unseen={*reply.prompt, *self.tokenizer.wrapping[0]})

    def _add(self, reply: Reply, text: TextStream, tokens: list[int]) -> None:
        """Take new tokens, of which only the last can be an end token."""
        step = 1 if self.stops else max(1, len(tokens))  # a stop string may end at any token
        for start in range(0, len(tokens), step):
            if reply.stop_reason is not None:
                return
            new = tokens[start : start + step]
            reply.tokens += new
            if new[-1] in self.ends:
                reply.stop_reason = "eos"
                new = new[:-1]
            elif len(reply.tokens) == reply.budget:
                reply.stop_reason = "length"
            reply.pieces.append(text.add(new, last=reply.stop_reason is not None))
            if text.stopped:
                reply.stop_reason = "stop"

    def _grow(self, replies: list[Reply], stride: int) -> Iterator[None]:
        """Decode `stride` tokens at a time. A reply that outgrows the context starts again from its latter half."""
        longest = max(len(reply.prompt) + reply.budget for reply in replies)
        size = cache_size(min(longest - 1, self.config.max_len))  # the last token is never fed
        rows = len(replies) if self.edits else batch_size(len(replies))  # an edit sees the caller's own batch
        texts = [self._text_of(reply) for reply in replies]
        while any(r.stop_reason is None and r.budget for r in replies):
            request = self._request(replies, rows, size)
            advance = compiled_advance(self.config, self.mesh, shapes_of(request))
            state, step = initial_state(self.config, rows, size, self.mesh), 0
            while True:
                state = advance(self.params, state, request, np.int32(min(step + stride, size)))
                tokens, reached, done, broken = jax.device_get((state.tokens, state.step, state.done, state.broken))
                if broken:
                    raise UserError("The model's logits are NaN. Its weights, or an edit, are not finite.")
                for reply, text, row in zip(replies, texts, tokens[:, step:reached].tolist(), strict=False):
                    self._add(reply, text, [token for token in row if token >= 0])
                step = int(reached)
                yield
                if all(over or reply.stop_reason for over, reply in zip(done, replies, strict=False)):
                    break

    def _request(self, replies: list[Reply], rows: int, size: int) -> Request:
        """Rows past the replies are padding: the first prompt's first token, with nothing to write."""
        limit, vocab = self.config.max_len, self.config.vocab_size or 0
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
        request = jax.device_put(Request(prompt, lengths, budgets, keys, drawn, decodable, ends, self.sampling, ()))  # type: ignore[arg-type]
        source = None
        if self.config.encoder_layers:
            source = read_sources(self.params, [reply.source for reply in replies], rows, self.edits, self.config)
        return dataclasses.replace(request, edits=decoder_edits(self.edits, self.config), source=source)


def plan_replies(prompts: list[list[int]], max_new_tokens: int | None, config: Config, slide: bool) -> list[Reply]:
    """Refuse what does not fit the context, unless the caller asked to slide."""
    budget = 128 if max_new_tokens is None else whole_number("max_new_tokens", max_new_tokens, least=0)
    limit = config.max_len
    if config.encoder_layers:
        check_sources(prompts, config)
        if slide:
            raise UserError("slide is for decoders alone: an encoder-decoder model writes one target from its start.")
        if max_new_tokens is not None and budget > limit:
            raise UserError(f"The model writes at most {limit} tokens, not {budget}. Ask for fewer.")
        return [Reply(number, start_of(config), min(budget, limit), ids) for number, ids in enumerate(prompts)]

    replies = [Reply(number, prompt, budget) for number, prompt in enumerate(prompts)]
    if slide:
        return replies
    if max_new_tokens is None:
        for reply in replies:
            room = max(1, limit - len(reply.prompt))
            reply.budget = min(reply.budget, room)
    for reply in replies:
        if (total := len(reply.prompt) + reply.budget) > limit:
            raise UserError(
                f"A prompt of {len(reply.prompt)} tokens and {reply.budget} new ones make {total}, but the model's "
                f"context holds {limit}. Ask for fewer, or let it forget the oldest with slide=True (--slide)."
            )
    return replies
