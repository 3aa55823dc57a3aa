"""The host's side of generation: batches, stop strings, streaming and the context limit."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import jax
import numpy as np
from jax.sharding import Mesh

from transformer.config import Config
from transformer.decoding.loop import Request, cache_size, compiled_advance, initial_state
from transformer.errors import UserError
from transformer.formats.tokenizer import Tokenizer
from transformer.functional.hooks import Edit
from transformer.parts import Params

BATCH = 32
LOOKBACK = 8  # prompt tokens decoded with a reply, so that its first space survives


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
    tokens: list[int] = field(default_factory=list)
    stop_reason: Literal["length", "eos", "stop"] | None = None


@dataclass(frozen=True)
class Decoder:
    """One call's settings, and the weights in their per-layer form."""

    params: Params
    config: Config
    tokenizer: Tokenizer
    mesh: Mesh | None
    sampling: tuple[float, float, float]
    seed: int
    stops: Sequence[str]
    ends: Sequence[int]
    edits: tuple[Edit, ...]

    def complete(self, replies: list[Reply]) -> list[Completion]:
        by_length = sorted(replies, key=lambda reply: len(reply.prompt))
        for start in range(0, len(replies), BATCH):
            for _ in self._grow(by_length[start : start + BATCH], 8 if self.stops else 2**30):
                pass
        return [Completion(self._text(r), r.tokens, r.stop_reason or "length") for r in replies]

    def stream(self, reply: Reply) -> Iterator[str]:
        """Pieces of text. Half a character, or what may become a stop string, waits for the next token."""
        sent = 0
        for _ in self._grow([reply], 1):
            text = self._text(reply)
            if reply.stop_reason is None:
                text = text.rstrip("\ufffd")
                starts = (n for stop in self.stops for n in range(len(stop)) if text.endswith(stop[:n]))
                text = text[: len(text) - max(starts, default=0)]
            if len(text) > sent:
                yield text[sent:]
                sent = len(text)

    def _decode(self, reply: Reply, count: int) -> str:
        before = reply.prompt[-LOOKBACK:]
        known = self.tokenizer.decode(before)
        whole = self.tokenizer.decode(before + reply.tokens[:count])
        return whole[len(known) :] if whole.startswith(known) else self.tokenizer.decode(reply.tokens[:count])

    def _text(self, reply: Reply) -> str:
        text = self._decode(reply, len(reply.tokens) - (reply.stop_reason == "eos"))
        return text[: min((text.index(stop) for stop in self.stops if stop in text), default=None)]

    def _add(self, reply: Reply, token: int) -> None:
        reply.tokens.append(token)
        if token in self.ends:
            reply.stop_reason = "eos"
        elif self.stops and any(map(self._decode(reply, len(reply.tokens)).__contains__, self.stops)):
            reply.stop_reason = "stop"
        elif len(reply.tokens) == reply.budget:
            reply.stop_reason = "length"

    def _grow(self, replies: list[Reply], stride: int) -> Iterator[None]:
        """Decode `stride` tokens at a time. A reply that outgrows the context starts again from its latter half."""
        limit, advance = self.config.max_len, compiled_advance(self.config, self.mesh)
        size = cache_size(max(min(len(r.prompt) + r.budget, limit) for r in replies))
        while any(r.stop_reason is None and r.budget for r in replies):
            request = self._request(replies, size)
            state, step = initial_state(self.config, len(replies), size, self.mesh), 0
            while True:
                state = advance(self.params, state, request, np.int32(min(step + stride, size)))
                tokens, reached, done, broken = jax.device_get((state.tokens, state.step, state.done, state.broken))
                if broken:
                    raise UserError("The model's logits are NaN. Its weights, or an edit, are not finite.")
                for reply, row in zip(replies, tokens[:, step:reached].tolist(), strict=True):
                    for token in row:
                        if token >= 0 and reply.stop_reason is None:
                            self._add(reply, token)
                step = int(reached)
                yield
                if all(over or reply.stop_reason for over, reply in zip(done, replies, strict=True)):
                    break

    def _request(self, replies: list[Reply], size: int) -> Request:
        limit, vocab = self.config.max_len, self.config.vocab_size or 0
        prompt = np.zeros((len(replies), size), np.int32)
        lengths, budgets = np.zeros((2, len(replies)), np.int32)
        for row, reply in enumerate(replies):
            context = reply.prompt + reply.tokens
            context = context if len(context) < limit else context[-max(1, limit // 2) :]
            prompt[row, : len(context)], lengths[row] = context, len(context)
            budgets[row] = min(reply.budget - len(reply.tokens), max(1, limit - len(context)))
        streams = np.array([(self.seed % 2**32, r.number, len(r.tokens)) for r in replies], np.uint32)
        decodable, ends = (np.isin(np.arange(vocab), ids) for ids in (self.tokenizer.ids, self.ends))
        arrays = jax.device_put(
            (prompt, lengths, budgets, streams, decodable, ends, np.array(self.sampling, np.float32))
        )
        return Request(*arrays, edits=self.edits)  # type: ignore[misc]


def plan_replies(prompts: list[list[int]], max_new_tokens: int | None, limit: int, slide: bool) -> list[Reply]:
    """Refuse what does not fit the context, unless the caller asked to slide."""
    if max_new_tokens is not None and (max_new_tokens < 0 or max_new_tokens % 1):
        raise UserError(f"max_new_tokens must be a whole number from 0 up, got {max_new_tokens}.")
    replies = [
        Reply(number, prompt, 128 if max_new_tokens is None else int(max_new_tokens))
        for number, prompt in enumerate(prompts)
    ]
    if slide:
        return replies
    if max_new_tokens is None:
        replies = [dataclasses.replace(r, budget=min(r.budget, max(1, limit - len(r.prompt)))) for r in replies]
    for reply in replies:
        if (total := len(reply.prompt) + reply.budget) > limit:
            raise UserError(
                f"A prompt of {len(reply.prompt)} tokens and {reply.budget} new ones make {total}, but the model's "
                f"context holds {limit}. Ask for fewer, or let it forget the oldest with slide=True (--slide)."
            )
    return replies
