"""Running a task model on texts: labels, entities and answers."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Int

from transformer.arguments import as_list, whole_number
from transformer.config import SEQUENCE_HEADS, TASK_METHODS, Config
from transformer.errors import UserError
from transformer.explicit import any_mesh
from transformer.functional.checks import check_range
from transformer.functional.forward import forward
from transformer.inference.batching import map_sequences, pad_left, tuned
from transformer.inference.entities import Entity, find_entities, logits_by_word
from transformer.inference.labels import Label, read_label
from transformer.inference.spans import MAX_ANSWER_TOKENS, Answer, best_answer
from transformer.parts import Params
from transformer.text.tasks import Row, TaskEncoder, Text, Window, notice_cut
from transformer.text.tokenizer import Tokenizer

OBJECTIVES = {"classify": "classify", "tag": "tag", "answer": "span"}  # what trains the head that each method needs


@any_mesh
def task_logits(params: Params, tokens: Int[Array, "B T"], types: Int[Array, "B T"], config: Config) -> Array:
    """Both arrays are padded on the left with -1."""
    type_ids = jnp.maximum(types, 0) if config.num_token_types > 1 else None
    logits = forward(params, tokens, config, mask=tokens >= 0, token_type_ids=type_ids).logits
    assert logits is not None
    return logits


def require_head(config: Config, method: str) -> None:
    """Refuse a model whose head does not serve this method of Model."""
    own = TASK_METHODS.get(config.head)
    if own is None:
        raise UserError(
            f"This model has no head for {method}. "
            f"Train one: transformer train --init MODEL --objective {OBJECTIVES[method]} --data FILE."
        )
    if own != method:
        raise UserError(f"This model has a {config.head} head, so it cannot {method}. Use {own}.")


def as_texts_or_pairs(given: Any) -> list[Text]:
    if isinstance(given, tuple) and len(given) == 2 and all(isinstance(text, str) for text in given):
        raise UserError("A tuple of two texts could be one pair or two inputs. Write [(first, second)], or a list.")
    inputs = []
    for index, item in enumerate(as_list("texts_or_pairs", given)):
        is_pair = isinstance(item, list | tuple | np.ndarray) and np.shape(np.array(item, object)) == (2,)
        if not all(isinstance(text, str) for text in (item if is_pair else [item])):
            raise UserError(f"Each input is a text or a pair of texts, but texts_or_pairs[{index}] is {item!r:.60}.")
        inputs.append((item[0], item[1]) if is_pair else item)
    return inputs


class Predictor:
    """A task model, ready to read texts. `copies` holds its weights once for each device that runs batches."""

    def __init__(
        self,
        copies: list[Params],
        config: Config,
        tokenizer: Tokenizer,
        details: Mapping[str, Any],
        mesh: Mesh | None = None,
        max_length: int | None = None,
    ) -> None:
        if max_length is not None and whole_number("max_length", max_length, least=1) > config.max_len:
            raise UserError(f"max_length={max_length} is over the model's context, max_len={config.max_len}.")
        self.copies, self.config, self.details, self.mesh = copies, config, details, mesh
        self.encoder = TaskEncoder(tokenizer, config, details, max_length)

    def classify(self, inputs: Sequence[Text]) -> list[Label]:
        rows, cut = self.encoder.texts(inputs)
        notice_cut(cut, len(rows), self.encoder.limit)
        for number, row in enumerate(rows, 1):
            if not len(row.tokens):
                raise UserError(f"Text {number} has no tokens, and this tokenizer has no special one to stand for it.")
        is_log_odds = bool(self.details.get("reranker"))
        return [read_label(logits, self.config, is_log_odds) for logits in self.logits(rows)]

    def tag(self, texts: Sequence[str]) -> list[list[Entity]]:
        labels, read = self.config.labels, self.encoder.running_texts(texts)
        all_logits = self.window_logits([windows for windows, _ in read])
        return [
            find_entities(text, spans, logits_by_word(len(spans), windows, logits, labels), labels)
            for text, (windows, spans), logits in zip(texts, read, all_logits, strict=True)
        ]

    def answer(
        self, questions: Sequence[str], contexts: Sequence[str], max_answer_tokens: int = MAX_ANSWER_TOKENS
    ) -> list[Answer]:
        read, cut = self.encoder.questions(questions, contexts)
        notice_cut(cut, len(read), self.encoder.limit, "question")
        return [
            best_answer(context, windows, logits, max_answer_tokens)
            for context, windows, logits in zip(contexts, read, self.window_logits(read), strict=True)
        ]

    def window_logits(self, read: Sequence[Sequence[Window]]) -> list[list[np.ndarray]]:
        """The logits of each text's windows. All are batched together."""
        logits = iter(self.logits([window.row for windows in read for window in windows]))
        return [list(itertools.islice(logits, len(windows))) for windows in read]

    def logits(self, rows: Sequence[Row]) -> list[np.ndarray]:
        """For each row, [C] from a head for whole texts, or else [T,C]."""
        config, run = self.config, tuned(task_logits, "config")
        if rows:
            check_range("Token id", np.concatenate([row.tokens for row in rows]), config.vocab_size or 0)

        def batch(params: Params, tokens: Any, indices: list[int]) -> Array:
            return run(params, tokens, pad_left([rows[index].types for index in indices], *tokens.shape), config)

        padded = map_sequences(batch, [row.tokens for row in rows], self.copies, self.mesh)
        if config.head not in SEQUENCE_HEADS:
            padded = [logits[len(logits) - len(row.tokens) :] for row, logits in zip(rows, padded, strict=True)]
        require_finite(padded)
        return padded


def require_finite(outputs: Sequence[np.ndarray]) -> None:
    if not all(np.isfinite(each).all() for each in outputs):
        raise UserError("The model's logits are not all finite. Its weights are damaged, or its training diverged.")
