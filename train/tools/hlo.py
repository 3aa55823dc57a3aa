"""Reading a compiled program's text: its loops, collectives and fused kernels, and the TPU compiler's cycle counts."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")
HEADING = re.compile(r"(ENTRY )?%([\w.\-]+) \(.*\{$")
INSTRUCTION = re.compile(r"\s+(?:ROOT )?%([\w.\-]+) = (.*?) ([a-z][a-z\-]*)\((.*)")
ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
CALLED = re.compile(r"\b(?:calls|to_apply|body|true_computation|false_computation)=%([\w.\-]+)")
BRANCHES = re.compile(r"branch_computations=\{(.*?)\}")
TRIPS = r'"known_trip_count": ?\{"n": ?"(\d+)"'
CONTROL_FLOW = ("while", "conditional", "call", "async-start")
LOOP_SCOPES = ("micro_batches", "layers", "loss")  # the `jax.named_scope` around each of the step's loops


@dataclass(frozen=True)
class Instruction:
    name: str
    result: str
    opcode: str
    rest: str  # operands and attributes

    def find(self, pattern: str) -> str | None:
        found = re.search(pattern, self.rest)
        return None if found is None else found[1]

    @cached_property
    def operands(self) -> list[str]:
        return re.findall(r"%([\w.\-]+)", self.rest.partition(")")[0])


@dataclass(frozen=True)
class Place:
    """Where an instruction stands in a step."""

    computation: str
    loops: tuple[str, ...] = ()
    runs: int = 1  # in one step


def array_bytes(shapes: str) -> int:
    total = 0
    for _, bits, sizes in ARRAY.findall(shapes):
        total += math.prod(int(n) for n in sizes.split(",") if n) * int(bits or 8) // 8
    return total


def dimensions(shapes: str) -> list[int]:
    """Those of the first array."""
    return [int(n) for n in ARRAY.findall(shapes)[0][2].split(",") if n]


class Compiled:
    def __init__(self, text: str) -> None:
        self.computations: dict[str, dict[str, Instruction]] = {}
        current: dict[str, Instruction] = {}
        for line in text.splitlines():
            if heading := HEADING.match(line):
                current = self.computations[heading[2]] = {}
                if heading[1]:
                    self.entry = heading[2]
            elif parts := INSTRUCTION.match(line):
                current[parts[1]] = Instruction(*parts.groups())

    def walk(self, place: Place | None = None, into_fusions: bool = True) -> Iterator[tuple[Instruction, Place]]:
        """Every instruction that a step can run. Both branches of a condition count."""
        place = place or Place(self.entry)
        for instruction in self.computations[place.computation].values():
            yield instruction, place
            loops, runs = place.loops, place.runs
            if instruction.opcode == "while":
                loops, runs = (*loops, _loop_name(instruction, loops)), runs * self._trips(instruction)
            branches = re.findall(r"%([\w.\-]+)", "".join(BRANCHES.findall(instruction.rest)))
            enters = into_fusions or instruction.opcode in CONTROL_FLOW
            if enters and instruction.opcode not in ("async-update", "async-done"):  # these name their start's
                for callee in CALLED.findall(instruction.rest) + branches:
                    yield from self.walk(Place(callee, loops, runs), into_fusions)

    def host_waits(self) -> list[tuple[Instruction, Place]]:
        """Each branch, and each loop of unknown length. A GPU's host waits for the device to learn which way to go."""
        return [
            (instruction, place)
            for instruction, place in self.walk()
            if instruction.opcode == "conditional" or (instruction.opcode == "while" and not instruction.find(TRIPS))
        ]

    def _trips(self, loop: Instruction) -> int:
        """A loop whose length depends on the data counts once."""
        if known := loop.find(TRIPS):
            return int(known)
        condition = self.computations[loop.find(r"condition=%([\w.\-]+)") or ""]
        bounds = [i.find(r"^(\d+)\)") for i in condition.values() if i.opcode == "constant"]
        return int(bounds[0] or 1) if len(bounds) == 1 else 1

    def collectives(self) -> list[dict[str, Any]]:
        """By kind and loop, largest first. Bytes are those of the whole array, before a scatter or after a gather."""
        counts, sizes = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
        seen = set()
        for instruction, place in self.walk():
            kind = instruction.opcode.removesuffix("-start")
            if kind not in COLLECTIVES:
                continue
            # The TPU compiler spreads an overlapped collective over several fusions, and repeats it in each.
            chain = instruction.find(r'chain_id="?(\d+)')
            identity = (chain, instruction.find(r"channel_id=(\d+)"), place.loops)
            if chain is not None and identity in seen:
                continue
            seen.add(identity)
            if place.computation.startswith("all-reduce-scatter"):  # how the TPU compiler writes one
                kind = "reduce-scatter"
            key = (kind, " > ".join(place.loops))
            counts[key] += place.runs
            sizes[key] += place.runs * self.moved_bytes(instruction, place.computation)
        return [
            {"kind": kind, "loop": loop or None, "count": counts[kind, loop], "bytes": size}
            for (kind, loop), size in sizes.most_common()
        ]

    def moved_bytes(self, collective: Instruction, computation: str) -> int:
        neighbours = self.computations[computation]
        given = sum(array_bytes(neighbours[name].result) for name in collective.operands)
        if collective.opcode == "all-gather":
            return array_bytes(collective.result)
        if collective.opcode == "all-gather-start":  # its result holds its operands too
            return array_bytes(collective.result) - given
        return given

    def cycles(self) -> int:
        """The sum of the TPU compiler's estimates. It gives none for fused attention, collectives or sorts."""
        return sum(place.runs * int(i.find(r'"estimated_cycles":"(\d+)"') or 0) for i, place in self.walk())

    def kernels(self) -> dict[str, int]:
        """How many places call each fused attention kernel."""
        names = Counter[str]()
        for instruction, _ in self.walk():
            if instruction.opcode != "custom-call":
                continue
            if cudnn := instruction.find(r'custom_call_target="__cudnn\$(fmha\w+)"'):
                names[f"cudnn {cudnn}"] += 1
            elif splash := re.search(r"splash_m[hq]a_([a-z]+)", instruction.name):
                names[f"splash {splash[1]}"] += 1
        return dict(names)


def group_of(collective: Instruction) -> list[int]:
    """The devices in its first group. XLA lists them, or gives them as a reshaped range, or names a mesh's axes."""
    if listed := collective.find(r"(?:replica_groups|source_target_pairs)=\{\{([\d,]+)\}"):
        return _numbers(listed)
    if shape := collective.find(r"replica_groups=\[([\d,]+)\]<="):
        devices = np.arange(math.prod(_numbers(shape))).reshape(_numbers(collective.find(r"\]<=\[([\d,]+)\]")))
        order = _numbers(collective.find(r"\]<=\[[\d,]+\]T\(([\d,]+)\)"))
        return (devices.transpose(order) if order else devices).reshape(_numbers(shape))[0].tolist()
    sizes = dict(re.findall(r"'(\w+)'=(\d+)", collective.find(r"replica_groups=mesh\[(.*?)\]") or ""))
    used = re.findall(r"'(\w+)'", collective.find(r"replica_groups=mesh\[.*?\{(.*?)\}") or "")
    devices = np.arange(math.prod(map(int, sizes.values()))).reshape([int(size) for size in sizes.values()])
    return np.ravel(devices[tuple(slice(None) if name in used else 0 for name in sizes)]).tolist()


def _numbers(text: str | None) -> list[int]:
    return [int(n) for n in re.findall(r"\d+", text or "")]


def _loop_name(loop: Instruction, outer: tuple[str, ...]) -> str:
    scopes = re.findall(r"\w+", loop.find(r'op_name="([^"]*)"') or "")
    named = [scope for scope in scopes if scope in LOOP_SCOPES and scope not in outer]
    return named[-1] if named else "other"
