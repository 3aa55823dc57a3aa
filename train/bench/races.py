"""bench train, decode and encode: who takes part, and what their times come to."""

import itertools
import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from typing import Any

from train.bench import shapes
from train.bench.harness import OURS, Contender, installed, started, summary, take_turns
from train.recipe.parts import read_parts
from train.terminal import say
from transformer.convert.sources import open_model
from transformer.errors import UserError

Row = dict[str, Any]
LIMIT = "the machine's limit"
FLEX = "torch.compile, FlexAttention"  # it trains only on a GPU
ONNX_EXPORTS = {"sentence-transformers/all-MiniLM-L6-v2": "Xenova/all-MiniLM-L6-v2"}


def _race(
    work: str, contenders: Mapping[str, Contender], limit: dict[str, str], tolerance: float, rounds: int
) -> list[Row]:
    with started({**contenders, LIMIT: ("limits:limit", limit)}, tolerance, optional=[FLEX]) as workers:
        results = {name: summary(seconds) for name, seconds in take_turns(workers, rounds).items()}
    facts, unit = workers[OURS].facts, limit["unit"]
    per_ms = workers[LIMIT].facts[unit] / results.pop(LIMIT)["median_ms"]
    # Only a contender in float32 beside narrower ones has other work to do. What any reaches is possible.
    work_of = {name: workers[name].facts.get(unit, facts[unit]) for name in results}
    per_ms = max(per_ms, *(work_of[name] / result["median_ms"] for name, result in results.items()))
    rows = []
    for name, result in results.items():
        ms = result["median_ms"]
        row = {"work": work, "name": name, **result, "tokens_per_second": 1e3 * facts["tokens"] / ms}
        row |= {"our_speedup": ms / results[OURS]["median_ms"], "share_of_limit": work_of[name] / ms / per_ms}
        row |= {f"limit_{unit}_per_second": 1e3 * per_ms, "device": facts["device"]}
        rows.append(row | ({"mfu": 1e3 * facts["flops"] / ms / facts["peak_flops"]} if facts.get("peak_flops") else {}))
    rows[0] |= {name: facts[name] for name in ("attention", "kernels") if name in facts}
    return rows


def _training(shape: str, folder: str, peers: bool, flax: bool = True, profile: bool = False) -> dict[str, Contender]:
    model, given = shapes.shape_recipe(shape).model, {"shape": shape, "folder": folder}
    contenders: dict[str, Contender] = {OURS: ("ours:train", given | {"profile": profile})}
    if peers and installed("torch"):
        kind = " nn.TransformerEncoder" if model.dropout else ""
        for name, compiled in (("PyTorch eager", False), ("torch.compile", True)):
            contenders[name + kind] = ("peer_torch:train", given | {"compiled": compiled})
        if shapes.is_packed(shape):
            contenders[FLEX] = ("peer_torch:train", given | {"compiled": True, "flex": True})
    if peers and flax and not model.bias and not shapes.is_packed(shape):
        contenders["plain Flax"] = ("peer_flax:train", given)
    return contenders


def train(shape: str, peers: bool, rounds: int, profile: bool = False) -> list[Row]:
    dtype = shapes.shape_recipe(shape).model.dtype
    with tempfile.TemporaryDirectory() as folder:
        limit, tolerance = {"unit": "flops", "dtype": dtype}, 2e-4 if dtype == "float32" else 0.1
        return _race(f"train {shape}", _training(shape, folder, peers, profile=profile), limit, tolerance, rounds)


def classify(data: list[str], peers: bool, rounds: int) -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        contenders: dict[str, Contender] = {OURS: ("ours:classify", {"data": data, "folder": folder})}
        if peers and installed("torch", "transformers"):
            for name, trim in (("transformers", False), ("transformers, least padding", True)):
                contenders[name] = ("peer_torch:classify", {"folder": folder, "trim": trim})
        return _race(f"classify, {shapes.TUNED_BATCHES} steps", contenders, {"unit": "flops"}, 2e-2, rounds)


def experts(rounds: int) -> list[Row]:
    names = {OURS: False, "a dense layer of the active size": True}
    contenders = {name: ("ours:feed_forward_layer", {"dense": dense}) for name, dense in names.items()}
    return _race("2 of 16 experts", contenders, {"unit": "flops"}, 0, rounds)


def decode(
    name: str, parts: list[str], batches: list[int], widths: list[int] | None, peers: bool, rounds: int, form: str
) -> list[Row]:
    """A race for each batch size and number of beams. By default only an encoder-decoder model also searches."""
    config, *_ = open_model(name, parts=read_parts(parts))
    has_encoder = config.encoder_layers > 0
    usual = [1, shapes.BEAMS] if has_encoder else [1]
    rows = []
    for beams, batch in itertools.product(widths or usual, batches):
        with tempfile.TemporaryDirectory() as folder:
            given = {"name": name, "folder": folder, "beams": beams}
            contenders = _ours("ours:decode", given | {"batch": batch, "parts": parts}, form)
            given |= {"has_encoder": has_encoder}
            if peers and installed("torch", "transformers"):
                if form == "float32":
                    contenders["transformers"] = ("peer_inference:decode_transformers", given)
                if form != "bfloat16" and installed("ctranslate2"):
                    contenders["CTranslate2"] = ("peer_inference:decode_ctranslate2", given | {"form": form})
            work = f"decode batch {batch}" + (f", {beams} beams" if beams > 1 else "") + _suffix(form)
            tolerance = 0 if form == "float32" else math.inf  # rounding sends a text another way, of the same length
            rows += [{"model": name} | row for row in _race(work, contenders, {"unit": "bytes"}, tolerance, rounds)]
    return rows


def _ours(function: str, given: dict[str, Any], form: str) -> dict[str, Contender]:
    """A narrower form races our own float32 too."""
    contenders = {OURS: (function, given | {"form": form})}
    return contenders if form == "float32" else contenders | {"ours in float32": (function, given)}


def _suffix(form: str) -> str:
    return "" if form == "float32" else f", {form}"


def encode(name: str, parts: list[str], peers: bool, rounds: int, form: str) -> list[Row]:
    """We cut a batch into pieces that fit the cache, so the peers are timed that way too."""
    contenders = _ours("ours:encode", {"name": name, "parts": parts}, form)
    with_torch = peers and form == "float32" and installed("torch", "transformers")
    with_onnx = peers and form != "bfloat16" and name in ONNX_EXPORTS and installed("onnxruntime")
    for rows in (shapes.TEXTS, 4):
        given = {"name": name, "rows": rows}
        if with_torch:
            contenders[f"transformers, {rows} at a time"] = ("peer_inference:encode_transformers", given)
        if with_onnx:
            given = given | {"export": ONNX_EXPORTS[name], "form": form}
            contenders[f"ONNX Runtime, {rows} at a time"] = ("peer_inference:encode_onnx", given)
    work, tolerance = f"encode {shapes.TEXTS} texts{_suffix(form)}", 1e-4 if form == "float32" else 0.05
    return _race(work, contenders, {"unit": "flops", "dtype": form}, tolerance, rounds)


def whole(recipe: str, data: list[str], parts: list[str], peers: bool, rounds: int) -> list[Row]:
    """The whole command from cold caches, once per seed, between timings of bare steps."""
    bare: Contender = ("ours:bare_step", {"recipe": recipe, "flags": {"data": data}, "parts": parts})
    rows = []
    with (
        tempfile.TemporaryDirectory() as folder,
        started(_training("small", folder, peers, False) | {"bare": bare}, 2e-4) as workers,
    ):
        del workers[OURS]  # it only vouches for the peers
        before = take_turns(workers, 3)
        for seed in range(rounds):
            say(f"Running {recipe} with seed {seed}")
            seconds, speed, validating, loss = _command(recipe, data, parts, seed)
            after = take_turns(workers, 3)
            step = {name: statistics.median(before[name] + after[name]) for name in workers}
            row: Row = {
                "work": recipe,
                "seed": seed,
                "val_loss": loss,
                "process_seconds": seconds,
                "tokens_per_second": speed,
            }
            row["share_of_bare_step"] = speed * step.pop("bare") / workers["bare"].facts["tokens"]
            row["share_without_validation"] = row["share_of_bare_step"] / (1 - validating)
            if step:
                row |= {
                    "pytorch_2000_steps_seconds": 2000 * min(step.values()),
                    "our_speedup": 2000 * min(step.values()) / seconds,
                }
            rows.append(row)
            before = after
    return rows


def _command(recipe: str, data: list[str], parts: list[str], seed: int) -> tuple[float, float, float, float | None]:
    """The process's seconds, the loop's tokens/s, validation's share of the loop, and the final loss."""
    with tempfile.TemporaryDirectory() as folder:
        command = [
            sys.executable,
            "-P",
            "-m",
            "train.cli",
            "train",
            recipe,
            "--seed",
            str(seed),
            "--out",
            f"{folder}/run",
        ]
        command += [f"--parts={path}" for path in parts]
        cold = {"TRANSFORMER_CACHE_DIR": f"{folder}/cache", "JAX_COMPILATION_CACHE_DIR": f"{folder}/compiled"}
        start = time.perf_counter()
        done = subprocess.run(
            command + (["--data", *data] if data else []), env=os.environ | cold, capture_output=True, text=True
        )
        seconds = time.perf_counter() - start
    speed = re.search(r"in ([\d.]+) s \(([\d.]+) s validating\): ([\d,]+) tokens/s", done.stderr)
    if done.returncode or speed is None:
        raise UserError(f"The run failed:\n{done.stderr[-1500:]}")
    loss = re.search(r"whole split: ([\d.]+)", done.stdout)
    validating = float(speed[2]) / (float(speed[1]) + 0.01)  # both are rounded
    return seconds, float(speed[3].replace(",", "")), validating, float(loss[1]) if loss else None
