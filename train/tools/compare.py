"""Runs side by side. Those that differ only in their seed form a group."""

import math
import statistics
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from train.migrate import with_defaults
from train.recipe.file import by_name
from train.tools.setting_names import readable, typed_names
from transformer.errors import UserError
from transformer.storage.files import any_path
from transformer.storage.run_folder import RunFolder

Group = dict[str, Any]


@dataclass(frozen=True)
class _Run:
    name: str
    seed: int
    settings: dict[str, Any]  # all but the seed
    parameters: int
    rows: list[dict[str, Any]]
    scores: dict[str, Any]  # the last validation
    best_by: str | None


def compare_runs(paths: Sequence[str]) -> list[Group]:
    """Groups, best first. A run that stopped early is not averaged with ones that went further."""
    runs = _read_runs(paths)
    keys = sorted({key for run in runs for key in run.settings})
    differing = [key for key in keys if any(run.settings.get(key) != runs[0].settings.get(key) for run in runs)]
    scored_on = [
        "val_data",
        "tokenizer",
        "model.causal",
        "mask_rate",
        "own val_batches",
        "own validate",
        "preference_beta",
    ]
    if not runs[0].settings.get("val_data") and not runs[0].settings.get("own val_batches"):
        scored_on += ["data", "val_fraction"]
    if unlike := [key for key in scored_on if key in differing]:
        warnings.warn(f"These runs differ in {' and '.join(unlike)}, so their losses are not comparable.", stacklevel=2)
    metrics = {run.best_by for run in runs}
    best_by = metrics.pop() if len(metrics) == 1 else None
    groups = []
    while runs:
        values = [[run.settings.get(key) for key in differing] for run in runs]
        alike = [run for run, own in zip(runs, values, strict=True) if own == values[0]]
        groups.append(_group(alike, differing, best_by))
        runs = [run for run, own in zip(runs, values, strict=True) if own != values[0]]
    typed = [typed_names(group["runs"][0]) for group in groups]
    for key in differing:
        for group, value in zip(
            groups, readable(key, [group["settings"][key] for group in groups], typed), strict=True
        ):
            group["settings"][key] = value
    return sorted(groups, key=_rank)


def _rank(group: Group) -> tuple[float, float]:
    """The highest metric comes first, and then the lowest loss."""
    metric, loss = group.get("val_metric"), group["val_loss"]
    return math.inf if metric is None else -metric, math.inf if loss is None else loss


def _read_runs(paths: Sequence[str]) -> list[_Run]:
    records = {}
    for path in {path.resolve(): path for path in map(any_path, paths)}.values():
        if not RunFolder(path).exists:
            raise UserError(f"{path} is not a run directory. Give the --out of `transformer train`.")
        records[path] = RunFolder(path).read()
    known = {key for record in records.values() for key in record["identity"] | record["execution"]}
    runs = []
    for path, record in records.items():
        rows = RunFolder(path).metrics()
        if not rows:
            raise UserError(f"{path} has logged nothing yet.")
        scored = [row for row in rows if row.get("val_loss") is not None]
        settings = record["identity"] | record["execution"] | {"steps": record["steps"], "init": record["init"]}
        settings = by_name(with_defaults(settings, known))
        if settings.get("window") == settings.get("model.max_len"):  # one setting, unless it is a fine-tune
            settings.pop("window", None)
        settings["stopped at"] = (scored or rows)[-1]["step"] if rows[-1]["step"] < record["steps"] else None
        scores, seed = scored[-1] if scored else {}, settings.pop("seed")
        runs.append(_Run(str(path), seed, settings, record["parameters"], rows, scores, record.get("best_by")))
    return runs


def _mean_and_spread(runs: list[_Run], score: str, name: str) -> dict[str, float | None]:
    values = [run.scores[score] for run in runs if run.scores.get(score) is not None]
    return {
        name: statistics.mean(values) if values else None,
        f"{name}_std": statistics.stdev(values) if len(values) > 1 else None,
    }


def _group(runs: list[_Run], differing: list[str], best_by: str | None) -> Group:
    by_seed: dict[int, _Run] = {}
    for run in runs:
        if (first := by_seed.setdefault(run.seed, run)) is not run:
            message = f"{run.name} repeats the seed {run.seed} and the settings of {first.name}, so it is not averaged."
            warnings.warn(message, stacklevel=2)
    distinct = list(by_seed.values())
    metric = (
        {} if best_by is None else {"best_by": best_by, **_mean_and_spread(distinct, f"val_{best_by}", "val_metric")}
    )
    speeds = [row["tokens_per_second"] for run in runs for row in run.rows if "tokens_per_second" in row]
    return {
        "runs": [run.name for run in runs],
        "seeds": [run.seed for run in runs],
        "settings": {key: runs[0].settings.get(key) for key in differing},
        **metric,
        **_mean_and_spread(distinct, "val_loss", "val_loss"),
        "parameters": runs[0].parameters,
        "tokens_per_second": statistics.median(speeds) if speeds else 0.0,
        "curves": [run.rows for run in runs],
    }
