"""Scoring an encoder-decoder on pairs."""

from typing import Any

from train.data.packing import PairRows, row_widths
from train.data.pair_tokens import tokenize_pairs
from train.data.pairs import PairSource
from train.objectives.pairs import Pairs
from train.recipe.schema import Recipe
from train.recipe.sections import MeshSizes
from train.start.pair_feed import check_vocabulary, start_token
from train.tools.evaluate import perplexity, total_loss
from transformer.errors import UserError
from transformer.inference.batching import bucket
from transformer.model import Model

SHORTEST_ROW = 64  # tokens; short pairs fill a longer row better, but attention's cost grows with it


def evaluate_pairs(
    model: Model, source: PairSource, window: int | None = None, sizes: MeshSizes | None = None
) -> dict[str, Any]:
    """The mean loss of all the targets' tokens. Each side of a pair is cut to `window`, or to the model's context."""
    config, objective = model.config, Pairs(Recipe())
    objective.check(config)
    if model.tokenizer is None:
        raise UserError(f"This model has no tokenizer to read {source.name} with.")
    limit = config.max_len if window is None else window
    if not 1 <= limit <= config.max_len:
        raise UserError(f"--window must be from 1 to the model's context, {config.max_len}. It is {window}.")
    pairs = tokenize_pairs(source, model.tokenizer, limit, "model.max_len" if window is None else "--window")
    check_vocabulary(pairs, config)
    longest = int(max(pairs.sources.lengths.max(), pairs.targets.lengths.max()))
    length = min(config.max_len, bucket(max(longest, SHORTEST_ROW)))
    rows = PairRows(pairs, row_widths([pairs], length), start_token(config, model.tokenizer))
    total, counted = total_loss(model, objective, rows.in_order, rows.count, length, sizes)
    loss = total / counted
    return {"loss": loss, "perplexity": perplexity(loss), "tokens": int(counted), "pairs": len(pairs), "window": limit}
