"""An estimate of a GPU step's time, from the compiled program alone.

Each kernel takes as long as its arithmetic or its memory traffic, whichever is slower, and nothing overlaps.
"""

import math
import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

from train.devices.cost import peak_flops
from train.tools.hlo import COLLECTIVES, Compiled, Instruction, array_bytes, dimensions, group_of
from train.tools.targets import GPUS_PER_HOST, Gpu

# The share of a published peak that such work usually reaches.
MATMUL_SHARE, ATTENTION_SHARE, MEMORY_SHARE, LINK_SHARE = 0.7, 0.35, 0.9, 0.8
LAUNCH_SECONDS = 2e-6  # between one kernel and the next
NETWORK_BYTES_PER_SECOND = 50e9  # between hosts, for each GPU: one 400 Gb/s adapter
SHOWN = 15
PARTS = {"attn": "attention", "cross": "cross-attention", "mlp": "feed-forward", "norm": "norms"}  # by named scope
PARTS |= {"loss": "head and loss", "optimizer": "optimiser"}

# These launch no kernel of their own.
FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all", "opt-barrier", "partition-id"}
FREE |= {"replica-id", "add-dependency", "while", "conditional", "call", "async-start", "async-update"}
PARTIAL_READS = ("slice", "dynamic-slice", "gather")  # of their first operand
IN_PLACE = ("dynamic-update-slice", "scatter")  # they touch only a part of their first operand


@dataclass(frozen=True)
class Work:
    kind: str  # "matmul", "attention", "memory" or "collective"
    name: str  # like kernels have the same one
    seconds: float


def estimate_step(compiled: Compiled, gpu: Gpu) -> dict[str, Any]:
    """Milliseconds in all and by kind of work, and the costliest operations, with like ones added together."""
    by_kind, by_part = Counter[str](), Counter[str]()
    by_operation, counts = Counter[tuple[str, ...]](), Counter[tuple[str, ...]]()
    for instruction, place in compiled.walk(into_fusions=False):
        if instruction.opcode in FREE or instruction.opcode.endswith("-done"):
            continue
        work = _work(compiled, instruction, place.computation, gpu)
        ms = 1e3 * (work.seconds + LAUNCH_SECONDS) * place.runs
        operation = (_part(compiled, instruction), work.kind, work.name)
        by_kind[work.kind] += ms  # type: ignore[assignment]
        by_part[operation[0]] += ms  # type: ignore[assignment]
        by_operation[operation] += ms  # type: ignore[assignment]
        counts[operation] += place.runs
    costliest = [
        {"part": part, "kind": kind, "operation": name, "count": counts[part, kind, name], "ms": ms}
        for (part, kind, name), ms in by_operation.most_common(SHOWN)
    ]
    totals = {"ms_by_kind": dict(by_kind.most_common()), "ms_by_part": dict(by_part.most_common())}
    return {"ms": by_kind.total(), **totals, "costliest": costliest}


def _origin(compiled: Compiled, kernel: Instruction) -> str:
    """The path of the JAX operation that it came from. Some fusions leave that to the steps inside them."""
    inner = compiled.computations.get(kernel.find(r"calls=%([\w.\-]+)") or "", {}).values()
    paths = (step.find(r'op_name="([^"]*)"') for step in (kernel, *reversed(list(inner))))
    return next(filter(None, paths), kernel.opcode)


def _part(compiled: Compiled, kernel: Instruction) -> str:
    scopes = re.findall(r"\w+", _origin(compiled, kernel))
    return next((PARTS[scope] for scope in scopes if scope in PARTS), "other")


def _work(compiled: Compiled, kernel: Instruction, computation: str, gpu: Gpu) -> Work:
    neighbours, name = compiled.computations[computation], _name(kernel, _origin(compiled, kernel))
    if (collective := kernel.opcode.removesuffix("-start")) in COLLECTIVES:
        sent = compiled.moved_bytes(kernel, computation)
        return Work("collective", collective, _collective_seconds(collective, sent, group_of(kernel), gpu))

    if kernel.opcode == "fusion":
        neighbours = compiled.computations[kernel.find(r"calls=%([\w.\-]+)") or ""]
        steps, moved = list(neighbours.values()), _fusion_bytes(neighbours)
    else:
        given = sum(_bytes_read(neighbours[operand], [kernel]) for operand in kernel.operands)
        steps, moved = [kernel], given + _bytes_written(kernel, neighbours)
    memory_seconds = moved / (MEMORY_SHARE * gpu.bytes_per_second)

    peak = peak_flops(gpu.name) or math.nan
    if seconds := sum(_attention_flops(step, neighbours) for step in steps) / (ATTENTION_SHARE * peak):
        return Work("attention", name, max(seconds, memory_seconds))
    if seconds := sum(_matmul_seconds(step, neighbours, peak, gpu) for step in steps):
        return Work("matmul", name, max(seconds, memory_seconds))
    return Work("memory", name, memory_seconds)


def _name(kernel: Instruction, path: str) -> str:
    """The JAX operation that it came from, and its largest result."""
    largest = max(re.findall(r"\w+\[[\d,]*\]", _without_workspace(kernel)), key=array_bytes, default="")
    return f"{path.rpartition('/')[2]}{' (backward)' * ('transpose(' in path)} {largest}"


def _without_workspace(instruction: Instruction) -> str:
    """A library call's last result is its scratch space."""
    if instruction.opcode not in ("custom-call", "fusion"):
        return instruction.result
    return re.sub(r", (/\*\w+=\d+\*/)?[su]8\[\d+\]\{0\}\)$", ")", instruction.result)


def _matmul_seconds(step: Instruction, neighbours: dict[str, Instruction], peak: float, gpu: Gpu) -> float:
    summed = step.find(r'lhs_contracting_dim\w+(?:=\{|": ?\[)(.*?)[\]}]')
    if summed is None:
        return 0
    left = neighbours[step.operands[0]].result
    depth = math.prod(dimensions(left)[int(axis)] for axis in re.findall(r"\d+", summed))
    flops = 2 * math.prod(dimensions(step.result)) * depth
    # True float32 does not use the tensor cores.
    return flops / (MATMUL_SHARE * (gpu.float32_flops if left.startswith("f32") else peak))


def _attention_flops(step: Instruction, neighbours: dict[str, Instruction]) -> float:
    """As if each row were one document, with no window. The backward pass has five matmuls for the forward's two."""
    kernel = step.find(r'custom_call_target="__cudnn\$(fmha\w+)"')
    if kernel is None:
        return 0
    queries, keys = (dimensions(neighbours[name].result) for name in step.operands[:2])
    matmuls = 5 if kernel.endswith("Backward") else 2
    visible = 0.5 if step.find(r'"mask_type": ?"\w*(CAUSAL)') else 1
    return matmuls * 2 * math.prod(queries) * keys[1] * visible


def _fusion_bytes(steps: dict[str, Instruction]) -> int:
    """What a fusion reads of its operands, and writes. All that lies between stays on the chip."""

    def readers(value: Instruction) -> list[Instruction]:
        direct = [step for step in steps.values() if value.name in step.operands]
        return [each for step in direct for each in (readers(step) if step.opcode == "bitcast" else [step])]

    root = list(steps.values())[-1]
    results = [steps[name] for name in root.operands] if root.opcode == "tuple" else [root]
    read = sum(_bytes_read(step, readers(step), steps) for step in steps.values() if step.opcode == "parameter")
    return read + sum(_bytes_written(_source(result, steps), steps) for result in results)


def _source(value: Instruction, steps: dict[str, Instruction]) -> Instruction:
    """The value that this one is only another view of."""
    return _source(steps[value.operands[0]], steps) if value.opcode == "bitcast" else value


def _bytes_read(value: Instruction, readers: list[Instruction], fused: dict[str, Instruction] | None = None) -> int:
    whole, parts = array_bytes(value.result), 0
    for reader in readers:
        first = reader.operands[0] if fused is None else _source(fused[reader.operands[0]], fused).name
        if first != value.name or reader.opcode not in PARTIAL_READS + IN_PLACE:
            return whole
        parts += array_bytes(reader.result) if reader.opcode in PARTIAL_READS else 0
    return min(whole, parts)


def _bytes_written(step: Instruction, neighbours: dict[str, Instruction]) -> int:
    if step.opcode == "dynamic-update-slice":
        return array_bytes(neighbours[step.operands[1]].result)
    if step.opcode == "scatter":  # it reads each place, and writes it back
        return 2 * array_bytes(neighbours[step.operands[-1]].result)
    return array_bytes(_without_workspace(step))


def _collective_seconds(kind: str, size: int, group: list[int], gpu: Gpu) -> float:
    """A ring: each GPU sends all but its own share, and in an all-reduce it does so twice."""
    sent = size if kind == "collective-permute" else size * (1 - 1 / len(group)) * (2 if kind == "all-reduce" else 1)
    hosts = len({device // GPUS_PER_HOST for device in group})
    speed = gpu.link_bytes_per_second
    if hosts > 1:  # a ring can use the adapters of all the group's GPUs on a host
        adapters = len(group) // hosts if kind != "all-to-all" else 1
        speed = min(speed, adapters * NETWORK_BYTES_PER_SECOND)
    return sent / (LINK_SHARE * speed)
