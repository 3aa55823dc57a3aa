"""Chats that are longer than a window lose their end, so that no answer is scored without all that came before it."""

import warnings

import numpy as np

from train.data.shards import Tokens
from transformer.errors import UserError


def fitted_documents(tokens: Tokens, start: int, stop: int, width: int, limit: str) -> list[tuple[int, int, int]]:
    """Where each document from `start` to `stop` begins, is first scored, and ends.

    A chat ends after `width` tokens, and is left out if none of those is scored. `limit` names the setting.
    """
    assert tokens.starts is not None and tokens.answers is not None
    first, last = np.searchsorted(tokens.starts, [start, stop])
    begins, answers = np.asarray(tokens.starts[first:last]), np.asarray(tokens.answers[first:last])
    ends = np.append(begins[1:], stop)[: len(begins)]
    if tokens.gaps is not None:
        is_chat = np.isin(begins, tokens.gaps[::2])
        is_long = is_chat & (ends - begins > width)
        is_lost = is_long & (answers - begins >= width)
        if is_long.any():
            longest = int((ends - begins)[is_long].max())
            if is_lost.all():
                raise UserError(
                    f"No chat's first answer begins within {limit} tokens. Raise it: the longest chat has {longest:,}."
                )
            _note_long(int(is_long.sum()), int(is_lost.sum()), int(is_chat.sum()), longest, limit)
        ends = np.where(is_long, begins + width, ends)
        begins, answers, ends = begins[~is_lost], answers[~is_lost], ends[~is_lost]
    return list(zip(begins.tolist(), answers.tolist(), ends.tolist(), strict=True))


def longest_example(tokens: Tokens) -> int:
    """The tokens of the longest chat, or prompt with its completion; 0 if there is none."""
    if tokens.answers is None or tokens.starts is None:
        return 0
    starts = np.asarray(tokens.starts)
    return int(np.diff(starts, append=len(tokens))[np.asarray(tokens.answers) > starts].max(initial=0))


def _note_long(long: int, lost: int, chats: int, longest: int, limit: str) -> None:
    message = f"{long:,} of {chats:,} chats are over {limit} tokens, and are cut there; the longest has {longest:,}."
    if lost:
        message += f" That leaves {lost:,} of them no answer, and those are skipped."
    warnings.warn(f"{message} Raise it to keep more.", stacklevel=2)
