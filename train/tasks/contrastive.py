"""Sentence vectors from texts that belong together, with in-batch negatives (Henderson et al., 2017).

Each anchor must pick its own match among all the matches and negatives of the whole batch, by their cosines.
"""

import array
import dataclasses
import math
import re
import tempfile
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import IO, Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from train.data import columns
from train.data.labels import FLAGS, as_number, folded, label_text
from train.data.read import Source, Table
from train.data.record import Record, as_text, plain, quoted, structure
from train.data.split import fair_order, id_hashes, text_hashes
from train.data.tally import Note
from train.data.windows import scramble
from train.evaluate import Request
from train.initial_model import InitialModel
from train.stored_run import StoredRun
from train.tasks.base import Measured, with_auxiliary
from train.tasks.examples import Encoded, Example, ExampleTask, Result, require_records
from train.tasks.head import with_head
from train.tasks.scores import spearman
from transformer.config import Config
from transformer.errors import UserError
from transformer.functional.forward import forward
from transformer.inference.pooling import PLAIN_MEAN, embedding_rows, pool_hidden
from transformer.model import Model
from transformer.parts import Params

SCALE = 20.0  # on the cosines, as in sentence-transformers
MATCH_SHARE = 0.7  # of the way from the lowest score to the highest
POOL = 1000  # records among which an anchor's match is ranked
SCORES = ("label", "score", "similarity", "similarity_score", "relatedness_score", "is_duplicate")
FIELDS = (
    *((anchor, match) for anchor in ("anchor", "query", "question") for match in ("positive", "pos")),
    *columns.PAIRS,
    ("question", "answer"),
    ("query", "answer"),
    ("source", "target"),
    ("prompt", "completion"),
)
NEGATIVE = re.compile(r"(hard_)?neg(ative)?s?[ _]?\d*")


class Contrastive(ExampleTask):
    """An example's texts are an anchor, its match and any negatives. Its target says whether the two do match."""

    fills = {"text_ids": -1}  # noqa: RUF012
    texts_per_row = 0  # the most that any example has
    skip = 0  # tokens at the start of a text that are not pooled

    def read(self, table: Table, note: Note, labelled: bool) -> Iterator[Example]:
        require_records(table, "Give a table or JSON records with two texts that match.")
        field = columns.label_field(table, SCORES)
        anchor, match, *negatives = _text_fields(table, field)
        for record in table:
            against = [text for name in negatives for text in _texts(record, name)]
            matches = _texts(record, match)
            if not record.text(anchor).strip() or not matches or (negatives and not against):
                note("Skipped {} records with an empty text", record.where)
                continue
            score = None if field is None or negatives else _score(record, field)
            if field is not None and negatives:
                note(f"{field!r} is not read in {{}} records, which have a match and a negative", record.where)
            elif field is not None and score is None:
                note("{} records have no score, and are skipped", record.where)
                continue
            yield from (Example(record, (record.text(anchor), text, *against), score) for text in matches)

    def adapt(self, examples: Sequence[Example], initial: InitialModel, stored: StoredRun) -> InitialModel:
        """The model's own pooling, or a new one. Either way its vectors are now compared by cosine."""
        if self.recipe.batch_size < 2 and len(examples[0].texts) == 2:
            raise UserError("The other pairs of a batch are a pair's negatives, so batch_size must be 2 or more.")
        new = {"mode": "last" if initial.config.causal else "mean", "normalize": True}
        pooling = dict(initial.details.get("pooling", new))
        if pooling.get("similarity_fn_name", "cosine") != "cosine":
            pooling["similarity_fn_name"] = "cosine"
        initial = with_head(initial, self.recipe, "none")
        return dataclasses.replace(initial, details=initial.details | {"pooling": pooling})

    def survey(self, examples: Iterable[Example]) -> int:
        low, high, count, first = math.inf, -math.inf, 0, None
        for count, example in enumerate(examples, 1):  # noqa: B007
            first = first or example
            has_negatives = self.texts_per_row > 2 if self.texts_per_row else len(example.texts) > 2
            if (len(example.texts) > 2) != has_negatives or (example.label is None) != (first.label is None):
                raise UserError(f"The data mixes pairs, scored pairs or triples: see {example.where}.")
            self.texts_per_row = max(self.texts_per_row, len(example.texts))
            if example.label is not None:
                low, high = min(low, example.label), max(high, example.label)
        assert first is not None
        if low == high <= 0:
            raise UserError(f"No pair is a match: every score is {high:g}, from {first.where} on.")
        if first.record.find("premise") and high == 2:
            raise UserError(
                f"{first.where}: the labels look like classes of inference, and not like scores. Keep only the pairs "
                "that entail and remove the labels, or use --objective classify."
            )
        self.least_score = low + MATCH_SHARE * (high - low)
        return count

    def target(self, example: Example, note: Note) -> bool:
        is_match = example.label is None or example.label >= self.least_score
        if not is_match:
            note(f"{{}} pairs score under {self.least_score:g}. Only matches train", example.where)
        return is_match

    def split_keys(self, examples: Sequence[Example]) -> tuple[list[str], list[str], Sequence[Hashable]]:
        wholes = [" \0 ".join(example.texts) for example in examples]
        return [example.texts[0] for example in examples], wholes, [example.target for example in examples]

    def content(self, example: Example) -> Any:
        return example.texts, example.label

    def encode(self, examples: Sequence[Example], limit: int | None, note: Note) -> list[Encoded]:
        """A row holds all K texts: `tokens` and `mask` are [K,T]. `text_ids` is the same for equal texts."""
        texts = [text for example in examples for text in example.texts]
        all_ids, cut, self.skip = embedding_rows(texts, self.tokenizer, self.config, self.details, limit)
        owners = [example for example in examples for _ in example.texts]
        for place in cut:
            note(f"{{}} texts were cut to fit {len(all_ids[place])} tokens", owners[place].where)
        encoded, first = [], 0
        for example in examples:
            own, first = all_ids[first : first + len(example.texts)], first + len(example.texts)
            if min(map(len, own)) <= self.skip:
                raise UserError(f"{example.where}: a text has no tokens. Remove the record.")
            tokens = np.full((self.texts_per_row, max(map(len, own))), -1, np.int32)
            for side, ids in zip(tokens, own, strict=False):
                side[: len(ids)] = ids
            text_ids = np.full(self.texts_per_row, -1, np.int32)
            text_ids[: len(own)] = id_hashes(map(np.array, own)) % 2**31
            row = {"tokens": np.maximum(tokens, 0), "mask": tokens >= 0, "text_ids": text_ids}
            encoded.append(Encoded(example, [row]))
        return encoded

    def choose_training(self, encoded: Sequence[Encoded], note: Note) -> Bool[np.ndarray, " N"]:
        others = {number for each in encoded if each.example.target for number in each.rows[0]["text_ids"][1:].tolist()}
        if len(others - {-1}) < 2:
            raise UserError("The data has too few different matches to train on: each needs another as a negative.")
        return np.array([each.example.target for each in encoded])

    def fit_to(
        self, training: Sequence[Encoded], val: Sequence[Encoded], initial: InitialModel, stored: StoredRun
    ) -> InitialModel:
        self.best_by = "mrr" if all(each.example.target for each in val) else "spearman"
        return initial

    @property
    def pooling(self) -> dict[str, Any]:
        return self.details.get("pooling", PLAIN_MEAN)

    def remark(self) -> str:
        return f"{self.pooling['mode']} pooling"

    def micro_batches(self) -> int:
        """The loss needs the whole batch. `_vectors` takes it a part at a time."""
        return 1

    def count(self, batch: Any) -> Float[Array, ""] | None:
        return None

    def is_by_row(self, config: Config) -> bool:
        return False

    def loss(self, params: Params, batch: Any, config: Config, key: PRNGKeyArray | None) -> Measured:
        vectors, added = self._vectors(params, batch, config, key)
        candidates = vectors[:, 1:].swapaxes(0, 1).reshape(-1, vectors.shape[-1])
        cosines = jnp.matmul(vectors[:, 0], candidates.T, precision="highest")
        is_real = batch["text_ids"][:, 0] >= 0
        is_own = jnp.eye(len(cosines), len(candidates), dtype=bool)
        logits = jnp.where(is_own | rivals(jnp.asarray(batch["text_ids"])), SCALE * cosines, -1e9)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.arange(len(logits)))
        return with_auxiliary("task_loss", jnp.where(is_real, losses, 0).sum() / jnp.maximum(is_real.sum(), 1), added)

    def _vectors(
        self, params: Params, batch: Any, config: Config, key: PRNGKeyArray | None
    ) -> tuple[Float[Array, "B K D"], dict[str, Array]]:
        """With micro-batches, each is run again in the backward pass, so that only one's activations are kept."""
        parts, rows = self.recipe.micro_batches, len(batch["tokens"])
        if parts == 1:
            return self._embed(params, batch["tokens"], batch["mask"], config, key)

        def dealt(x: Array) -> Array:
            """Rows go to the parts in turn, so each part has some on every device."""
            whole = jnp.pad(x, ((0, -rows % parts), (0, 0), (0, 0)))
            return whole.reshape(-1, parts, *x.shape[1:]).swapaxes(0, 1)

        @jax.checkpoint
        def embed_part(part: tuple[Array, Array, Any]) -> tuple[Array, dict[str, Array]]:
            tokens, mask, part_key = part
            return self._embed(params, tokens, mask, config, part_key)

        keys = None if key is None else jax.random.split(key, parts)
        vectors, added = jax.lax.map(embed_part, (dealt(batch["tokens"]), dealt(batch["mask"]), keys))
        return vectors.swapaxes(0, 1).reshape(-1, *vectors.shape[2:])[:rows], jax.tree.map(jnp.mean, added)

    def _embed(
        self, params: Params, tokens: Any, mask: Any, config: Config, key: PRNGKeyArray | None
    ) -> tuple[Float[Array, "B K D"], dict[str, Array]]:
        """Vectors of length 1, and the losses that the model's parts add."""
        rows, count, width = tokens.shape
        real = jnp.reshape(mask, (-1, width))
        out = forward(params, tokens.reshape(-1, width), config, mask=real, logits=None, dropout_key=key)
        pooled = pool_hidden(out.hidden, real, self.pooling["mode"], False, self.skip)
        pooled = jnp.where(real.any(1, keepdims=True), pooled, 1)  # a filler's zeros would have no finite gradient
        return (pooled / jnp.linalg.norm(pooled, axis=-1, keepdims=True)).reshape(rows, count, -1), out.losses

    def forward(self, params: Params, batch: Any, config: Config) -> Float[Array, "B K D"]:
        return self._vectors(params, batch, config, None)[0]

    def score(self, results: Iterable[Result]) -> dict[str, Any]:
        """The loss in batches as large as training's, the match's rank in larger pools, and agreement with scores.

        A batch must not depend on the order of the file, so the vectors wait on the disk to be shuffled.
        """
        keys, text_ids, cosines, scores = array.array("Q"), array.array("i"), array.array("d"), array.array("d")
        with tempfile.TemporaryFile() as file:
            for encoded, (vectors,) in results:
                example, vectors = encoded.example, vectors[:, : self.pooling.get("truncate_dim")].astype(np.float64)
                vectors /= np.linalg.norm(vectors, axis=-1, keepdims=True)
                file.write(vectors.astype(np.float32).tobytes())
                keys.extend([int(text_hashes(example.texts[:1])[0]), example.number, example.target])
                text_ids.extend(encoded.rows[0]["text_ids"].tolist())
                cosines.append(vectors[0] @ vectors[1])
                scores.append(math.nan if example.label is None else example.label)
            hashes, numbers, is_match = np.reshape(keys, (-1, 3)).T
            order = fair_order(scramble(hashes, numbers), is_match.astype(int))
            matches, ids = order[is_match[order] > 0], np.reshape(text_ids, (len(order), -1))
            found = {"loss": math.nan}
            if len(matches):
                batches = _leads(file, vectors.shape, ids, matches, self.recipe.batch_size)
                losses = np.concatenate([np.log1p(np.exp(SCALE * lead).sum(1)) for lead in batches])
                pools = _leads(file, vectors.shape, ids, matches, POOL)
                ranks = np.concatenate([1 + np.sum(~(lead < 0), axis=1) for lead in pools])
                found = {"loss": float(losses.mean()), "accuracy": float(np.mean(ranks == 1))}
                found["mrr"] = float(np.mean(1 / ranks))
        return found | ({} if is_match.all() else {"spearman": spearman(cosines, scores)}) | {"records": len(order)}

    def evaluate(self, model: Model, source: Source, request: Request, first: int = 0) -> dict[str, Any]:
        """Its records are numbered after the run's own, as `val_data`'s are, so that they fall in the same batches."""
        trained_on = (
            request.stored.identity["data"] if request.stored.identity.get("objective") == "contrastive" else "0"
        )
        return super().evaluate(model, source, request, first=int(trained_on.split()[0].replace(",", "")))


def rivals(text_ids: Any) -> Any:
    """From [B,K] ids, [B, (K-1)*B] flags: the matches, and then the negatives, that count against each anchor.

    The anchor's own text does not, nor any text that the batch gives as its match. NumPy and JAX arrays both serve.
    """
    anchors, matches, candidates = text_ids[:, 0], text_ids[:, 1], text_ids[:, 1:].T.reshape(-1)
    same_anchor = (anchors[:, None] == anchors[None]).astype(np.float32)
    is_known_match = same_anchor @ (matches[:, None] == candidates[None]).astype(np.float32) > 0
    return ~is_known_match & (anchors[:, None] != candidates[None]) & (candidates[None] >= 0)


def _leads(
    file: IO[bytes], shape: tuple[int, ...], text_ids: Int[np.ndarray, "N K"], order: Int[np.ndarray, " M"], size: int
) -> Iterator[np.ndarray]:
    """For each group of at most `size` records, how much nearer each rival is to an anchor than its match is."""
    for group in np.array_split(order, math.ceil(len(order) / size)):
        vectors = np.empty((len(group), *shape), np.float32)
        for number, own in zip(group.tolist(), vectors, strict=True):
            file.seek(number * own.nbytes)
            own[:] = np.frombuffer(file.read(own.nbytes), np.float32).reshape(shape)
        cosines = vectors[:, 0].astype(np.float64) @ vectors[:, 1:].swapaxes(0, 1).reshape(-1, shape[-1]).T
        yield np.where(rivals(text_ids[group]), cosines - cosines.diagonal()[:, None], -np.inf)


def _text_fields(table: Table, score: str | None) -> list[str]:
    """The anchor's, the match's, and those of any negatives."""
    if typed := columns.typed_fields(table, "text_field", range(2, 2**20)):
        return typed
    negatives = [name for name in table.names if NEGATIVE.fullmatch(plain(name))]
    taken = [name for name in (score, *negatives) if name is not None]
    pair = columns.usual_fields(table, FIELDS, taken) or columns.fields_with_words(table, taken)
    if len(pair) != 2:  # a third could be a negative, or as well a label or a note
        raise UserError(
            f"{table.path}: it is not clear which fields hold a text and its match. Choose with --text-field A,B, or "
            f"with A,B,NEGATIVE, from: {table.listing}."
        )
    return pair + negatives


def _texts(record: Record, name: str) -> list[str]:
    """Those that are not blank, of a field that holds one text or a list of them."""
    value = structure(record.get(name))
    is_list = isinstance(value, list) and all(isinstance(item, str) for item in value)
    texts = [as_text(item, record.where, name) for item in (value if is_list else [record.get(name)])]
    return [text for text in texts if text.strip()]


def _score(record: Record, field: str) -> float | None:
    label = label_text(record.get(field), record.where)
    score = None if label is None else FLAGS.get(folded(label), as_number(label))
    if label is not None and score is None:
        raise UserError(
            f"{record.where}: {field!r} must be a number that says how alike the texts are, and it is {quoted(label)}. "
            "Or keep only the pairs that match, and remove this field."
        )
    return score
