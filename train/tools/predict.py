"""A model's result for each record of a source: a task's prediction, or a vector. Neither holds the records."""

import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np

from train.data.documents import read_texts
from train.data.read import Source
from train.data.record import plain
from train.data.tally import tally, unnoted
from train.evaluate import perplexity
from train.tasks.examples import CHUNK, reading_tokenizer
from train.tasks.head import HeadTask
from train.terminal import in_chunks
from train.tools.record_files import Fields, columns_of
from transformer.errors import UserError
from transformer.inference.pooling import embed_texts, with_prompt
from transformer.model import Model


def predict(model: Model, task: HeadTask, source: Source, window: int | None) -> tuple[list[str], Iterator[Fields]]:
    """The names of all fields, and each record in order, with its own fields and then the prediction's."""
    task.bind(model, window)
    columns, total = columns_of(each.record.fields for each in task.examples(source, unnoted, labelled=False))
    added = [_free_name(name, columns) for name in task.predicted_fields()]

    def records() -> Iterator[Fields]:
        with tally() as note:
            for encoded, logits in task.results(model, task.examples(source, note, labelled=False), total, note):
                values = task.predict(encoded, logits) if logits else [None] * len(added)
                yield encoded.example.record.fields | dict(zip(added, values, strict=True))

    return columns + added, records()


def _free_name(name: str, columns: Sequence[str]) -> str:
    """No added field may replace one of the input's."""
    options = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
    free = next(option for option in options if option not in map(plain, columns))
    if free != name:
        warnings.warn(f"The data has a field {name!r} already, so the new one is {free!r}.", stacklevel=1)
    return free


def count_texts(source: Source) -> int:
    """Reading them all first also finds a fault in the last line before the model runs."""
    total = filled = 0
    for _, text in read_texts(source.tables()):
        total, filled = total + 1, filled + bool(text.strip())
    if not filled:
        raise UserError(f"{source.name} holds no text: it is empty, or its text field is.")
    return total


def embed(model: Model, source: Source, total: int, prompt_name: str | None, file: BinaryIO) -> int:
    """Write a vector for each of `total` records, as a .npy array. Returns their width."""
    tokenizer = reading_tokenizer(model.tokenizer, source.reading.parse_special)
    details = model.details if prompt_name is None else with_prompt(model.details, prompt_name)
    with tally() as note:
        for chunk in in_chunks(read_texts(source.tables()), "Embedding", total, CHUNK):
            records, texts = zip(*chunk, strict=True)
            vectors = embed_texts(texts, tokenizer, model.config, details, model.replicas(), model.mesh)
            for index in vectors.cut:
                note(f"{{}} texts were cut to fit {vectors.limit} tokens", records[index].where)
            for index, text in enumerate(texts):
                if index in vectors.empty or not text.strip():
                    outcome = "get a row of zeros" if index in vectors.empty else "still have their rows"
                    note(f"{{}} records have no text, and {outcome}", records[index].where)
            if not file.tell():
                header = {"descr": "<f4", "fortran_order": False, "shape": (total, vectors.array.shape[1])}
                np.lib.format.write_array_header_1_0(file, header)
            file.write(vectors.array.astype("<f4").tobytes())
    return vectors.array.shape[1]


def last_word(model: Model, source: Source, total: int) -> dict[str, Any]:
    """Accuracy, and perplexity per word, on each text's last word, as lm-evaluation-harness defines them."""
    if model.config.encoder_layers:
        raise UserError("--last-word needs a decoder alone. Without it, an encoder-decoder is scored on pairs.")
    loss, right, count = 0.0, 0, 0
    for chunk in in_chunks(read_texts(source.tables()), "Scoring", total, 256):
        contexts, words = [], []
        for record, text in chunk:
            context, _, word = text.rstrip().rpartition(" ")
            if word and not context:
                raise UserError(f"{record.where} is a single word, so its last word has no context.")
            if word:
                contexts.append(context)
                words.append(" " + word)
        for score in model.score(contexts, words):
            loss, right, count = loss - score.logprob, right + score.is_greedy, count + 1
    return {"accuracy": right / count, "perplexity": perplexity(loss / count), "loss": loss / count, "texts": count}
