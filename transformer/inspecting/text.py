"""Showing users' text without letting it steer a terminal or reorder a line."""

import re

_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Control characters other than newline and tab, written as escapes."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def piece_label(piece: str) -> str:
    """A token on one line, with its white space visible."""
    return printable(piece).replace("\n", "↵").replace("\t", "⇥").replace(" ", "·") or "∅"
