"""The host's side of generation: which prompts run together, and how their tokens become text."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import jax

from transformer.inference import control, memory
from transformer.inference.batching import shapes_of
from transformer.inference.beams import slots_needed
from transformer.inference.programs import BATCH_SIZES, cache_size, compiled_search, roomy_size
from transformer.inference.replies import Reply
from transformer.inference.requests import Row, Settings, report_faults
from transformer.inference.scheduler import News, Scheduler, slots_to_finish
from transformer.inference.sources import read_sources, source_width
from transformer.inference.streaming import TextStream, tidies_spaces

# Where the device does not say how much memory it has, as on a CPU:
BATCH = 32
SOURCE_TOKENS = 8192  # in a batch, since every layer keeps keys and values for each
BEAMS = 128  # in a batch

SHORTEST_QUEUE = 64  # replies; fewer share the cache size of their neighbours, and so keep a batch full


@dataclass(frozen=True)
class Completion:
    """The new part only. `text` leaves out the end token or stop string; `tokens` keeps them."""

    text: str
    tokens: list[int]
    stop_reason: Literal["length", "eos", "stop"]


class Decoder(Settings):
    """Writes replies with one call's settings."""

    def complete(self, replies: list[Reply], report: Callable[[int], None] = lambda count: None) -> list[Completion]:
        """`report` is told how many more replies have ended."""
        stride = 8 if self.stops else 2**30  # only the host can see a stop string
        report(sum(reply.is_over for reply in replies))
        for ended in self._write(replies, stride):
            report(ended)
        return [Completion("".join(r.pieces), r.tokens, r.stop_reason or "length") for r in replies]

    def stream(self, reply: Reply) -> Iterator[str]:
        """Pieces of text. Half a character, or what may become a stop string, waits for the next token."""
        for _ in self._write([reply], control.steps_per_test(jax.default_backend())):
            yield from filter(None, reply.pieces)
            reply.pieces.clear()

    def _write(self, replies: list[Reply], stride: int) -> Iterator[int]:
        """Add up to `stride` tokens at a time to the replies, and say how many of them that ended."""
        for queue, rows in self._queues([reply for reply in replies if not reply.is_over]):
            texts = {reply.number: self._text_of(reply) for reply in queue}
            for news in (
                [self._search(queue, rows)] if self.options.has_beams else Scheduler(self, queue, rows).run(stride)
            ):
                for reply, tokens in news:
                    self._add(reply, texts[reply.number], tokens)
                yield sum(reply.is_over for reply, _ in news)

    def _queues(self, replies: list[Reply]) -> Iterator[tuple[list[Reply], int]]:
        """Replies of like length, with the rows of the batch that they pass through."""
        waiting = sorted(replies, key=lambda reply: (len(reply.prompt) + len(reply.source), reply.prompt, reply.source))
        if self.edits:  # an edit sees the caller's own batch, in the prompts' order
            for start in range(0, len(waiting), BATCH):
                batch = sorted(waiting[start : start + BATCH], key=lambda reply: reply.number)
                yield batch, len(batch)
            return
        while waiting:
            if self.options.has_beams:  # a search takes no new prompt while it runs
                count = rows = self._batch_rows(waiting)
            else:
                count = self._queue_length(waiting)
                rows = self._batch_rows(waiting[:count])
            yield waiting[:count], rows
            del waiting[:count]

    def _queue_length(self, waiting: list[Reply]) -> int:
        """How many of these, from the first, are not made to pay for the longer caches of the rest."""
        shapes = [self._shape([reply]) for reply in waiting]
        cuts = range(SHORTEST_QUEUE, len(waiting))
        return next((cut for cut in cuts if shapes[cut] != shapes[cut - 1]), len(waiting))

    def _batch_rows(self, waiting: list[Reply]) -> int:
        """The most rows that fit. One that may not fit is tried all the same."""
        if len(waiting) == 1:
            return 1
        room, beams = memory.free_bytes(self.params, self.mesh), self.options.beams or 1
        for rows, more in itertools.pairwise(BATCH_SIZES):
            size, source = self._shape(waiting[:more] if beams > 1 else waiting)
            if room is None:
                is_full = rows == BATCH or rows * source >= SOURCE_TOKENS or rows * beams >= BEAMS
            else:
                is_full = memory.batch_bytes(self.config, more, size, self.mesh, beams, source) > room
            if is_full or rows >= len(waiting):
                return rows
        return BATCH_SIZES[-1]

    def _shape(self, replies: list[Reply]) -> tuple[int, int]:
        """The slots that these replies need in the cache, and the width of their sources."""
        source = source_width(max(len(reply.source) for reply in replies))
        if self.options.has_beams:
            prompt, budget = max(len(reply.prompt) for reply in replies), max(reply.budget for reply in replies)
            return cache_size(slots_needed(prompt, budget, self.options.beams or 1)), source
        longest = max(slots_to_finish(reply, self.config.max_len) for reply in replies)
        return max(cache_size(longest), roomy_size(self.config, BATCH)), source

    def _search(self, replies: list[Reply], count: int) -> News:
        size, width = self._shape(replies)
        request = self.request(
            [*(Row.of(reply, self.config) for reply in replies), *[None] * (count - len(replies))], size
        )
        if self.config.encoder_layers:
            source = read_sources(self.params, [r.source for r in replies], count, width, self.edits, self.config)
            request = dataclasses.replace(request, source=source)
        search = compiled_search(self.config, self.options.beams or 1, len(self.ends), shapes_of(request))
        tokens, broken = jax.device_get(search(self.params, request, self.options.search))
        report_faults(broken, stuck=(tokens[: len(replies), 0] < 0).any())
        return [(reply, [t for t in row if t >= 0]) for reply, row in zip(replies, tokens.tolist(), strict=False)]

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
