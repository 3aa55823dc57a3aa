"""The lines of metrics.jsonl, and their short form beside the progress bar."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from train.tasks.metrics import OUR_NAMES, finite
from train.terminal import duration

Row = dict[str, Any]
EPOCHS = "epochs/"  # before the name of a mixture's source


class Meter:
    """Measures the speed of training steps alone: validating and saving do not count."""

    def __init__(self, peak_tokens_per_second: float | None, epochs: Callable[[int], Mapping[str, float]]) -> None:
        """`epochs(step)` says how often each source of a mixture has been read."""
        self.peak, self.epochs = peak_tokens_per_second, epochs
        self.steps = self.tokens = 0  # of this process's whole run
        self.restart()

    def restart(self) -> None:
        self.tokens_before, self.since = self.tokens, time.perf_counter()

    def count(self, tokens: int) -> None:
        """One more step, of so many tokens."""
        self.steps += 1
        self.tokens += tokens

    def row(self, step: int, measured: Mapping[str, Any]) -> Row:
        speed = (self.tokens - self.tokens_before) / (time.perf_counter() - self.since)
        row = {
            "step": step,
            "loss": finite(measured["loss"]),
            "tokens_per_second": round(speed, 1),
            "grad_norm": finite(measured["grad_norm"]),
            "skipped_steps": int(measured["skipped"]),
        }
        if self.peak:
            row["mfu"] = round(speed / self.peak, 4)
        row |= {EPOCHS + name: epochs for name, epochs in self.epochs(step).items()}
        return row | {name: finite(value) for name, value in measured["metrics"].items()}

    def describe(self, row: Row, steps: int) -> str:
        parts = [f"{row['step']}/{steps}", _entry("loss", row["loss"], ".3f")]
        further = [name for name in row if name not in OUR_NAMES and not name.startswith(("val_", EPOCHS))]
        parts += [_entry(name, row[name], ".3g") for name in further]
        parts.append(f"{row['tokens_per_second']:,.0f} tokens/s")
        if "mfu" in row:
            parts.append(f"MFU {row['mfu']:.1%}")
        if row["skipped_steps"]:
            parts.append(f"{row['skipped_steps']} skipped")
        tokens_per_step = self.tokens / max(1, self.steps)
        left = (steps - row["step"]) * tokens_per_step / max(row["tokens_per_second"], 1e-9)
        return "  ".join([*parts, f"{duration(left)} left"])


def describe_validation(step: int, entries: Row, epochs: Mapping[str, float]) -> list[str]:
    """A line for the run, and one for each source of a mixture."""
    of_sources = {f"val_loss/{name}" for name in epochs}
    scores = [_entry(key.removeprefix("val_"), x, ".4f") for key, x in entries.items() if key not in of_sources]
    lines = [f"step {step}: validation {', '.join(scores)}"]
    for name, count in epochs.items():
        key = f"val_loss/{name}"
        loss = f"{_entry('loss', entries[key], '.4f')}, " if key in entries else ""
        lines.append(f"  {name}: {loss}{count:,.2f} epochs")
    return lines


def _entry(name: str, value: float | None, style: str) -> str:
    return f"{name} not finite" if value is None else f"{name} {value:{style}}"
