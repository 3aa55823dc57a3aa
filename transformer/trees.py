"""Nested dicts as flat ones, and back."""

import functools
from collections.abc import Mapping
from typing import Any


def flatten(tree: Any, prefix: str = "", separator: str = "/") -> dict[str, Any]:
    """One dict, with keys such as "blocks/attn/q/kernel"."""
    if not isinstance(tree, Mapping):
        return {prefix[:-1]: tree}
    branches = (flatten(tree[key], f"{prefix}{key}{separator}", separator) for key in tree)
    return {path: leaf for branch in branches for path, leaf in branch.items()}


def unflatten(flat: Mapping[str, Any], separator: str = "/") -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for path, leaf in flat.items():
        *parents, name = path.split(separator)
        functools.reduce(lambda node, key: node.setdefault(key, {}), parents, tree)[name] = leaf
    return tree
