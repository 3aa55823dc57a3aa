"""Which texts match, which are each other's negatives, and how well vectors tell the two apart."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from train.data.tasks import measures
from train.data.tasks.groups import Group
from transformer.errors import UserError

SCALE = 20.0  # on the cosines, as in sentence-transformers
MATCH_SHARE = 0.7  # of the way from the lowest score to the highest
POOL = 1000  # records among which an anchor's match is ranked


def find_matches(records: Sequence[Group]) -> Bool[np.ndarray, " N"]:
    """All records, or of those with a score, the ones that it calls alike."""
    first = records[0]
    if first.score is None:
        return np.ones(len(records), bool)
    scores = np.array([record.score for record in records])
    low, high = scores.min(), scores.max()
    if low == high <= 0:
        raise UserError(f"No pair is a match: every score is {high:g}, from {first.where} on.")
    if "premise" in map(str.lower, first.fields) and high == 2:
        raise UserError(
            f"{first.where}: the labels look like classes of inference, and not like scores. Keep only the pairs that "
            "entail and remove the labels, or use --objective classify."
        )
    least = low + MATCH_SHARE * (high - low)
    is_match = scores >= least
    if not is_match.all():
        warnings.warn(
            f"{is_match.sum():,} of {len(scores):,} pairs, from {first.where} on, score {least:g} or more and count as "
            "matches. Only matches train.",
            stacklevel=2,
        )
    return is_match


def rivals(text_ids: Any) -> Any:
    """From [B,K] ids, [B, (K-1)*B] flags: the matches, and then the negatives, that count against each anchor.

    The anchor's own text does not, nor any text that the batch gives as its match. NumPy and JAX arrays both serve.
    """
    anchors, matches, candidates = text_ids[:, 0], text_ids[:, 1], text_ids[:, 1:].T.reshape(-1)
    same_anchor = (anchors[:, None] == anchors[None]).astype(np.float32)
    is_known_match = same_anchor @ (matches[:, None] == candidates[None]).astype(np.float32) > 0
    return ~is_known_match & (anchors[:, None] != candidates[None]) & (candidates[None] >= 0)


def judge_vectors(
    vectors: Float[np.ndarray, "N K D"],
    text_ids: Int[np.ndarray, "N K"],
    is_match: Bool[np.ndarray, " N"],
    scores: Float[np.ndarray, " N"] | None,
    batch_size: int,
) -> dict[str, float]:
    """The loss in batches as large as training's, the match's rank in larger pools, and agreement with any scores."""
    vectors = vectors.astype(np.float64)
    vectors /= np.linalg.norm(vectors, axis=-1, keepdims=True)
    results = {"loss": math.nan}
    if is_match.any():
        matched = vectors[is_match], text_ids[is_match]
        losses = [np.log1p(np.exp(SCALE * lead).sum(1)) for lead in _leads(*matched, batch_size)]
        ranks = np.concatenate([1 + np.sum(~(lead < 0), axis=1) for lead in _leads(*matched, POOL)])
        results = {"loss": float(np.concatenate(losses).mean())}
        results |= {"accuracy": float(np.mean(ranks == 1)), "mrr": float(np.mean(1 / ranks))}
    if scores is not None:
        results["spearman"] = measures.spearman((vectors[:, 0] * vectors[:, 1]).sum(-1), scores)
    return results


def _leads(vectors: Float[np.ndarray, "N K D"], text_ids: Int[np.ndarray, "N K"], size: int) -> list[np.ndarray]:
    """For each group of at most `size` records, how much nearer each rival is to an anchor than its match is."""
    leads = []
    for group in np.array_split(np.arange(len(vectors)), math.ceil(len(vectors) / size)):
        candidates = vectors[group, 1:].swapaxes(0, 1).reshape(-1, vectors.shape[-1])
        cosines = vectors[group, 0] @ candidates.T
        leads.append(np.where(rivals(text_ids[group]), cosines - cosines.diagonal()[:, None], -np.inf))
    return leads
