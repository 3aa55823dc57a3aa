"""One prompt's reply as it grows, and how long it may be."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from transformer.config import Config
from transformer.errors import UserError
from transformer.inference.options import Options
from transformer.inference.sources import check_sources, start_of

USUAL_BUDGET = 128


@dataclass
class Reply:
    """One prompt's completion as it grows."""

    number: int
    prompt: list[int]
    budget: int
    least: int  # new tokens before it may end
    source: list[int] = field(default_factory=list)  # with an encoder; the prompt is then the start token
    tokens: list[int] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)
    stop_reason: Literal["length", "eos", "stop"] | None = None

    @property
    def is_over(self) -> bool:
        return self.stop_reason is not None or not self.budget

    def context(self, limit: int) -> list[int]:
        """The prompt and the reply so far, or their latest `limit` / 2 tokens once they fill the context."""
        latest = self.prompt[-limit:] + self.tokens[-limit:]
        half = max(1, limit // 2)
        return latest if len(latest) < limit else latest[-half:]


def plan_replies(
    prompts: list[list[int]], options: Options, config: Config, slide: bool, numbers: Sequence[int] | None = None
) -> list[Reply]:
    """Refuse what does not fit the context, unless the caller asked to slide. `numbers` choose the random streams."""
    if config.encoder_layers:
        check_sources(prompts, config)
        if slide:
            raise UserError("slide is for decoders alone: an encoder-decoder model writes one target from its start.")
    if slide and options.has_beams:
        raise UserError("A beam search keeps its whole context, so it cannot slide. Leave out slide, or beams.")

    replies = []
    for number, ids in zip(numbers or range(len(prompts)), prompts, strict=True):
        prompt, source = (start_of(config), ids) if config.encoder_layers else (ids, [])
        least = max(options.min_new_tokens or 0, (options.min_length or 0) - len(prompt))
        budget = _wanted(len(prompt), least, options)
        if not slide:
            budget = _fitted(number, len(prompt), budget, options, config)
        replies.append(Reply(number, prompt, budget, least, source))
    return replies


def _wanted(prompt_length: int, least: int, options: Options) -> int:
    if options.max_new_tokens is not None:
        return options.max_new_tokens
    if options.max_length is None:
        return max(USUAL_BUDGET, least, len(options.first_tokens or ()))
    if prompt_length >= options.max_length:
        raise UserError(
            f"A prompt of {prompt_length} tokens leaves no room under the folder's max_length={options.max_length}. "
            "Give max_new_tokens."
        )
    return options.max_length - prompt_length


def _fitted(number: int, prompt_length: int, budget: int, options: Options, config: Config) -> int:
    """A default shrinks to what fits, but not below what the caller asked for."""
    limit = config.max_len
    room = limit if config.encoder_layers else limit - prompt_length
    if options.max_new_tokens is None:
        budget = max(min(budget, room), 1, options.min_new_tokens or 0, len(options.first_tokens or ()))
    if budget <= room:
        return budget
    if config.encoder_layers:
        raise UserError(f"The model writes at most {limit} tokens, not {budget}. Ask for fewer.")
    raise UserError(
        f"Prompt {number + 1}'s {prompt_length} tokens and {budget} new ones make {prompt_length + budget}, but the "
        f"model's context holds {limit}. Ask for fewer, or let it forget the oldest with slide=True (--slide)."
    )
