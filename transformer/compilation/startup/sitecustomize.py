"""Python imports this at start-up, when `transformer profile` has put its directory on PYTHONPATH.

It removes its own traces, and starts a recorder once the script has imported JAX. Until then it imports nothing, so
the script's XLA_FLAGS take effect, and its own `train.py` or `transformer.py` keeps its name.
"""

import os
import sys

HERE = os.path.dirname(__file__)
ROOT = os.path.dirname(os.path.dirname(os.path.dirname(HERE)))  # holds the package `transformer`


def _restore_environment() -> str:
    """Returns the file for the spans."""
    _, separator, users = os.environ.pop("PYTHONPATH").partition(os.pathsep)
    if separator:
        os.environ["PYTHONPATH"] = users
    sys.path.remove(HERE)
    return os.environ.pop("TRANSFORMER_PROFILE_SPANS")


class _AfterJax:
    """A finder that leaves the finding to the others, and records from the moment that `import jax` ends."""

    def __init__(self, spans: str) -> None:
        self.spans, self.path, self.process = spans, [ROOT, *sys.path], os.getpid()

    def find_spec(self, name: str, *where: object) -> object:
        if name != "jax":
            return None
        finders = [finder for finder in sys.meta_path if finder is not self]
        spec = next(filter(None, (finder.find_spec(name, None) for finder in finders)), None)
        if spec is None or spec.loader is None:
            return None
        run = spec.loader.exec_module

        def run_and_record(module: object) -> None:
            del spec.loader.exec_module  # type: ignore[union-attr]
            run(module)  # type: ignore[arg-type]
            if self in sys.meta_path:
                sys.meta_path.remove(self)  # type: ignore[arg-type]
            self.record()

        spec.loader.exec_module = run_and_record  # type: ignore[method-assign]
        return spec

    def record(self) -> None:
        """Imports a private copy of the recorder, which leaves every module name of the script's free."""
        from importlib import import_module, machinery

        users = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "transformer"}
        path, before = sys.path, set(sys.modules)
        sys.path = self.path
        try:
            recorder = import_module("transformer.compilation.recorder")
            recorder.record_to_file(self.spans, self.process)
        finally:
            sys.path = path
            own = [entry for entry in path if entry not in self.path]
            for name in sys.modules.keys() - before:
                package = name.partition(".")[0]
                if package == "transformer" or machinery.PathFinder.find_spec(package, own):
                    del sys.modules[name]
            sys.modules.update(users)


def _start() -> None:
    finder = _AfterJax(_restore_environment())
    if "jax" in sys.modules:  # a .pth file imported it
        finder.record()
    else:
        sys.meta_path.insert(0, finder)  # type: ignore[arg-type]
    # The environment may have a sitecustomize of its own. If it has none, `site` expects this very ImportError.
    del sys.modules["sitecustomize"]
    __import__("sitecustomize")


if __name__ == "sitecustomize":
    _start()
