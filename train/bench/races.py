"""bench train, decode and encode: who takes part, and what their times come to."""

import contextlib
import dataclasses
import itertools
import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from train.bench import shapes
from train.bench.harness import OURS, Contender, Worker, installed, start, start_peers, started, summary, take_turns
from train.recipe.parts import read_parts
from train.terminal import say
from transformer.convert.sources import open_model
from transformer.errors import UserError

Row = dict[str, Any]
Races = Iterator[list[Row]]  # each race's rows, as soon as it ends
LIMIT = "the machine's limit"
FLEX = "torch.compile, FlexAttention"  # it trains only on a GPU
ONNX_EXPORTS = {"sentence-transformers/all-MiniLM-L6-v2": "Xenova/all-MiniLM-L6-v2"}


@dataclass(frozen=True)
class Rules:
    rounds: int
    peers: bool = False
    peer_seconds: int | None = None  # how long the other contenders may take to start
    profile: bool = False


def _race(
    work: str, contenders: Mapping[str, Contender], limit: dict[str, str], tolerance: float, rules: Rules
) -> Races:
    """Ours is timed alone first, and a peer's failure is raised last, so that no peer can cost us a figure."""
    others = {name: contender for name, contender in contenders.items() if name != OURS}
    with contextlib.ExitStack() as stack:
        ours = start(OURS, contenders[OURS], stack)
        ms = summary(take_turns({OURS: ours}, 1)[OURS])["median_ms"]
        say(f"{work}, {OURS} alone: {ms:,.1f} ms, {1e3 * ours.facts['tokens'] / ms:,.0f} tokens/s")
        ceiling = Worker(LIMIT, ("limits:limit", limit), stack)
        peers, errors = start_peers(ours, others, tolerance, stack, rules.peer_seconds) if others else ({}, {})
        if FLEX in errors:
            say(f"Leaving out a peer. {errors.pop(FLEX)}")
        ceiling.wait_until_ready()
        workers = {OURS: ours, **peers, LIMIT: ceiling}
        rows = _rows(work, workers, limit["unit"], rules.rounds)
        try:
            if rules.profile:  # last, because a profiler may leave the process slower
                rows[0]["kernels"] = ours.top_kernels()
        except UserError as error:
            errors[OURS] = error
    yield rows
    for failure in errors.values():
        raise failure


def _rows(work: str, workers: Mapping[str, Worker], unit: str, rounds: int) -> list[Row]:
    results = {name: summary(seconds) for name, seconds in take_turns(workers, rounds).items()}
    facts = workers[OURS].facts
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
    if "attention" in facts:
        rows[0]["attention"] = facts["attention"]
    return rows


def _training(shape: str, folder: str, peers: bool, flax: bool = True) -> dict[str, Contender]:
    model, given = shapes.shape_recipe(shape).model, {"shape": shape, "folder": folder}
    contenders: dict[str, Contender] = {OURS: ("ours:train", given)}
    if peers and installed("torch"):
        kind = " nn.TransformerEncoder" if model.dropout else ""
        for name, compiled in (("PyTorch eager", False), ("torch.compile", True)):
            contenders[name + kind] = ("peer_torch:train", given | {"compiled": compiled})
        if shapes.is_packed(shape):
            contenders[FLEX] = ("peer_torch:train", given | {"compiled": True, "flex": True})
    if peers and flax and not model.bias and not shapes.is_packed(shape):
        contenders["plain Flax"] = ("peer_flax:train", given)
    return contenders


def train(shape: str, rules: Rules) -> Races:
    dtype = shapes.shape_recipe(shape).model.dtype
    with tempfile.TemporaryDirectory() as folder:
        limit, tolerance = {"unit": "flops", "dtype": dtype}, 2e-4 if dtype == "float32" else 0.1
        yield from _race(f"train {shape}", _training(shape, folder, rules.peers), limit, tolerance, rules)


def classify(data: list[str], rules: Rules) -> Races:
    with tempfile.TemporaryDirectory() as folder:
        contenders: dict[str, Contender] = {OURS: ("ours:classify", {"data": data, "folder": folder})}
        if rules.peers and installed("torch", "transformers"):
            for name, trim in (("transformers", False), ("transformers, least padding", True)):
                contenders[name] = ("peer_torch:classify", {"folder": folder, "trim": trim})
        yield from _race(f"classify, {shapes.TUNED_BATCHES} steps", contenders, {"unit": "flops"}, 2e-2, rules)


def grpo(rules: Rules) -> Races:
    """Each contender samples its own replies, so there is no answer to agree on."""
    with tempfile.TemporaryDirectory() as folder:
        contenders: dict[str, Contender] = {OURS: ("grpo:ours", {})}
        if rules.peers and installed("torch", "trl"):
            contenders["TRL's GRPOTrainer"] = ("grpo:trl", {"folder": folder})
        yield from _race("GRPO step", contenders, {"unit": "flops"}, 0, rules)


def experts(shape: str, rules: Rules) -> Races:
    names = {OURS: False, "a dense layer of the active size": True}
    contenders = {name: ("ours:feed_forward_layer", {"shape": shape, "dense": dense}) for name, dense in names.items()}
    _, layer = shapes.EXPERT_SHAPES[shape]
    work = f"{layer.experts_per_token} of {layer.num_experts} experts{_suffix(layer.dtype)}"
    return _race(work, contenders, {"unit": "flops", "dtype": layer.dtype}, 0, rules)


def decode(
    name: str, parts: list[str], batches: list[int] | None, widths: list[int] | None, form: str, rules: Rules
) -> Races:
    """A race for each batch size and number of beams. By default only an encoder-decoder model also searches.

    With neither given, a decoder then writes many replies of mixed lengths, if its context holds them.
    """
    config, *_ = open_model(name, parts=read_parts(parts))
    has_encoder = config.encoder_layers > 0
    usual = [1, shapes.BEAMS] if has_encoder else [1]
    for beams, batch in itertools.product(widths or usual, batches or shapes.BATCHES):
        with tempfile.TemporaryDirectory() as folder:
            given = {"name": name, "folder": folder, "beams": beams}
            contenders = _ours("ours:decode", given | {"batch": batch, "parts": parts}, form)
            given |= {"has_encoder": has_encoder}
            if rules.peers and installed("torch", "transformers"):
                if form == "float32":
                    contenders["transformers"] = ("peer_inference:decode_transformers", given)
                if form != "bfloat16" and installed("ctranslate2"):
                    contenders["CTranslate2"] = ("peer_inference:decode_ctranslate2", given | {"form": form})
            work = f"decode batch {batch}" + (f", {beams} beams" if beams > 1 else "") + _suffix(form)
            tolerance = 0 if form == "float32" else math.inf  # rounding sends a text another way, of the same length
            for rows in _race(work, contenders, {"unit": "bytes"}, tolerance, rules):
                yield [{"model": name} | row for row in rows]
    has_room = config.max_len >= max(shapes.MIXED_PROMPTS) + max(shapes.MIXED_REPLIES)
    if not (batches or widths or has_encoder) and has_room:
        yield from decode_mixed(name, parts, form, rules)


def decode_mixed(name: str, parts: list[str], form: str, rules: Rules) -> Races:
    count, lengths = len(shapes.MIXED_REPLIES), f"{min(shapes.MIXED_REPLIES)} to {max(shapes.MIXED_REPLIES)}"
    with tempfile.TemporaryDirectory() as folder:
        given = {"name": name, "folder": folder}
        contenders = _ours("ours:decode_mixed", given | {"parts": parts}, form)
        if rules.peers and form == "float32" and installed("torch", "transformers"):
            contenders["transformers"] = (
                "peer_inference:decode_mixed_transformers",
                given | {"rows": shapes.MIXED_PEER_ROWS},
            )
        work, tolerance = f"decode {count} replies of {lengths}{_suffix(form)}", 0 if form == "float32" else math.inf
        rules = dataclasses.replace(rules, rounds=min(rules.rounds, shapes.MIXED_ROUNDS))
        for rows in _race(work, contenders, {"unit": "flops", "dtype": form}, tolerance, rules):
            yield [{"model": name} | row for row in rows]


def _ours(function: str, given: dict[str, Any], form: str) -> dict[str, Contender]:
    """A narrower form races our own float32 too."""
    contenders = {OURS: (function, given | {"form": form})}
    return contenders if form == "float32" else contenders | {"ours in float32": (function, given)}


def _suffix(form: str) -> str:
    return "" if form == "float32" else f", {form}"


def encode(name: str, parts: list[str], form: str, rules: Rules) -> Races:
    """We cut a batch into pieces that fit the cache, so the peers are timed that way too."""
    contenders = _ours("ours:encode", {"name": name, "parts": parts}, form)
    with_torch = rules.peers and form == "float32" and installed("torch", "transformers")
    with_onnx = rules.peers and form != "bfloat16" and name in ONNX_EXPORTS and installed("onnxruntime")
    for rows in (shapes.TEXTS, 4):
        given = {"name": name, "rows": rows}
        if with_torch:
            contenders[f"transformers, {rows} at a time"] = ("peer_inference:encode_transformers", given)
        if with_onnx:
            given = given | {"export": ONNX_EXPORTS[name], "form": form}
            contenders[f"ONNX Runtime, {rows} at a time"] = ("peer_inference:encode_onnx", given)
    work, tolerance = f"encode {shapes.TEXTS} texts{_suffix(form)}", 1e-4 if form == "float32" else 0.05
    return _race(work, contenders, {"unit": "flops", "dtype": form}, tolerance, rules)


def whole(recipe: str, data: list[str], parts: list[str], rules: Rules) -> Races:
    """The whole command from cold caches, once per seed, between timings of bare steps."""
    bare: Contender = ("ours:bare_step", {"recipe": recipe, "flags": {"data": data}, "parts": parts})
    with (
        tempfile.TemporaryDirectory() as folder,
        started(_training("small", folder, rules.peers, False) | {"bare": bare}, 2e-4) as workers,
    ):
        del workers[OURS]  # it only vouches for the peers
        before = take_turns(workers, 3)
        for seed in range(rules.rounds):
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
            yield [row]
            before = after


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
        began = time.perf_counter()
        done = subprocess.run(
            command + (["--data", *data] if data else []), env=os.environ | cold, capture_output=True, text=True
        )
        seconds = time.perf_counter() - began
    speed = re.search(r"in ([\d.]+) s \(([\d.]+) s validating\): ([\d,]+) tokens/s", done.stderr)
    if done.returncode or speed is None:
        raise UserError(f"The run failed:\n{done.stderr[-1500:]}")
    loss = re.search(r"whole set: ([\d.]+)", done.stdout)
    validating = float(speed[2]) / (float(speed[1]) + 0.01)  # both are rounded
    return seconds, float(speed[3].replace(",", "")), validating, float(loss[1]) if loss else None
