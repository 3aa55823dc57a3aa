"""Runs side by side. Those that differ only in their seed form a group."""

import json
import statistics
import warnings
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from train.recipe.file import with_defaults
from train.tools.plots import figure
from transformer.errors import UserError
from transformer.storage.run_folder import RunFolder

Group = dict[str, Any]


def compare_runs(paths: Sequence[str]) -> list[Group]:
    """Groups, best first. A run that stopped early is not averaged with ones that went further."""
    members = defaultdict(list)
    records = {}
    for path in {Path(path).resolve(): Path(path) for path in paths}.values():
        if not RunFolder(path).exists:
            raise UserError(f"{path} is not a run folder. Give the --out of `transformer train`.")
        records[path] = RunFolder(path).read()
    known = {key for record in records.values() for key in record["identity"] | record["execution"]}
    for path, record in records.items():
        rows = RunFolder(path).metrics()
        scored = [row for row in rows if row.get("val_loss") is not None]
        if not rows:
            raise UserError(f"{path} has logged nothing yet.")
        settings = record["identity"] | record["execution"] | {"steps": record["steps"], "init": record["init"]}
        settings = with_defaults(settings, known)
        seed = settings.pop("seed")
        settings["stopped at"] = (scored or rows)[-1]["step"] if rows[-1]["step"] < record["steps"] else None
        members[json.dumps(settings, sort_keys=True)].append((str(path), seed, record["parameters"], rows, scored))
    settings_of = [json.loads(key) for key in members]
    keys = {key for settings in settings_of for key in settings}
    differing = sorted(key for key in keys if len({str(settings.get(key)) for settings in settings_of}) > 1)
    scored_on = ["val_data", "tokenizer", "model.causal", "mask_rate"]
    scored_on += [] if settings_of[0].get("val_data") else ["data", "val_fraction"]
    if unlike := [key for key in scored_on if key in differing]:
        warnings.warn(f"These runs differ in {' and '.join(unlike)}, so their losses are not comparable.", stacklevel=2)
    groups = []
    for settings, runs in zip(settings_of, members.values(), strict=True):
        names, seeds, parameters, curves, scored = zip(*runs, strict=True)
        losses = [rows[-1]["val_loss"] for rows in scored if rows]
        groups.append({
            "runs": names,
            "seeds": seeds,
            "settings": {key: settings.get(key) for key in differing},
            "val_loss": statistics.mean(losses) if losses else None,
            "val_loss_std": statistics.stdev(losses) if len(losses) > 1 else None,
            "parameters": parameters[0],
            "tokens_per_second": statistics.median(row["tokens_per_second"] for rows in curves for row in rows),
            "curves": curves,
        })  # fmt: skip
    return sorted(groups, key=lambda group: (group["val_loss"] is None, group["val_loss"]))


def plot_runs(groups: Sequence[Group], path: Path) -> None:
    with figure(path, columns=2, size=(11, 4.2)) as panels:
        for panel, key, title in zip(panels, ("loss", "val_loss"), ("Training loss", "Validation loss"), strict=True):
            for number, group in enumerate(groups):
                label = ", ".join(f"{name}={value}" for name, value in group["settings"].items()) or group["runs"][0]
                for seed, rows in enumerate(group["curves"]):
                    points = [(row["step"], row[key]) for row in rows if row.get(key) is not None]
                    style = {"color": f"C{number % 10}", "marker": "o" if key == "val_loss" else None, "markersize": 3}
                    panel.plot(*zip(*points, strict=True), linewidth=1.2, label=None if seed else label[:80], **style)
            panel.set(title=title, xlabel="step")
        panels[0].legend(frameon=False, fontsize=8)
