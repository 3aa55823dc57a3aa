"""Continuous batching: when a row's reply ends, the next prompt takes its place.

Prompts are prefilled ahead, a few at a time, in a small cache of their own. A prompt's row is then copied into the
batch, once for each of its samples. Every choice follows from the call and its tokens, so a call repeats bit for bit.
"""

import collections
import itertools
from collections.abc import Iterator

import jax
import numpy as np

from transformer.inference import programs
from transformer.inference.batching import power_of_two, shapes_of
from transformer.inference.decoding import Past
from transformer.inference.kept_cache import KeptCache
from transformer.inference.replies import Reply
from transformer.inference.requests import Row, Settings, report_faults
from transformer.inference.sources import decoder_edits, read_sources, source_width
from transformer.weights.spec import count_params

FEW_ROWS = 8  # so many different prompts are prefilled in the batch itself, which then keeps its shape
# Each shape takes seconds to compile. So only a large batch changes its own, and it shrinks only so far.
LARGE_BATCH, FEWEST_ROWS = 24, 8
SMALL_MODEL = 2**22  # parameters; below this, another shape saves next to nothing

News = list[tuple[Reply, list[int]]]  # replies, each with its next tokens


def slots_to_finish(reply: Reply, limit: int) -> int:
    return min(len(reply.prompt) + reply.budget - 1, limit)  # the last token is never fed


def _grown(size: int, tokens: int) -> int:
    """A cache's size once it holds so many tokens. It doubles up to 256 slots, and then takes two steps to double."""
    while size < tokens:
        size += size if size < 256 else power_of_two(size + 1) // 4
    return size


class Scheduler:
    """Runs replies through a batch of `count` rows. Equal prompts must be neighbours, to share a prefill."""

    def __init__(self, settings: Settings, replies: list[Reply], count: int) -> None:
        self.settings, self.config, self.mesh, self.replies = settings, settings.config, settings.mesh, replies
        self.rows: list[Row | None] = [None] * count
        self.past: Past | None = None
        self.waiting = collections.deque(reply for reply in replies if not reply.is_over)
        self.prefilled: collections.deque[tuple[Row, int]] = collections.deque()  # each with its row of `kept`
        self.kept = settings.kept or KeptCache()
        self.longest = max(slots_to_finish(reply, self.config.max_len) for reply in replies)
        self.source_width = source_width(max(len(reply.source) for reply in replies))

        # An edit may hold a value for each row, so under edits no row moves and none is shared.
        differ = all((a.prompt, a.source) != (b.prompt, b.source) for a, b in itertools.pairwise(replies))
        self.is_fixed = bool(settings.edits) or (len(replies) <= count <= FEW_ROWS and differ)
        self.prefill_rows = count if self.is_fixed else programs.prefill_rows(count)
        # A CPU pays for each row and each slot. An accelerator pays less, and has no room for a second cache.
        is_worth_it = jax.default_backend() == "cpu" and count_params(self.config) >= SMALL_MODEL
        self.resizes = is_worth_it and count >= LARGE_BATCH and not self.is_fixed

    def run(self, stride: int) -> Iterator[News]:
        """Decode up to `stride` tokens at a time. The caller adds them to their replies, which may so end."""
        while self.waiting or self.prefilled or any(self.rows):
            if not self.is_fixed:
                self._fill_free_rows()
            elif not any(self.rows):
                self._fill_all_rows()
            if self.resizes:
                self._resize()
            yield self._decode(stride)
            self._free_ended_rows()

    def _size(self, rows: int, tokens: int) -> int:
        return max(programs.roomy_size(self.config, rows), programs.cache_size(tokens))

    def _prefill(self, rows: list[Row | None], tokens: int) -> None:
        """Read these rows' prompts into `kept`, in a cache with room for `tokens`."""
        settings, size = self.settings, max(self._size(len(rows), tokens), self.kept.capacity)
        if not self.config.encoder_layers:
            texts = [list(row.text) if row else [] for row in rows]
            self.kept.read(
                settings.params, texts, size, decoder_edits(settings.edits, self.config), self.config, self.mesh
            )
            return
        # The decoder's prompt is the start token, which its first step feeds.
        self.kept.keep([], None)
        sources = [row.reply.source if row else [] for row in rows]
        source = read_sources(settings.params, sources, len(rows), self.source_width, settings.edits, self.config)
        past = programs.initial_past(self.config, len(rows), size, self.mesh)
        self.kept.keep([], programs.placed_source(past, source, self.mesh))

    def _fill_all_rows(self) -> None:
        """Each reply has the row of its place in the list, also when it comes back after a slide."""
        self.waiting.clear()
        self.rows[: len(self.replies)] = [None if r.is_over else Row.of(r, self.config) for r in self.replies]
        self._prefill(self.rows, self.longest)
        self.past = self.kept.past

    def _fill_free_rows(self) -> None:
        for place in [place for place, row in enumerate(self.rows) if row is None]:
            if not self.prefilled and self.waiting:
                self._prefill_next()
            if not self.prefilled:
                return
            row, origin = self.prefilled.popleft()
            assert self.kept.past is not None
            self.rows[place] = row
            if self.past is None:
                size = self._size(len(self.rows), len(row.text) if self.resizes else self.longest)
                self.past = programs.resized(self.kept.past, [origin] * len(self.rows), size, self.config, self.mesh)
            self._make_room(len(row.text))
            self.past = programs.with_row(self.past, place, self.kept.past, origin, self.config, self.mesh)

    def _prefill_next(self) -> None:
        """The next few different prompts, for all the replies that wait for them."""
        different: list[Row] = []
        while self.waiting:
            row = Row.of(self.waiting[0], self.config)
            if not different or (row.text, row.reply.source) != (different[-1].text, different[-1].reply.source):
                if len(different) == self.prefill_rows:
                    break
                different.append(row)
            self.prefilled.append((row, len(different) - 1))
            self.waiting.popleft()
        spare = [None] * (self.prefill_rows - len(different))
        longest = min(max(len(reply.prompt) for reply in self.replies), self.config.max_len)  # one shape for them all
        self._prefill([*different, *spare], max(longest, *(len(row.text) for row in different)))

    def _make_room(self, tokens: int) -> None:
        assert self.past is not None
        if (size := _grown(self.past.cache.capacity, tokens)) > self.past.cache.capacity:
            self.past = programs.resized(self.past, list(range(len(self.rows))), size, self.config, self.mesh)

    @property
    def _fewer_rows(self) -> int:
        """The next smaller batch, or 0 if there is none."""
        smaller = power_of_two(len(self.rows)) // 2
        return smaller if self.resizes and smaller >= FEWEST_ROWS else 0

    def _resize(self) -> None:
        """Halve a half-empty batch, and grow a full cache. No size is skipped, so a later call finds all compiled."""
        assert self.past is not None
        live = {place: row for place, row in enumerate(self.rows) if row}
        tokens, count = max(len(row.text) for row in live.values()), self._fewer_rows
        if len(live) > count:
            self._make_room(tokens)
            return
        spare = count - len(live)
        size = _grown(self.past.cache.capacity, tokens)
        self.past = programs.resized(self.past, [*live, *[min(live)] * spare], size, self.config, self.mesh)
        self.rows = [*live.values(), *[None] * spare]

    def _decode(self, stride: int) -> News:
        """Until there is something to do for the host: a row to fill, a batch to shrink or a cache to grow."""
        assert self.past is not None
        size, live = self.past.cache.capacity, [row for row in self.rows if row]
        has_next = bool(self.waiting or self.prefilled) and not self.is_fixed
        fewest = max(0, len(live) - self.prefill_rows) if has_next else self._fewer_rows
        until = min(stride, size, *(size + 1 - len(row.text) for row in live if len(row.text) + row.room > size + 1))

        request = self.settings.request(self.rows, size)
        advance = programs.compiled_advance(self.config, self.mesh, shapes_of((request, self.past.cache.source)))
        self.past, written = advance(self.settings.params, self.past, request, np.int32(until), np.int32(fewest))
        tokens, steps, broken, stuck = jax.device_get((written.tokens, written.step, written.broken, written.stuck))
        report_faults(broken, stuck)

        news = []
        for row, written_here in zip(self.rows, tokens[:, :steps].tolist(), strict=True):
            if row is not None and (new := [token for token in written_here if token >= 0]):
                row.text += new
                row.room -= len(new)
                news.append((row.reply, new))
        if self.is_fixed:
            self.kept.keep([row.text if row else [] for row in self.rows], self.past)
        return news

    def _free_ended_rows(self) -> None:
        """A reply that has filled the context waits again, to be read from its latter half."""
        for place, row in enumerate(self.rows):
            if row is not None and (row.reply.is_over or not row.room):
                self.rows[place] = None
                if not row.reply.is_over:
                    self.waiting.appendleft(row.reply)
