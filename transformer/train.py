"""The trainer, for a script that cannot `import train` because a train.py of the user's own has that name.

`from transformer.train import fit, Recipe` always works, and so do `tj.fit` and `tj.Recipe`. Usually they are the very
objects of the `train` package. Where that is hidden, its files load as `transformer.train.*` instead, and the name
`train` stays the user's.
"""

import builtins
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import lazy_loader

if TYPE_CHECKING:
    from train import Recipe as Recipe
    from train import Run as Run
    from train import fit as fit
    from train import load_extra_weights as load_extra_weights

OUR_INIT = Path(__file__).parents[1] / "train" / "__init__.py"


def _is_hidden() -> bool:
    loaded = sys.modules.get("train")
    spec = importlib.util.find_spec("train") if loaded is None else loaded.__spec__
    return spec is None or spec.origin is None or Path(spec.origin).resolve() != OUR_INIT.resolve()


def _import(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> ModuleType:
    """`from train.step import ...`, in one of the trainer's own files, finds transformer.train.step."""
    if level == 0 and name.partition(".")[0] == "train":
        name = f"transformer.{name}"
    return builtins.__import__(name, globals, locals, fromlist, level)


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import}  # for this module alone
        super().exec_module(module)


class _Finder:
    """It answers only for the modules below this one."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith(f"{__name__}.") else None
        if spec is not None and spec.origin is not None:
            spec.loader = _Loader(name, spec.origin)
        return spec


PACKAGE = "train"  # the name under which the trainer's modules are found
if _is_hidden():
    PACKAGE = __name__
    __path__ = [str(OUR_INIT.parent)]
    sys.meta_path.insert(0, _Finder())
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(PACKAGE, str(OUR_INIT))
