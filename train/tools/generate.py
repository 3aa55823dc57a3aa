"""A reply to each record of a source, a chunk at a time."""

import itertools
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from train.data.chats import Chat
from train.data.record import Record
from train.data.special import note_typed_token
from train.data.tally import tally
from train.terminal import progress
from transformer.errors import UserError
from transformer.inference.completions import Completion
from transformer.inference.replies import plan_replies
from transformer.model import Model
from transformer.text.joins import encode_joins

CHUNK = 1024  # prompts, among which those of like length are run together
Prompt = tuple[Record, str | Chat]


def complete(
    model: Model, prompts: Iterable[Prompt], total: int, settings: Mapping[str, Any]
) -> Iterator[tuple[Record, Completion]]:
    """In order, as one call of `Model.generate` would give them. A blank prompt gets an empty result."""
    settings, numbered, done = dict(settings), enumerate(prompts), 0
    chat, slide = settings.pop("chat", None), settings.pop("slide", False)
    variables = {name: settings.pop(name, None) for name in ("tools", "enable_thinking")}
    decoder = model.decoder(**settings)

    def encode(record: Record, prompt: str | Chat) -> list[int]:
        try:
            if isinstance(prompt, Chat):
                return model.encode_prompt(prompt.messages, **(variables | prompt.variables))
            return model.encode_prompt(prompt, chat, **variables)
        except UserError as error:
            raise UserError(f"{record.where}: {error}") from None

    with tally() as note, progress("Generating", total) as update:

        def report(count: int) -> None:
            nonlocal done
            done += count
            update(done)

        while chunk := list(itertools.islice(numbered, CHUNK)):
            filled = {number: both for number, both in chunk if isinstance(both[1], Chat) or both[1].strip()}
            if not chat:
                check_raw_prompts(model, [text for _, text in filled.values() if isinstance(text, str)])
            rows = list(itertools.starmap(encode, filled.values()))
            replies = plan_replies(rows, decoder.options, model.config, slide, list(filled))
            completions = dict(zip(filled, decoder.complete(replies, report), strict=True))
            for number, (record, _) in chunk:
                if number not in completions:
                    note("{} inputs are blank, and get an empty result", record.where)
                elif completions[number].stop_reason == "length" and "max_new_tokens" not in settings:
                    note("{} replies did not end by themselves: raise --max-new-tokens", record.where)
                yield record, completions.get(number, Completion("", [], "eos"))


def check_raw_prompts(model: Model, prompts: list[str]) -> None:
    """Warn of a typed special token, and of a last space, which a model has seen only as a part of the next word."""
    tokenizer = model.tokenizer
    if tokenizer is None:
        return
    note_typed_token(prompts, tokenizer)
    spaced = [
        prompt for prompt in prompts if prompt.endswith(" ") and prompt.strip() and not model.config.encoder_layers
    ]
    tokenizer.check_characters("".join(spaced))
    joins = encode_joins([(prompt, "the") for prompt in spaced], tokenizer.encode_batch)
    if [context for context, _ in joins] != tokenizer.encode_batch(spaced):
        warnings.warn(
            "The prompt ends in a space, which this tokenizer joins to the next word. "
            "Leave it out, and the model will write it.",
            stacklevel=2,
        )
