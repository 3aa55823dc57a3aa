"""The lines of metrics.jsonl, and their short form beside the progress bar."""

import math
import time
from typing import Any

from train.terminal import duration


class Meter:
    """Measures the speed of training steps alone: validating and saving do not count."""

    def __init__(self, step: int, tokens_per_step: int, peak_tokens_per_second: float | None) -> None:
        self.tokens_per_step, self.peak = tokens_per_step, peak_tokens_per_second
        self.restart(step)

    def restart(self, step: int) -> None:
        self.step, self.since = step, time.perf_counter()

    def row(self, step: int, measured: dict[str, Any]) -> dict[str, Any]:
        speed = self.tokens_per_step * (step - self.step) / (time.perf_counter() - self.since)
        row = {"step": step, "loss": finite(measured["loss"]), "tokens_per_second": round(speed, 1)}
        row |= {"grad_norm": finite(measured["grad_norm"]), "skipped_steps": int(measured["skipped"])}
        return row | {"mfu": round(speed / self.peak, 4)} if self.peak else row

    def describe(self, row: dict[str, Any], steps: int) -> str:
        left = (steps - row["step"]) * self.tokens_per_step / max(row["tokens_per_second"], 1e-9)
        parts = [f"{row['step']}/{steps}", "loss not finite" if row["loss"] is None else f"loss {row['loss']:.3f}"]
        parts += [f"{row['tokens_per_second']:,.0f} tokens/s", *([f"MFU {row['mfu']:.1%}"] if "mfu" in row else [])]
        parts += [f"{row['skipped_steps']} skipped"] if row["skipped_steps"] else []
        return "  ".join([*parts, f"{duration(left)} left"])


def finite(value: Any) -> float | None:
    """JSON has no NaN."""
    return float(value) if math.isfinite(value) else None
