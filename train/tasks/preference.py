"""Direct preference optimisation (DPO; Rafailov et al., 2023).

An answer's reward is beta * log(p / p_reference), and the loss is -log sigmoid(chosen's reward - rejected's).
"""

import dataclasses
import json
import os
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from train.data import chats, columns
from train.data.chats import Chat
from train.data.read import Source, Table
from train.data.record import Record, plain, structure
from train.data.tally import Note
from train.evaluate import Request
from train.initial_model import InitialModel
from train.stored_run import StoredRun
from train.tasks.base import Measured, plus_auxiliary, weighted_means
from train.tasks.chunked_logits import map_logits
from train.tasks.examples import Encoded, Example, ExampleTask, Result, require_records
from transformer.config import Config, require_vocabulary_head
from transformer.errors import UserError
from transformer.functional.cache import require_causal
from transformer.functional.forward import forward
from transformer.functional.head_loss import token_losses
from transformer.model import Model
from transformer.parts import Params
from transformer.storage.stored import read_reference
from transformer.text.messages import Message
from transformer.text.turns import encode_answer

SIDES = ("chosen", "rejected")
PROMPTS = ("prompt", "conversations", "messages", "instruction", "question", "input")  # the first that is there


class Sides(NamedTuple):
    """Both begin with the same `prompt` tokens, which are not scored."""

    prompt: int
    chosen: Int[np.ndarray, " T"]
    rejected: Int[np.ndarray, " U"]


class Preference(ExampleTask):
    """An example's texts are a prompt and two answers: all plain, or a Chat and two messages. Its target is Sides."""

    needs_reference = True
    per_token = ("tokens", "targets")
    fills = {"targets": -1}  # noqa: RUF012

    def check(self, config: Config) -> None:
        super().check(config)
        require_vocabulary_head(config, "The preference objective")
        require_causal(config, "The preference objective")

    def read(self, table: Table, note: Note, labelled: bool) -> Iterator[Example]:
        require_records(table, "Give JSON records or a table with a prompt, chosen and rejected.")
        typed = columns.typed_fields(table, "text_field")
        if not typed and (usual := table.find(*PROMPTS)):
            chats.warn_of_unread_fields(table, [usual, *SIDES], beside=True)
        for record in table:
            if record.is_blank:
                note("Skipped {} records with no text", record.where)
                continue
            field = next((name for name in typed or PROMPTS if record.get(name) not in (None, "", [])), None)
            yield Example(record, _comparison(record, field))

    def adapt(self, examples: Sequence[Example], initial: InitialModel, stored: StoredRun) -> InitialModel:
        self.forms = {"in the chat template" if _is_chat(each) else "as plain text" for each in examples}
        return initial.trained_on_chats() if any(map(_is_chat, examples)) else initial

    def target(self, example: Example, note: Note) -> Sides | None:
        """Each side is cut at its end. None for a record that then has nothing to teach."""
        limit, where = self.limit or self.config.max_len, example.where
        try:
            prompt, *sides = self._chat_ids(*example.texts) if _is_chat(example) else self._plain_ids(*example.texts)
        except UserError as error:
            raise UserError(f"{where}: {error}") from None
        if not _is_chat(example) and not self.recipe.parse_special:
            texts = " ".join(text.removesuffix(self.tokenizer.role("eos_token") or "") for text in example.texts)
            if typed := self.tokenizer.special_pattern.search(texts):
                note(f"{{}} records hold {typed[0]}, which is read as plain text without --parse-special", where)
        chosen, rejected = (np.array(side[:limit], np.int32) for side in sides)
        teaches = not np.array_equal(chosen, rejected)
        if sides[0] == sides[1]:
            note("{} records have the same chosen and rejected answer, and are skipped", where)
        elif not teaches:
            note(f"{{}} records fill all {limit} tokens before their answers differ, and are skipped", where)
        elif max(map(len, sides)) > limit:
            note(f"{{}} records have an answer cut, to fit in {limit} tokens", where)
        return Sides(prompt, chosen, rejected) if teaches else None

    def why_skipped(self) -> str:
        return f"none has answers that differ within {self.limit or self.config.max_len} tokens"

    def _chat_ids(self, chat: Chat, *answers: Message) -> tuple[int, list[int], list[int]]:
        (prompt, chosen), (_, rejected) = (
            encode_answer(self.tokenizer, chat.messages, x, **chat.variables) for x in answers
        )
        return len(prompt), prompt + chosen, prompt + rejected

    def _plain_ids(self, prompt: str, *answers: str) -> tuple[int, list[int], list[int]]:
        """Prompt and answer are tokenised as one text. A token that spans the join is the answer's."""
        tokenizer = self.tokenizer
        end, end_id = tokenizer.role("eos_token"), tokenizer.role_id("eos_token")

        def encode(text: str) -> list[int]:
            return tokenizer.wrapping[0] + tokenizer.encode(text, parse_special=self.recipe.parse_special)

        closing = [] if end_id is None else [end_id]
        chosen, rejected = (encode(prompt + answer.removesuffix(end or "")) + closing for answer in answers)
        shared = len(os.path.commonprefix([encode(prompt), chosen, rejected]))  # type: ignore[type-var]  # noqa: RUF071
        if shared:
            return shared, chosen, rejected
        # No token comes before the answers' first, so they follow a start token, as in generation with no prompt.
        start = tokenizer.role_id("bos_token") if tokenizer.role("bos_token") else end_id
        if start is None:
            raise UserError("The prompt has no token of its own, and this tokenizer has no start token.")
        return 1, [start, *chosen], [start, *rejected]

    def split_keys(self, examples: Sequence[Example]) -> tuple[list[str], list[str], Sequence[Hashable]]:
        prompts = [each.texts[0].messages if _is_chat(each) else each.texts[0] for each in examples]
        wholes = [json.dumps([x, *each.texts[1:]], sort_keys=True) for x, each in zip(prompts, examples, strict=True)]
        return list(map(json.dumps, prompts)), wholes, [0] * len(examples)

    def content(self, example: Example) -> Any:
        return example.target

    def encode(self, examples: Sequence[Example], limit: int | None, note: Note) -> list[Encoded]:
        """A row holds both sides, so that no device or micro-batch gets only one. Causality hides its padding."""
        encoded = []
        for example in examples:
            prompt, *sides = example.target
            tokens = np.zeros((2, max(map(len, sides)) - 1), np.int32)
            targets = np.full_like(tokens, -1)
            for side, ids in enumerate(sides):
                tokens[side, : len(ids) - 1] = ids[:-1]
                targets[side, prompt - 1 : len(ids) - 1] = ids[prompt:]
            encoded.append(Encoded(example, [{"tokens": tokens, "targets": targets}]))
        return encoded

    def fit_to(
        self, training: Sequence[Encoded], val: Sequence[Encoded], initial: InitialModel, stored: StoredRun
    ) -> InitialModel:
        return initial.fitted(1 + max(each.rows[0]["tokens"].shape[-1] for each in (*training, *val)))

    def remark(self) -> str:
        return f"read {' or '.join(sorted(self.forms))}"

    def settings(self) -> dict[str, Any]:
        return {"preference_beta": self.recipe.preference_beta}

    def count(self, batch: Any) -> Float[Array, ""]:
        return _is_record(batch).sum().astype(jnp.float32)

    def loss(self, params: Params, batch: Any, config: Config, key: PRNGKeyArray | None) -> Measured:
        rewards, auxiliary = self._rewards(params, batch, config, key)

        def mean(values: Array) -> Float[Array, ""]:
            return jnp.where(_is_record(batch), values, 0).sum() / jnp.maximum(self.count(batch), 1)

        loss, metrics = jax.tree.map(mean, _terms(rewards, jnp))
        return plus_auxiliary(loss, metrics, auxiliary)

    def _rewards(
        self, params: Params, batch: Any, config: Config, key: PRNGKeyArray | None
    ) -> tuple[Float[Array, "B 2"], dict[str, Array]]:
        policy, auxiliary = answer_logprobs(params, batch, config, key)
        reference, _ = answer_logprobs(params["reference"], batch, config, None)
        return self.recipe.preference_beta * (policy - reference), auxiliary

    def forward(self, params: Params, batch: Any, config: Config) -> Float[Array, "B 2"]:
        return self._rewards(params, batch, config, None)[0]

    def score(self, results: Iterable[Result]) -> dict[str, Any]:
        scores, count = weighted_means((_terms(rewards.astype(float), np), 1) for _, (rewards,) in results)
        return scores | {"records": count}

    def replicas(self, model: Model) -> list[Params]:
        return [own | {"reference": other} for own, other in zip(model.replicas(), self.reference, strict=True)]

    def evaluate(self, model: Model, source: Source, request: Request, first: int = 0) -> dict[str, Any]:
        """Against the run's own reference, and at its length."""
        stored, config = request.stored, model.config
        if stored.folder is None or stored.identity.get("objective") != "preference":
            raise UserError("Preferences are scored against a run's reference model. Give the folder of that run.")
        self.reference = Model(read_reference(stored.folder, config, model.mesh), config).replicas()
        return super().evaluate(model, source, dataclasses.replace(request, window=request.window or stored.length))


def _terms(rewards: Any, xp: Any) -> tuple[Any, dict[str, Any]]:
    """Each record's loss and metrics, from its two rewards. `xp` is NumPy, or JAX's."""
    chosen, margin = rewards[..., 0], rewards[..., 0] - rewards[..., 1]
    return xp.logaddexp(0, -margin), {"reward_accuracy": margin > 0, "reward_margin": margin, "chosen_reward": chosen}


def _is_chat(example: Example) -> bool:
    return isinstance(example.texts[0], Chat)


def _comparison(record: Record, field: str | None) -> tuple[Any, Any, Any]:
    """`field` holds the prompt. With none, the two answers begin with it."""
    for name in SIDES:
        if record.value(name) is None:
            raise UserError(f"{record.where}: {name!r} is null.")
    chosen, rejected = (_text_or_messages(record, name) for name in SIDES)
    prompt: Any = "" if field is None else _text_or_messages(record, field)
    is_instruction = plain(field or "") == "instruction" or record.find(*chats.BESIDE) is not None
    if is_instruction or not all(isinstance(value, str) for value in (prompt, chosen, rejected)):
        history: Any = chats.prompt_messages(record, field) if field is not None and isinstance(prompt, str) else prompt
        return _chat_comparison(record, history or [], chosen, rejected)
    if field is not None:
        return chats.prompt_text(record, field), chosen, rejected
    prompt = os.path.commonprefix([chosen, rejected]).removesuffix(" ")  # a space belongs to the word after it  # noqa: RUF071
    if not prompt:
        raise _no_prompt(record)
    return prompt, chosen.removeprefix(prompt), rejected.removeprefix(prompt)


def _text_or_messages(record: Record, field: str) -> Any:
    value = record.get(field)
    if chats.holds_messages(value) or chats.holds_messages(structure(value)) or isinstance(value, list | dict):
        return chats.read_messages(value, f"{record.where}, {field!r}")
    return record.text(field)


def _chat_comparison(record: Record, history: list[Message], *sides: Any) -> tuple[Chat, Message, Message]:
    where = record.where
    chosen, rejected = ([{"role": "assistant", "content": side}] if isinstance(side, str) else side for side in sides)
    for name, side in zip(SIDES, (chosen, rejected), strict=True):
        if not side or side[-1]["role"] != "assistant":
            raise UserError(f"{where}: {name!r} must end with the assistant's answer.")
    if chosen[:-1] != rejected[:-1]:
        raise UserError(f"{where}: chosen and rejected differ before their last message. Only that may differ.")
    shared = chosen[:-1]
    # Whole conversations may have their question in a field of its own as well.
    is_whole = bool(shared) and shared[0]["role"] in ("system", "user")
    follows_prompt = bool(history) and history[-1]["role"] != "user" and shared[: len(history)] != history
    history = shared if is_whole and not follows_prompt else history + shared
    if not history:
        raise _no_prompt(record)
    if history[-1]["role"] == "assistant":
        raise UserError(f"{where}: the prompt ends with the assistant's turn. End it before the two answers.")
    return chats.chat_of(record, history), chosen[-1], rejected[-1]


def _no_prompt(record: Record) -> UserError:
    return UserError(
        f"{record.where}: there is no prompt, and chosen and rejected do not begin with one. "
        f"If a field holds it, choose that with --text-field from: {record.listing}."
    )


def _is_record(batch: Any) -> Bool[Array, " B"]:
    return (jnp.asarray(batch["targets"]) >= 0).any((1, 2))


def answer_logprobs(
    params: Params, batch: Any, config: Config, key: PRNGKeyArray | None
) -> tuple[Float[Array, "B 2"], dict[str, Array]]:
    """Each answer's log-probability, and the losses that the model's parts add."""
    tokens, targets = (batch[name].reshape(-1, batch[name].shape[-1]) for name in ("tokens", "targets"))
    out = forward(params, tokens, config, logits=None, dropout_key=key)
    losses = map_logits(lambda wanted, logits: token_losses(logits, wanted), targets, [(params, out.hidden, config)])
    return -losses.sum(1).reshape(-1, 2), out.losses
