"""Reading a compiled program's text: its collectives, its fused kernels, and the TPU compiler's cycle counts."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")
HEADING = re.compile(r"(ENTRY )?%([\w.\-]+) \(.*\{$")
INSTRUCTION = re.compile(r"\s+(?:ROOT )?%([\w.\-]+) = (.*?) ([a-z][a-z\-]*)\((.*)")
ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
CALLED = re.compile(r"\b(?:calls|to_apply|body|true_computation|false_computation)=%([\w.\-]+)")
BRANCHES = re.compile(r"branch_computations=\{(.*?)\}")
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

    @property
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

    def walk(self, place: Place | None = None) -> Iterator[tuple[Instruction, Place]]:
        """Every instruction that a step can run. Both branches of a condition count."""
        place = place or Place(self.entry)
        for instruction in self.computations[place.computation].values():
            yield instruction, place
            loops, runs = place.loops, place.runs
            if instruction.opcode == "while":
                loops, runs = (*loops, _loop_name(instruction, loops)), runs * self._trips(instruction)
            branches = re.findall(r"%([\w.\-]+)", "".join(BRANCHES.findall(instruction.rest)))
            if instruction.opcode not in ("async-update", "async-done"):  # these name their start's computation
                for callee in CALLED.findall(instruction.rest) + branches:
                    yield from self.walk(Place(callee, loops, runs))

    def _trips(self, loop: Instruction) -> int:
        """A loop whose length depends on the data counts once."""
        if known := loop.find(r'"known_trip_count":\{"n":"(\d+)"'):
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
            sizes[key] += place.runs * self._moved_bytes(instruction, place)
        return [
            {"kind": kind, "loop": loop or None, "count": counts[kind, loop], "bytes": size}
            for (kind, loop), size in sizes.most_common()
        ]

    def _moved_bytes(self, collective: Instruction, place: Place) -> int:
        neighbours = self.computations[place.computation]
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


def _loop_name(loop: Instruction, outer: tuple[str, ...]) -> str:
    scopes = re.findall(r"\w+", loop.find(r'op_name="([^"]*)"') or "")
    named = [scope for scope in scopes if scope in LOOP_SCOPES and scope not in outer]
    return named[-1] if named else "other"
