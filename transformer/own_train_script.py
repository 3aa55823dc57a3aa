"""A script named train.py that says `from train import fit` imports itself. Python blames a circular import."""

import ast
import importlib.util
import os
import sys

TRAINER_NAMES = {"fit", "Recipe", "Run", "load_extra_weights"}


def refuse_self_import() -> None:
    """Raise an ImportError that names the cause, if the running script is about to fail in that way."""
    script = getattr(sys.modules.get("__main__"), "__file__", None) or ""
    if os.path.basename(script) != "train.py" or not os.path.isfile(script) or not _is_found_as_train(script):
        return
    with open(script, "rb") as file:
        tree = ast.parse(file.read())
    if wanted := sorted(_taken_from_train(tree) & TRAINER_NAMES - _defined(tree)):
        raise ImportError(
            f"{script} is named train.py, so it hides the trainer's `train` package and would import itself. "
            f"Write `from transformer.train import {', '.join(wanted)}`, or rename the script."
        )


def _is_found_as_train(script: str) -> bool:
    spec = importlib.util.find_spec("train") if "train" not in sys.modules else sys.modules["train"].__spec__
    return spec is not None and os.path.realpath(spec.origin or "") == os.path.realpath(script)


def _taken_from_train(tree: ast.Module) -> set[str]:
    """The names in `from train import name` and `train.name`. An import inside `try` may be meant to fail."""
    names: set[str] = set()
    for statement in tree.body:
        if isinstance(statement, ast.ImportFrom) and statement.module == "train":
            names |= {alias.name for alias in statement.names}
        elif isinstance(statement, ast.Import) and any(alias.name == "train" for alias in statement.names):
            attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
            names |= {node.attr for node in attributes if ast.unparse(node.value) == "train"}
    return names


def _defined(tree: ast.Module) -> set[str]:
    return {node.name for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
