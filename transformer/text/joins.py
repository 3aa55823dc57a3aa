"""The tokens of a context and its continuation: one rule for training, `eval` and `score`."""

from collections.abc import Callable, Sequence

Encode = Callable[[list[str]], list[list[int]]]  # texts to their ids, with no opening or closing tokens


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """How many leading items are the same."""
    shorter = min(len(first), len(second))
    if first[:shorter] == second[:shorter]:
        return shorter
    return next(index for index in range(shorter) if first[index] != second[index])


def encode_joins(pairs: Sequence[tuple[str, str]], encode: Encode) -> list[tuple[list[int], list[int]]]:
    """Each (context, continuation) as the ids of the whole text, in two parts.

    They part where the context's own tokens end. If the continuation changes those, the tokens that changed
    belong to it, and so does the context's trailing white space, as in lm-evaluation-harness.
    """
    wholes = encode([context + continuation for context, continuation in pairs])
    contexts = encode([context for context, _ in pairs])
    parts = []
    for (context, continuation), whole, alone in zip(pairs, wholes, contexts, strict=True):
        cut = shared_length(alone, whole)
        if cut < len(alone) and context[-1].isspace():
            cut = shared_length(encode([context.rstrip()])[0], whole)
        if 0 < cut == len(whole) and encode([continuation])[0]:  # one unknown token covers the end of both
            cut -= 1
        parts.append((whole[:cut], whole[cut:]))
    return parts
