"""A conversation as training examples: each answer follows exactly the tokens that generation feeds for it."""

import functools
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Bool

from transformer.errors import UserError
from transformer.text.chat import default_template
from transformer.text.tokenizer import Tokenizer

Message = Mapping[str, Any]
ANCHORS = ("\n", "a", "0", ".")  # no tokenizer merges all of these with what follows
MARK = "7f3a9c51e8"  # shows where a template puts a message's content


@dataclass
class Example:
    """Tokens that begin a conversation and end with an answer's end token."""

    ids: list[int]
    answers: list[tuple[int, int]]  # where each begins, and where it has ended

    @property
    def scored(self) -> Bool[np.ndarray, " T"]:
        mask = np.zeros(len(self.ids), bool)
        for start, stop in self.answers:
            mask[start:stop] = True
        return mask


class _Encoder:
    """Tokenises a text that keeps growing, without reading its earlier turns again."""

    def __init__(self, tokenizer: Tokenizer, variables: Mapping[str, Any]) -> None:
        self.tokenizer, self.variables = tokenizer, variables
        self.text = ""  # up to and including an end token, before which nothing depends on what follows
        self.ids: list[int] = []
        self.end = ""

    def render(self, messages: Sequence[Message], opens_reply: bool = True) -> str:
        return self.tokenizer._render_chat(messages, self.variables, opens_reply)

    def encode(self, text: str) -> list[int]:
        ids = self._from_known(text) or self.tokenizer._encode_rendered(text)
        for name, token in _parting_ends(self.tokenizer).items():
            if text.count(name) == ids.count(token) > 0:
                self.text = text[: text.rindex(name) + len(name)]
                self.ids, self.end = ids[: len(ids) - ids[::-1].index(token)], name
        return ids

    def _from_known(self, text: str) -> list[int] | None:
        if not self.text or not text.startswith(self.text):
            return None
        rest = self.tokenizer._encode_rendered(self.end + text.removeprefix(self.text))
        return self.ids + rest[1:] if rest[:1] == self.ids[-1:] else None


@functools.lru_cache(8)
def _parting_ends(tokenizer: Tokenizer) -> dict[str, int]:
    """The end tokens at which the tokenizer always splits a text, and which stand for nothing else."""
    added = tokenizer.backend.get_added_tokens_decoder()
    ends = {number: added[number] for number in tokenizer.end_ids if number in added}
    return {
        token.content: number
        for number, token in ends.items()
        if token.special and not token.normalized and not token.single_word and number != tokenizer._unknown_id
    }


def is_answer(message: Message) -> bool:
    """An assistant's turn with `weight` 0 is only context, as in OpenAI's fine-tuning files."""
    return message["role"] == "assistant" and message.get("weight") != 0


def encode_turns(tokenizer: Tokenizer, messages: Sequence[Message], **variables: Any) -> list[Example]:
    """Usually one example. A template that rewrites earlier turns, as Qwen3's does, needs a new one at each rewrite."""
    examples: list[Example] = []
    encoder = _Encoder(tokenizer, variables)
    for number, message in enumerate(messages):
        if not is_answer(message):
            continue
        prompt, answer = _encode_answer(encoder, messages[:number], message)
        if not examples or prompt[: len(examples[-1].ids)] != examples[-1].ids:
            examples.append(Example([], []))
        example = examples[-1]
        example.ids = prompt + answer
        example.answers.append((len(prompt), len(example.ids)))
    return examples


def encode_answer(
    tokenizer: Tokenizer, history: Sequence[Message], message: Message, **variables: Any
) -> tuple[list[int], list[int]]:
    """The ids that generation feeds after `history`, and those that it should then write, with the end token."""
    return _encode_answer(_Encoder(tokenizer, variables), history, message)


def _encode_answer(encoder: _Encoder, history: Sequence[Message], message: Message) -> tuple[list[int], list[int]]:
    tokenizer = encoder.tokenizer
    template = default_template(tokenizer.settings, bool(encoder.variables.get("tools")))
    if message.get("tool_calls") and "tool_calls" not in template:
        raise UserError(f"Message {len(history) + 1} has tool_calls, which this model's chat template leaves out.")
    prompt_text = _prompt_text(encoder, history)
    answer_text = _answer_text(encoder, history, message, prompt_text)
    prompt, whole = encoder.encode(prompt_text), encoder.encode(prompt_text + answer_text)
    is_parted = whole[: len(prompt)] == prompt
    answer = whole[len(prompt) :] if is_parted else _ids_apart(tokenizer, answer_text)
    return prompt, _through_end(encoder, answer, [*history, message])


def _prompt_text(encoder: _Encoder, history: Sequence[Message]) -> str:
    if history:
        return encoder.render(history)
    # Generation never opens a conversation, and many templates cannot render an empty one.
    marked = encoder.render([{"role": "assistant", "content": MARK}], opens_reply=False)
    return marked.partition(MARK)[0].rstrip(" ")


def _answer_text(encoder: _Encoder, history: Sequence[Message], message: Message, prompt_text: str) -> str:
    """What the template adds to the prompt for this answer."""
    whole = encoder.render([*history, message], opens_reply=False)
    if whole.startswith(prompt_text):
        return whole.removeprefix(prompt_text)
    # Some templates write the system text only while a question is the last message, as Mistral's does.
    question = [earlier for earlier in history if earlier["role"] == "user"][-1:]
    if question:
        prompt_text = encoder.render(question)
        whole = encoder.render([*question, message], opens_reply=False)
        if whole.startswith(prompt_text):
            return whole.removeprefix(prompt_text)
    raise UserError(
        f"Message {len(history) + 1} cannot be trained as generation would write it. The model's chat template ends "
        f"a prompt with {prompt_text[-40:]!r}, and does not write that before this answer. Use a template that does."
    )


def _ids_apart(tokenizer: Tokenizer, text: str) -> list[int]:
    """For an answer that would merge with its header. Alone, it might gain a tokenizer's opening space."""
    for anchor in ANCHORS:
        anchor_ids, whole = tokenizer._encode_rendered(anchor), tokenizer._encode_rendered(anchor + text)
        if anchor_ids and whole[: len(anchor_ids)] == anchor_ids:
            return whole[len(anchor_ids) :]
    raise UserError(
        f"The tokenizer merges the answer {text[:40]!r} with the header before it, so the loss cannot tell them apart."
    )


def _through_end(encoder: _Encoder, answer: list[int], messages: Sequence[Message]) -> list[int]:
    """The answer as far as the token at which generation stops."""
    tokenizer, ends = encoder.tokenizer, encoder.tokenizer.end_ids
    for length, token in enumerate(answer, 1):
        if token in ends:
            return answer[:length]
    opener = _next_turns_opener(encoder, messages)
    if opener and opener[0] in ends:  # as in GLM, where the user's header ends the answer
        return answer + opener

    while answer and not tokenizer.decode(answer[-1:]).strip():
        answer = answer[:-1]
    name = tokenizer.backend.id_to_token(answer[-1]) if answer else None
    if name not in tokenizer.special_ids:
        raise UserError(
            f"The model's chat template writes no end token after message {len(messages)}, so the model could not "
            "learn to stop. Use a template that writes {{ eos_token }} after each answer."
        )
    warnings.warn(
        f"The chat template ends an answer with {name}, at which generation does not stop. Add its id, {answer[-1]}, "
        f"to eos_token_id in the model's generation_config.json, or generate with --stop '{name}'.",
        stacklevel=1,
    )
    return answer


def _next_turns_opener(encoder: _Encoder, messages: Sequence[Message]) -> list[int]:
    """The first token that a further question would add, if there is one."""
    closed = encoder.render(messages, opens_reply=False)
    continued = encoder.render([*messages, {"role": "user", "content": MARK}])
    if not continued.startswith(closed):
        return []
    return encoder.tokenizer._encode_rendered(continued.removeprefix(closed))[:1]
