"""How a reply's tokens are chosen: the settings of `Model.generate`, checked alone and against each other."""

import dataclasses
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from transformer.arguments import one_of, whole_number
from transformer.errors import UserError
from transformer.inference.beams import Search
from transformer.inference.sampling import Sampling, checked_sampling
from transformer.settings import warn_idle
from transformer.text.tokenizer import checked_ids

SAMPLING = ("temperature", "top_k", "top_p", "min_p")
SEARCH = ("length_penalty", "early_stopping")
MOST_BEAMS = 256  # each attends over the slots of all, so the work grows with their square


class Default(float):
    """A number that the caller did not give, and which a folder's own setting may therefore replace."""


TEMPERATURE = Default(1.0)


@dataclass(frozen=True)
class Options:
    """None is a setting that was not given."""

    max_new_tokens: int | None = None
    temperature: float = TEMPERATURE
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    beams: int | None = None
    length_penalty: float | None = None
    early_stopping: bool | Literal["never"] | None = None
    repetition_penalty: float | None = None
    no_repeat_ngram_size: int | None = None
    min_new_tokens: int | None = None
    first_tokens: Sequence[int] | None = None
    last_token: int | None = None
    max_length: int | None = None  # these two come from a folder, and count the prompt too
    min_length: int | None = None

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None and value is not TEMPERATURE}

    @property
    def has_beams(self) -> bool:
        return self.beams not in (None, 1)

    @property
    def has_rules(self) -> bool:
        limits = (self.no_repeat_ngram_size, self.min_new_tokens, self.min_length, self.first_tokens)
        return any(limits) or self.repetition_penalty not in (None, 1) or self.last_token is not None

    @property
    def sampling(self) -> Sampling:
        return checked_sampling(self.temperature, self.top_k, self.top_p, self.min_p)

    @property
    def search(self) -> Search:
        penalty = np.float32(1 if self.length_penalty is None else self.length_penalty)
        is_exhaustive = self.early_stopping == "never"
        return Search(penalty, np.bool_(self.early_stopping and not is_exhaustive), np.bool_(is_exhaustive))


def checked_options(options: Options, vocab_size: int) -> Options:
    """The same settings as plain values."""
    checked_sampling(options.temperature, options.top_k, options.top_p, options.min_p)
    given, plain = options.given(), {}
    for name in ("max_new_tokens", "min_new_tokens", "no_repeat_ngram_size", "max_length", "min_length", "beams"):
        if name in given:
            plain[name] = whole_number(name, given[name], least=int(name == "beams"))
    _check_between("length_penalty", options.length_penalty, -8, 8)  # length ** penalty must fit a float32
    _check_between("repetition_penalty", options.repetition_penalty, 1e-6, 1e6)
    one_of("early_stopping", given.get("early_stopping", False), (False, True, "never"))
    first_tokens = _token_ids("first_tokens", given.get("first_tokens", []), vocab_size)
    if options.last_token is not None:
        (plain["last_token"],) = _token_ids("last_token", [options.last_token], vocab_size)
    options = dataclasses.replace(options, first_tokens=first_tokens, **plain)  # type: ignore[arg-type]

    most, least = options.max_new_tokens, max(options.min_new_tokens or 0, len(first_tokens))
    if most is not None and least > most:
        raise UserError(f"min_new_tokens or first_tokens asks for {least} tokens, but max_new_tokens is {most}.")
    if options.has_beams:
        _check_beams(options)
    else:
        warn_idle({name: "it is for a search with several beams" for name in SEARCH if name in given})
    return options


def _check_between(name: str, value: Any, low: float, high: float) -> None:
    if value is not None and not (isinstance(value, numbers.Real) and low <= float(value) <= high):
        raise UserError(f"{name} must be a number from {low:g} to {high:g}, got {value!r}.")


def _token_ids(name: str, ids: Any, vocab_size: int) -> list[int]:
    try:
        return checked_ids(ids, vocab_size)
    except UserError as error:
        raise UserError(f"In {name}: {error}") from None


def _check_beams(options: Options) -> None:
    if (options.beams or 0) > MOST_BEAMS:
        raise UserError(f"beams must be at most {MOST_BEAMS}, got {options.beams}.")
    neutral = {"temperature": (0, 1), "top_k": (None, 0), "top_p": (None, 1), "min_p": (None, 0)}
    drawing = [f"{name}={getattr(options, name)}" for name in SAMPLING if getattr(options, name) not in neutral[name]]
    if drawing:
        raise UserError(
            f"A search with {options.beams} beams draws nothing at random, so it cannot honour {', '.join(drawing)}. "
            "Leave that out, or sample with beams=1."
        )
