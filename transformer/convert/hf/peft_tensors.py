"""A base model's tensors as a PEFT adapter changes them. Each is merged when it is read."""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from transformer.config import Config
from transformer.convert.hf.tables import Family
from transformer.convert.hf.weights import Row, Tensors, open_safetensors, tensor_rows
from transformer.convert.hf.wrappers import table_name, tower_of
from transformer.errors import UserError

WEIGHTS = "adapter_model.safetensors"
WRAPPER = "base_model.model."  # before each name in that file
LABELS = "labels"  # our key in its metadata, for the keys of a config.json that name a head's outputs
FACTOR = re.compile(r"(.+)\.lora_(embedding_)?([AB])(?:\.weight)?")


def is_conv1d(row: Row) -> bool:
    """Whether they store this kernel as [I,O], as we do. A torch Linear is [O,I]."""
    return row.path.endswith("/kernel") and row.layout.write(np.empty((1, 2))).shape == (1, 2)


class AdapterFile:
    """`whole` and `factors` go by a module's full name, and give the names in the file."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / WEIGHTS
        if not self.path.exists():
            raise UserError(
                f"{folder} has no {WEIGHTS}. Pickled weights (adapter_model.bin) can run code, so they are never "
                "read. Save the adapter again with PEFT's save_pretrained."
            )
        with open_safetensors(self.path) as handle:
            parts = {stored: handle.get_slice(stored) for stored in handle.keys()}  # noqa: SIM118
            self.headers = {stored: (tuple(part.get_shape()), part.get_dtype()) for stored, part in parts.items()}
            self.labels = _labels(handle.metadata() or {})
        self.whole: dict[str, str] = {}
        self.factors: dict[str, dict[str, str]] = {}
        for stored, (_, dtype) in self.headers.items():
            name = stored.removeprefix(WRAPPER)
            if found := FACTOR.fullmatch(name):
                self.factors.setdefault(found[1], {})[found[3]] = stored
                if dtype not in ("F32", "F16", "BF16"):
                    raise UserError(f"The tensor {stored} in {self.path} is {dtype}. Only floats are supported.")
            else:
                self.whole[name.replace(".base_layer.", ".")] = stored
        if not self.factors:
            raise UserError(f"{self.path} holds no LoRA weights. Save the adapter again.")

    def read(self, stored: str) -> np.ndarray:
        with open_safetensors(self.path) as handle:
            return handle.get_tensor(stored).astype(np.float32)

    def shape_of(self, name: str, family: Family) -> tuple[int, ...] | None:
        """Of the tensor that replaces this one of the family's table, if any does."""
        stored = next((self.whole[full] for full in self.whole if table_name(full, family) == name), None)
        return None if stored is None else self.headers[stored][0]


def _labels(metadata: Mapping[str, str]) -> dict[str, Any]:
    try:
        labels = json.loads(metadata.get(LABELS, "{}"))
    except (RecursionError, ValueError):  # another program's use of the key
        return {}
    return labels if isinstance(labels, dict) else {}


class AdaptedTensors(Tensors):
    def __init__(self, base: Path, family: Family, settings: Mapping[str, Any], file: AdapterFile) -> None:
        self.file = file
        super().__init__(base, family, settings)
        self.folder = file.path.parent  # for messages: the base alone is known to be sound

    def keep_only(self, config: Config) -> None:
        """Drop the head that the base was saved with."""
        for name in self.places.keys() - {row.name for row in tensor_rows(self.family, config)}:
            del self.places[name], self.headers[name]

    def adapt(self, config: Config, scale_of: Callable[[str, int], float], copied: list[str], keeps_tie: bool) -> None:
        """`scale_of` takes a module's name and rank. `copied` is PEFT's modules_to_save."""
        changed = {self._name(name) for name in (*self.file.whole, *(f"{name}.weight" for name in self.file.factors))}
        table = self.family.tensors["embed/tokens"][0]
        head = self.family.tensors["head/tokens"][0] if config.has_head else None
        if table in changed and self.family.token_copies:
            raise UserError(f"{self.folder} changes {table}, an encoder-decoder's token table, which is not supported.")
        is_tied = head is not None and config.tie_embeddings and not changed.isdisjoint((table, head))
        if is_tied and keeps_tie:
            raise UserError(f"{self.folder} sets ensure_weight_tying and changes {table}, which is not supported.")
        if is_tied and head is not None:
            self._untie(table, head, copied)
        for name, stored in self.file.whole.items():
            self._put(self._name(name), (self.file.path, stored), self.file.headers[stored])
        conv1d = {row.name for row in tensor_rows(self.family, config) if is_conv1d(row)}
        for module in self.file.factors:
            self._add_product(module, scale_of, conv1d)

    def _name(self, full_name: str) -> str:
        name = table_name(full_name, self.family)
        return self.family.aliases.get(name, name)

    def _put(self, name: str, place: tuple[Path, str], header: tuple[tuple[int, ...], str]) -> None:
        if re.fullmatch(self.family.spare, name):
            self.spare[name] = place
        elif not re.fullmatch(self.family.ignored, name) and not tower_of(name, self.family):
            self.places[name], self.headers[name] = place, header

    def _untie(self, table: str, head: str, copied: list[str]) -> None:
        """PEFT wraps or copies one of two tied modules and leaves the other, but loads a plain tensor into both."""
        present = table if table in self.places else head
        for name in (table, head):
            self.places.setdefault(name, self.places[present])
            self.headers.setdefault(name, self.headers[present])
        for full_name, stored in self.file.whole.items():
            is_copy = any(f".{module}." in f".{full_name}" for module in copied)
            if self._name(full_name) in (table, head) and not is_copy:
                for name in (table, head):
                    self._put(name, (self.file.path, stored), self.file.headers[stored])

    def _add_product(self, module: str, scale_of: Callable[[str, int], float], conv1d: set[str]) -> None:
        name, file, pair = self._name(f"{module}.weight"), self.file, self.file.factors[module]
        if re.fullmatch(self.family.ignored, name) or tower_of(name, self.family):
            return
        if len(pair) != 2:
            raise UserError(f"{file.path} has only one of the two LoRA factors of {module}.")
        place = self.places.get(name) or self.spare.get(name)
        if place is None and re.fullmatch(self.family.spare, name):
            return
        if place is None:
            raise UserError(
                f"{self.folder} adapts {module}, which its base model lacks. Check that it is the right base."
            )
        is_transposed = name in conv1d or "lora_embedding_" in pair["A"]
        (a_shape, _), (b_shape, _) = file.headers[pair["A"]], file.headers[pair["B"]]
        shape = self.headers[name][0] if name in self.headers else self._read_place(place).shape
        outputs_first = shape[::-1] if is_transposed else shape
        fits = len(a_shape) == len(b_shape) == 2 and (b_shape[0], a_shape[1]) == outputs_first
        if not fits or a_shape[0] != b_shape[1] or not a_shape[0]:
            raise UserError(
                f"The factors of {module} in {self.folder} have shapes {a_shape} and {b_shape}, which do not fit "
                f"its base model's {shape}. Check that it is the right base."
            )
        scale = scale_of(module, a_shape[0])

        def merge() -> np.ndarray:
            product = (scale * file.read(pair["B"])) @ file.read(pair["A"])
            return self._read_place(place).astype(np.float32) + (product.T if is_transposed else product)

        self.computed[file.path, pair["A"]] = merge
        self._put(name, (file.path, pair["A"]), (shape, "F32"))
