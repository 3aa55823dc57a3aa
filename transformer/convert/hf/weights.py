"""The engine that runs a family's tensor table, from safetensors files to our tree and back."""

import base64
import contextlib
import errno
import functools
import math
import operator
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy
from jax.sharding import Mesh

from transformer.config import Config
from transformer.convert.hf import mxfp4
from transformer.convert.hf.tables import SAME, Family, Layout
from transformer.convert.hf.wrappers import table_name, tower_of
from transformer.errors import UserError
from transformer.parts import Params
from transformer.storage import files
from transformer.storage.placing import AS_STORED, int8_targets, place, targets
from transformer.trees import flatten, unflatten
from transformer.weights.int8 import empty_like, round_into
from transformer.weights.layers import without_group
from transformer.weights.spec import is_by_expert, is_stacked, layers_at, model_spec
from transformer.weights.typed import Int8

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
SHARD_BYTES = 4 * 2**30
# A tensor [E,out,in] for all of a layer's experts: the matrices of one expert that lie end to end along `out`.
FUSED_EXPERTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


@contextlib.contextmanager
def open_safetensors(file: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(file, "numpy") as handle:
            yield handle
    except (safetensors.SafetensorError, FileNotFoundError) as error:
        raise UserError(f"{file} is missing, truncated or damaged ({error}). Download it again.") from None


def _read_slice(file: Path, stored: str, index: tuple[int | slice, ...]) -> np.ndarray:
    with open_safetensors(file) as handle:
        return handle.get_slice(stored)[index]


def _weight_files(folder: Path) -> list[Path]:
    if (folder / SINGLE).exists():
        return [folder / SINGLE]
    if not (folder / INDEX).exists():
        raise UserError(
            f"{folder} has no model.safetensors. Pickled weights (pytorch_model.bin) can run code, so they are "
            "never read. Convert them with transformers' save_pretrained."
        )
    return [folder / name for name in shard_names(folder)]


def shard_names(folder: Path) -> list[str]:
    mapping = files.read_json(folder / INDEX).get("weight_map")
    if not isinstance(mapping, dict):
        raise UserError(f"{folder / INDEX} has no weight_map.")
    names = sorted(set(map(str, mapping.values())))
    for name in names:
        if Path(name).name != name or name == ".." or "\\" in name:
            raise UserError(f"{folder / INDEX} names the shard {name!r}, which is outside its directory.")
    return names


class Row(NamedTuple):
    """One of their tensors, and its place in our tree."""

    path: str
    place: tuple[int, ...]  # in our weight: its place in the stack if it has one, and then its expert
    name: str
    layout: Layout


def tensor_rows(family: Family, config: Config) -> Iterator[Row]:
    """In the order of the family's table, which is that of the pieces of a fused tensor."""
    common = family.tensors | family.gated_tensors if config.gated else family.tensors
    table_of = functools.cache(lambda layer: common | family.layer_tensors(layer))
    rows = []
    for path, weight in flatten(model_spec(config)).items():
        plain = without_group(path)
        if not is_stacked(weight):
            rows += [(list(common).index(path), Row(path, (), *common[path]))] if path in common else []
            continue
        for depth, (number, layer) in enumerate(layers_at(path, config).items()):
            table = table_of(layer)
            if plain not in table:
                continue
            (name, layout), order = table[plain], list(table).index(plain)
            by_expert = is_by_expert(weight) and name.count("{}") > 1
            for expert in np.ndindex(weight.shape[1 : 1 + by_expert]):
                rows.append((order, Row(path, (depth, *expert), name.format(number, *expert), layout)))
    return (row for _, row in sorted(rows, key=operator.itemgetter(0)))


class Tensors:
    """A folder's tensors, under the names that the family's table uses."""

    def __init__(self, folder: Path, family: Family, settings: Mapping[str, Any]) -> None:
        self.folder, self.family = folder, family
        self.absent = re.compile(family.absent(settings))
        self.places: dict[str, tuple[Path, str]] = {}
        self.headers: dict[str, tuple[tuple[int, ...], str]] = {}
        self.spare: dict[str, tuple[Path, str]] = {}
        self.computed: dict[tuple[Path, str], Callable[[], np.ndarray]] = {}  # by place, which a renaming keeps
        self.towers: set[str] = set()
        ignored = re.compile(f"{family.ignored}|{family.unused(settings)}")
        for file in _weight_files(folder):
            with open_safetensors(file) as handle:
                for stored in handle.keys():  # noqa: SIM118
                    name = re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", stored))
                    name = table_name(name, family)
                    if name in self.places:
                        raise UserError(f"{folder} holds the tensor {name} twice.")
                    if tower := tower_of(name, family):
                        self.towers.add(tower)
                    elif re.fullmatch(family.spare, name):
                        self.spare[name] = (file, stored)
                    elif not ignored.fullmatch(name):
                        part = handle.get_slice(stored)
                        self.places[name] = (file, stored)
                        self.headers[name] = (tuple(part.get_shape()), part.get_dtype())
        for alias, name in family.aliases.items():
            self._rename(alias, name)
        self._merge_token_copies()
        if settings.get("quantization_config"):  # read_config has refused all but MXFP4
            self._decode_mxfp4()
        if any(name.count("{}") > 1 for name, _ in family.tensors.values()):
            self._split_experts()

    def _add_computed(self, name: str, header: tuple[tuple[int, ...], str], compute: Callable[[], np.ndarray]) -> None:
        """A tensor that is made from stored ones each time that it is read."""
        if name in self.places:
            raise UserError(f"{self.folder} holds the tensor {name} twice.")
        self.places[name], self.headers[name] = (self.folder, name), header
        self.computed[self.folder, name] = compute

    def _split_experts(self) -> None:
        """For a table that names each expert's tensors, and files that have one tensor for all the experts."""
        for name, (shape, dtype) in list(self.headers.items()):
            module, _, last = name.rpartition(".")
            pieces = FUSED_EXPERTS.get(last)
            if pieces is None or len(shape) != 3 or shape[1] % len(pieces):
                continue
            place, size = self.places.pop(name), shape[1] // len(pieces)
            del self.headers[name]
            for expert, number in np.ndindex(shape[0], len(pieces)):
                read = functools.partial(_read_slice, *place, (expert, slice(number * size, (number + 1) * size)))
                self._add_computed(f"{module}.{expert}.{pieces[number]}.weight", ((size, shape[2]), dtype), read)

    def _decode_mxfp4(self) -> None:
        """NAME_blocks and NAME_scales stand for NAME."""

        def decode(blocks: tuple[Path, str], scales: tuple[Path, str]) -> np.ndarray:
            return mxfp4.decode(self._read_place(blocks), self._read_place(scales))

        for name in [name.removesuffix("_blocks") for name in self.places if name.endswith("_blocks")]:
            blocks, scales = f"{name}_blocks", f"{name}_scales"
            shape, dtype = self.headers.pop(blocks)
            if (shape[3:], dtype) != ((mxfp4.BLOCK_BYTES,), "U8") or self.headers.pop(scales, 0) != (shape[:3], "U8"):
                raise UserError(f"The tensors {blocks} and {scales} in {self.folder} are not a pair in MXFP4.")
            experts, outputs, groups, width = shape
            read = functools.partial(decode, self.places.pop(blocks), self.places.pop(scales))
            self._add_computed(name, ((experts, 2 * width * groups, outputs), "BF16"), read)

    def _merge_token_copies(self) -> None:
        """A stack reads its own copy of the token table if the file has one. We hold one table for both."""
        table = self.family.tensors["embed/tokens"][0]
        used = {name if name in self.places else table for name in self.family.token_copies}
        stored = sorted(used & self.places.keys())
        for other in stored[1:]:
            if not np.array_equal(self.read(stored[0]), self.read(other)):
                raise UserError(
                    f"{stored[0]} and {other} in {self.folder} differ. "
                    "An encoder and a decoder with token tables of their own are not supported."
                )
        for name in self.family.token_copies:
            self._rename(name, table)

    def _rename(self, old: str, new: str) -> None:
        if old in self.places:
            self.places[new], self.headers[new] = self.places.pop(old), self.headers.pop(old)

    def read(self, name: str) -> np.ndarray:
        return self._read_place(self.places.get(name) or self.spare[name])

    def _read_place(self, place: tuple[Path, str]) -> np.ndarray:
        if place in self.computed:
            return self.computed[place]()
        file, stored = place
        with open_safetensors(file) as handle:  # once per tensor, so that mapped pages do not pile up
            return handle.get_tensor(stored)

    def pack_spare(self) -> str | None:
        """The few weights that we never compute with, as text that a checkpoint's manifest can hold."""
        if not self.spare:
            return None
        tensors = {name: self.read(name).astype(np.float32) for name in self.spare}
        return base64.b64encode(safetensors.numpy.save(tensors)).decode()

    def settle_bias(self, config: Config) -> Config:
        """Many a BART folder leaves out the bias of its logits."""
        lacks_bias = config.head == "biased" and self.family.tensors["head/bias"][0] not in self.places
        return config.replace(head="linear") if lacks_bias else config

    def settle_head(self, config: Config) -> Config:
        """The files, not config.json, show whether there is a head and whether it has a table of its own."""
        if not config.has_head:
            return config
        table, head = (self.family.tensors[f"{part}/tokens"][0] for part in ("embed", "head"))
        if config.tie_embeddings and head in self.places:
            if table not in self.places or np.array_equal(self.read(table), self.read(head)):
                self._rename(head, table)
            else:
                config = config.replace(tie_embeddings=False)
        own = {row.name for row in tensor_rows(self.family, config) if row.path.startswith("head/")}
        lacks_head = bool(own) and own.isdisjoint(self.places)
        return config.replace(head="none") if lacks_head else config

    def check(self, config: Config) -> None:
        """Every tensor is needed, is there, and has the right shape, before any is read."""
        spec = flatten(model_spec(config))
        wanted: dict[str, tuple[int, ...]] = {}
        for path, index, name, layout in tensor_rows(self.family, config):
            if self.absent.fullmatch(name):
                continue
            stand_in = np.broadcast_to(False, spec[path].shape)  # it takes no memory
            sizes = list(layout.write(stand_in[index]).shape)
            if layout.pieces > 1 and name in wanted:
                sizes[layout.axis] += wanted[name][layout.axis]
            wanted[name] = tuple(sizes)
        missing, extra = wanted.keys() - self.places, self.places.keys() - wanted
        for problem, names in (("lacks", missing), ("has the unexpected", extra)):
            if names:
                more = f" and {len(names) - 1} more" if len(names) > 1 else ""
                raise UserError(
                    f"{self.folder} {problem} tensor {min(names)}{more}. Its weights do not fit its config.json."
                )
        for name, (shape, dtype) in self.headers.items():
            if shape != wanted[name]:
                raise UserError(
                    f"The tensor {name} in {self.folder} has shape {shape}; config.json implies {wanted[name]}."
                )
            if dtype not in ("F32", "F16", "BF16"):
                raise UserError(f"The tensor {name} is {dtype}. Only float32, float16 and bfloat16 are supported.")

    def load(self, config: Config, dtype: str, mesh: Mesh | None, int8: bool = False) -> Params:
        """One weight at a time, straight onto its devices."""
        dtype = self._stored_dtype() if dtype == AS_STORED else dtype
        rows = defaultdict(list)
        for row in tensor_rows(self.family, config):
            rows[row.path].append(row)
        spec = model_spec(config)
        for path, weight in flatten(spec).items():
            if len({row.place[:1] for row in rows[path]}) != (weight.shape[0] if is_stacked(weight) else 1):
                raise UserError(f"The {self.family.name} family has no tensor for {path} in some of its layers.")
        wanted = int8_targets(spec, config, dtype, mesh) if int8 else targets(spec, dtype, mesh)
        return unflatten({path: place(self._gather(rows[path], x), x) for path, x in flatten(wanted).items()})

    def _stored_dtype(self) -> str:
        """That of most values, since a 16-bit checkpoint may keep its norms or routers in float32."""
        sizes = [(math.prod(shape), dtype) for shape, dtype in self.headers.values()]
        wide = sum(size for size, dtype in sizes if dtype == "F32")
        return "float32" if 2 * wide >= sum(size for size, _ in sizes) else "bfloat16"

    def _gather(self, rows: list[Row], target: Any) -> Any:
        """One weight on the host. int8 matrices are rounded as they come, a layer at a time."""
        if isinstance(target, Int8):
            rounded = empty_like(target)
            for row in rows:
                matrices = np.asarray(self._ours(row))
                for expert in np.ndindex(matrices.shape[:-2]):
                    round_into(rounded, (*row.place, *expert), matrices[expert])
            return rounded
        if not rows[0].place and rows[0].name in self.places:
            return self._ours(rows[0])
        host = np.empty(target.shape, target.dtype)
        for row in rows:
            host[row.place] = self._ours(row)
        return host

    def _ours(self, row: Row) -> np.ndarray | float:
        if self.absent.fullmatch(row.name):
            return 1.0 if row.path.endswith("/scale") else 0.0
        return row.layout.read(self.read(row.name))


def unpack_spare(packed: str) -> dict[str, np.ndarray]:
    return safetensors.numpy.load(base64.b64decode(packed))


def joined(pieces: list[np.ndarray], layout: Layout) -> np.ndarray:
    return np.concatenate(pieces, layout.axis) if layout.join is None else layout.join(pieces)


def write_weights(
    folder: Path, params: Params, family: Family, config: Config, settings: Mapping[str, Any], spare: str | None = None
) -> None:
    """`config` and `settings` are the family's: a bias that it has and `params` lacks is written as zeros."""
    flat = {path: np.asarray(x) for path, x in flatten(params).items()}
    spec = flatten(model_spec(config))
    prefix = family.prefix if config.has_head or config.has_task_head else ""
    pieces, layouts = defaultdict(list), {}
    absent = re.compile(family.absent(settings))
    for path, index, name, layout in tensor_rows(family, config):
        if absent.fullmatch(name):
            continue
        x = flat[path] if path in flat else np.zeros(spec[path].shape, flat["embed/tokens"].dtype)
        in_body = not path.startswith("head/") or name.startswith("pooler.")
        stored_name = prefix + name if in_body else name
        pieces[stored_name].append(layout.write(x[index]))
        layouts[stored_name] = layout
    if family.unties_copies and not config.tie_embeddings:
        pieces.update({prefix + name: [flat["embed/tokens"]] for name in family.token_copies})
    if spare is not None:
        for name, x in unpack_spare(spare).items():
            in_body = name.startswith("pooler.")
            pieces[prefix + name if in_body else name].append(x.astype(flat["embed/tokens"].dtype))
    if config.has_head and not config.tie_embeddings:
        pieces.update({alias: pieces[name] for alias, name in family.aliases.items()})
    shards, total = defaultdict(list), 0
    for name, parts in pieces.items():
        shards[total // SHARD_BYTES].append(name)
        total += sum(part.nbytes for part in parts)
    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards.values(), 1):
        file = SINGLE if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
        # safetensors writes wrong data for an array that is not contiguous.
        tensors = {name: np.ascontiguousarray(joined(pieces[name], layouts.get(name, SAME))) for name in names}
        try:
            safetensors.numpy.save_file(tensors, folder / file, {"format": "pt"})
        except safetensors.SafetensorError as error:
            raise OSError(errno.EIO, f"The weights could not be written: {error}.") from None
        shutil.copymode(folder / "config.json", folder / file)  # safetensors ignores the umask
        weight_map |= dict.fromkeys(names, file)
    if len(shards) > 1:
        files.write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})
