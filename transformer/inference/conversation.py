"""A chat that goes on: its messages, its cache, and what it forgets when the context is full."""

import dataclasses
from collections.abc import Callable, Generator
from typing import Any

from transformer.errors import UserError
from transformer.inference.completions import Decoder
from transformer.inference.kept_cache import KeptCache
from transformer.inference.replies import plan_replies
from transformer.text.chat import default_template
from transformer.text.tokenizer import checked_ids

USUAL_BUDGET = 512
Messages = list[dict[str, str]]


class Conversation:
    """Each reply is the one that `generate` gives for all the messages so far. `notify` takes notices."""

    def __init__(self, decoder: Decoder, system: str | None, notify: Callable[[str], None], **variables: Any) -> None:
        if decoder.config.encoder_layers:
            raise UserError("A chat needs a decoder alone, and this model has an encoder. Use `transformer generate`.")
        default_template(decoder.tokenizer.settings)
        self.decoder = dataclasses.replace(decoder, kept=KeptCache())
        self.system: Messages = [] if system is None else [{"role": "system", "content": system}]
        self.turns: Messages = []  # questions and their replies
        self.notify, self.variables = notify, variables  # the latter are the template's
        self.was_cut = False  # whether the latest reply ran out of tokens
        self._ids([{"role": "user", "content": ""}])  # a template that takes no system text says so now

    def reply(self, text: str) -> Generator[str, None, None]:
        """The reply, in pieces. If it is closed early, the pieces so far count as the reply."""
        config, options = self.decoder.config, self.decoder.options
        turns, ids = self._fitted([*self.turns, {"role": "user", "content": text}])
        wanted = USUAL_BUDGET if options.max_new_tokens is None else options.max_new_tokens
        options = dataclasses.replace(options, max_new_tokens=min(wanted, config.max_len - len(ids)))
        (reply,) = plan_replies([ids], options, config, slide=False)
        pieces = []
        try:
            for piece in self.decoder.stream(reply):
                pieces.append(piece)
                yield piece
        finally:
            self.turns = [*turns, {"role": "assistant", "content": "".join(pieces)}]
            self.was_cut = reply.stop_reason == "length"

    def _ids(self, turns: Messages) -> list[int]:
        ids = self.decoder.tokenizer.encode_chat(self.system + turns, **self.variables)
        return checked_ids(ids, self.decoder.config.vocab_size or 0)

    def _fitted(self, turns: Messages) -> tuple[Messages, list[int]]:
        """The latest turns that leave room for a reply, and their ids."""
        limit = self.decoder.config.max_len
        room = self.decoder.options.max_new_tokens or min(USUAL_BUDGET, max(1, limit // 4))
        kept, ids = turns, self._ids(turns)
        if len(ids) + room > limit:
            # What is kept must be read again, so free enough for that to happen seldom.
            while len(kept) > 1 and len(ids) + room > limit * 3 // 4:
                kept = kept[2:]
                ids = self._ids(kept)
        if not ids:
            raise UserError("The model's chat template wrote nothing for this message.")
        if len(ids) >= limit:
            raise UserError(f"The message makes a prompt of {len(ids):,} tokens. The model's context holds {limit:,}.")
        if dropped := len(turns) - len(kept):
            self.notify(f"The context of {limit:,} tokens is full, so the oldest {dropped} messages are forgotten.")
        return kept, ids
