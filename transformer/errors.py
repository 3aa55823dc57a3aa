"""The error that a user's mistake raises."""

import difflib
from collections.abc import Callable, Iterable


class UserError(ValueError):
    """Bad input. The message names the cause and the fix. The command prints it, and exits with status 2.

    Example:
        >>> import transformer as tj
        >>> tj.Config(num_layers=0)
        Traceback (most recent call last):
        transformer.errors.UserError: num_layers must be between 1 and 4,096, got 0.
    """


def suggest(
    word: str,
    known: Iterable[str],
    spell: Callable[[str], str] = repr,
    otherwise: str | None = None,
    cutoff: float = 0.6,
) -> str:
    """A sentence that offers the closest known word. If none is close, it lists them all, or is `otherwise`."""
    options = list(known)
    close = difflib.get_close_matches(word, options, n=1, cutoff=cutoff)
    return f"Did you mean {spell(close[0])}?" if close else otherwise or f"Choose from: {', '.join(options)}."
