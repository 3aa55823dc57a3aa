"""RunFolder: the one place that knows a training run's files."""

import contextlib
import json
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from transformer.errors import UserError
from transformer.storage import checkpoint, files
from transformer.storage.validation_score import ValidationScore

FORMAT_VERSION = 1
LOGS = METRICS, SAMPLES = "metrics.jsonl", "samples.jsonl"


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def around(cls, checkpoint_path: Path) -> "RunFolder":
        """Where the run of a checkpoint would be."""
        return cls(checkpoint_path.parent.parent)

    @property
    def exists(self) -> bool:
        return (self.path / "run.json").is_file()

    @property
    def recipe(self) -> Path:
        return self.path / "recipe.toml"

    @property
    def events(self) -> Path:
        return self.path / "tensorboard"

    @property
    def profile(self) -> Path:
        return self.path / "profile"

    @property
    def frozen(self) -> Path:
        return self.path / "frozen"

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / str(step)

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Be this folder's only writer. The lock ends with the process, however that ends."""
        if not self.exists:
            self._make()
        lock = filelock.FileLock(self.path / ".lock")
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise UserError(f"Another trainer is writing to {self.path}. Stop it, or choose another --out.") from None
        try:
            yield
        finally:
            lock.release()

    def _make(self) -> None:
        ours = {".lock", ".run.json.partial"}
        if self.path.exists() and (not self.path.is_dir() or files.contents(self.path) - ours):
            raise UserError(f"{self.path} is not empty, and is not a run directory. Choose another --out.")
        with files.claim(self.path), files.writing(self.path):  # `prepare` or `export` may be writing here
            self.path.mkdir(exist_ok=True)
            (self.path / ".lock").touch()

    def read(self) -> dict[str, Any]:
        """What the run is: its model, settings and data."""
        record = files.read_json(self.path / "run.json")
        files.check_version(record, FORMAT_VERSION, self.path)
        return record

    def write(self, record: dict[str, Any], recipe: str, tokenizer: str | None) -> None:
        files.write_json(self.path / "run.json", {"format_version": FORMAT_VERSION, **record})
        files.write_text(self.recipe, recipe)
        if tokenizer is not None:
            files.write_text(self.path / "tokenizer.json", tokenizer)
        (self.path / "checkpoints").mkdir(exist_ok=True)

    def steps(self) -> list[int]:
        numbered = (folder for folder in (self.path / "checkpoints").glob("*") if folder.name.isdecimal())
        return sorted(int(folder.name) for folder in numbered if checkpoint.is_finished(folder))

    def best(self) -> tuple[int | None, ValidationScore]:
        """The kept checkpoint that validated best, and how well. Of equals, the earliest."""
        best_step, best = None, ValidationScore()
        for step in self.steps():
            with contextlib.suppress(checkpoint.DamagedError):
                val_score = ValidationScore.of(checkpoint.read_manifest(self.checkpoint(step)))
                if val_score.beats(best):
                    best_step, best = step, val_score
        return best_step, best

    def best_step(self) -> int | None:
        return self.best()[0]

    def find(self, step: int | str) -> Path:
        """The checkpoint for "latest", "best" or a step number."""
        self.read()
        steps = self.steps()
        if not steps:
            raise UserError(f"{self.path} has no checkpoint yet. Let training reach its first one.")
        chosen = {"latest": lambda: steps[-1], "best": self.best_step}.get(str(step), lambda: step)()
        if chosen is None:
            raise UserError(f"No checkpoint in {self.path} has a validation loss, so none is best. Use latest.")
        if str(chosen) not in map(str, steps):
            raise UserError(f"{self.path} has no step {step!r}. Use latest, best, or one of {steps}.")
        return self.checkpoint(int(chosen))

    def prune(self, keep: int) -> None:
        """Keep the last few checkpoints and the best."""
        old = set(self.steps()[:-keep])
        if old:  # finding the best reads every manifest, which a run that keeps them all must not do at each save
            old.discard(self.best_step())  # type: ignore[arg-type]
        for step in old:
            self._discard(self.checkpoint(step))

    def _discard(self, folder: Path) -> None:
        """Renaming first means that none is ever half deleted."""
        shutil.rmtree(folder.replace(folder.with_name(f".{folder.name}.partial.old")), ignore_errors=True)

    def _move(self, source: Path, target: Path) -> None:
        source.replace(target)

    def sweep(self) -> None:
        """Remove what an unfinished save or deletion left. Only for the writer, between saves."""
        for leftover in [*self.path.glob("checkpoints/.*.partial*"), *self.path.glob(".frozen.partial*")]:
            shutil.rmtree(leftover, ignore_errors=True)

    def discard_frozen(self) -> None:
        self.sweep()
        if self.frozen.exists():
            self._discard(self.frozen)

    def set_aside(self, step: int) -> Path:
        names = (self.checkpoint(step).with_name(f"{step}.damaged{n or ''}") for n in range(10_000))
        aside = next(name for name in names if not name.exists())
        self._move(self.checkpoint(step), aside)
        return aside

    def metrics(self) -> list[dict[str, Any]]:
        return self.lines(METRICS)

    def lines(self, log: str) -> list[dict[str, Any]]:
        """The lines of one of the LOGS, without one that a crash tore."""
        rows = []
        with contextlib.suppress(FileNotFoundError):
            for line in (self.path / log).read_bytes().splitlines():
                with contextlib.suppress(ValueError):
                    rows.append(json.loads(line))
        return [row for row in rows if isinstance(row, dict) and "step" in row]

    def write_lines(self, log: str, rows: list[dict[str, Any]]) -> None:
        files.write_text(self.path / log, "".join(json.dumps(row) + "\n" for row in rows))

    def append_line(self, log: str, row: dict[str, Any]) -> None:
        with (self.path / log).open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")
