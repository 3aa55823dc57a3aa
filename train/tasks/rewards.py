"""Calling a user's reward function as TRL does, and naming the record at which it fails."""

import asyncio
import copy
import functools
import inspect
import math
import numbers
import threading
import traceback
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from train.data.record import list_names, plain, quoted
from train.devices import hosts
from train.tasks.examples import Example
from transformer.errors import UserError
from transformer.inference.completions import Completion
from transformer.model import Model

RewardFunction = Callable[..., Any]  # reward(prompts, completions, **fields) gives one number for each completion
OURS = ("prompts", "completions", "completion_ids")
SIGNATURE = "reward(prompts, completions, **fields)"


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, since a reward's clients are tied to theirs. A notebook's own thread already runs another."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="reward", daemon=True).start()
    return loop


class Reward:
    """Arguments go by name. A function gets those that it names, and with `**fields` all of the records' fields."""

    def __init__(self, function: RewardFunction) -> None:
        if not callable(function) or isinstance(function, Model):  # calling a Model only gives advice
            advice = " To use several, write one that adds them up." if isinstance(function, list | tuple) else ""
            raise UserError(f"reward must be a function, {SIGNATURE}, got a {type(function).__name__}.{advice}")
        self.function = function
        parameters = inspect.signature(function).parameters.values()
        named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        self.named = {each.name for each in named}
        self.required = {each.name for each in named if each.default is each.empty}
        self.takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
        self.fields: dict[str, None] = {}  # of all the records, in order

    def take_fields(self, examples: Iterable[Example]) -> None:
        """Refuse a function that needs a field which no record has, before anything is compiled."""
        for example in examples:
            if not example.record.is_bare:
                self.fields |= {name: None for name in example.record.fields if plain(name) != "prompt"}
        if clash := [name for name in OURS if name in self.fields]:
            raise UserError(f"The data has a field {clash[0]!r}, which is also an argument of the reward. Rename it.")
        if missing := sorted(self.required - {*OURS, *self.fields}):
            raise UserError(
                f"The reward takes an argument {missing[0]!r}, and the data has no such field. It is called by name, "
                f"as {SIGNATURE}, and the fields are: {list_names(self.fields) or 'none'}."
            )

    def __call__(self, examples: Sequence[Example], replies: Sequence[Completion]) -> Float[np.ndarray, " R"]:
        """Only the leading process calls the function, so that all agree even if it is random."""
        return np.array(hosts.from_leader(lambda: self._rewards(examples, replies)))

    def _rewards(self, examples: Sequence[Example], replies: Sequence[Completion]) -> list[float]:
        try:
            values = self._call(examples, replies)
        except Exception as error:
            raise UserError(self._explain(error, examples, replies)) from error
        values = values.tolist() if hasattr(values, "tolist") else values
        if not isinstance(values, list | tuple) or len(values) != len(replies):
            found = f"{len(values)} rewards" if isinstance(values, list | tuple) else quoted(values)
            raise UserError(
                f"The reward returned {found} for {len(replies)} completions, in the batch that begins with "
                f"{examples[0].where}. Return a list with one number for each completion."
            )
        values = [value.item() if getattr(value, "shape", None) == () else value for value in values]
        for example, reply, value in zip(examples, replies, values, strict=True):
            if not isinstance(value, numbers.Real) or not math.isfinite(value):
                raise UserError(
                    f"{example.where}: the reward is {quoted(value)} for the completion {quoted(reply.text)}. "
                    "Return a finite number."
                )
        return [float(value) for value in values]

    def _call(self, examples: Sequence[Example], replies: Sequence[Completion]) -> Any:
        given = {name: [example.record.fields.get(name) for example in examples] for name in self.fields}
        given["prompts"] = [example.label for example in examples]
        given["completions"] = [
            reply.text if isinstance(example.label, str) else [{"role": "assistant", "content": reply.text}]
            for example, reply in zip(examples, replies, strict=True)
        ]
        if "completion_ids" in self.named:
            given["completion_ids"] = [reply.tokens for reply in replies]
        taken = {name: value for name, value in given.items() if self.takes_any or name in self.named}
        # Copies, since a function may change what it is given, and the records are read again.
        result = self.function(**{name: list(map(copy.deepcopy, values)) for name, values in taken.items()})
        if inspect.iscoroutine(result):
            return asyncio.run_coroutine_threadsafe(result, _event_loop()).result()
        return result

    def _explain(self, error: Exception, examples: Sequence[Example], replies: Sequence[Completion]) -> str:
        """The function took the whole batch, so it is called on each completion alone to find the one at fault."""
        file = getattr(getattr(inspect.unwrap(self.function), "__code__", None), "co_filename", None)
        last = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file][-1:]
        cause = "".join(traceback.format_exception_only(error)).strip()[:300]
        cause += "".join(f" (in {frame.filename}, line {frame.lineno})" for frame in last)
        for example, reply in zip(examples, replies, strict=True):
            try:
                self._call([example], [reply])
            except Exception as again:
                if repr(again) == repr(error):
                    return f"{example.where}: for the completion {quoted(reply.text)}, the reward raised {cause}."
        return f"For the batch that begins with {examples[0].where}, the reward raised {cause}."
