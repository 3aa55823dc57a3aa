"""Our LoRA adapters as a folder that PEFT loads. A module's name and layout come from its family's table."""

import errno
import json
import re
import shutil
import warnings
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from transformer.config import Config
from transformer.convert.hf.families import read_config, write_config
from transformer.convert.hf.folder import ADAPTER
from transformer.convert.hf.peft import TASK_TYPES
from transformer.convert.hf.peft_tensors import LABELS, WEIGHTS, WRAPPER, is_conv1d
from transformer.convert.hf.sentence import write_pooling
from transformer.convert.hf.tables import Family
from transformer.convert.hf.tasks import LABEL_KEYS, number_keys, task_of
from transformer.convert.hf.tokenizer_files import write_tokenizer_folder
from transformer.convert.hf.weights import Row, joined, tensor_rows
from transformer.parts import Params
from transformer.storage.files import new_folder, write_json
from transformer.storage.stored import Adapters, write_extra_file
from transformer.trees import flatten
from transformer.weights.spec import model_spec


def save_adapter(path: Path, adapters: Adapters, base: str | None, extra: Params | None = None) -> str:
    """`base` names the model that they adapt. Returns the transformers class that it must be loaded as."""
    config, details = adapters.config, adapters.details
    settings = write_config(config, details.get("family"))
    family, theirs = read_config(settings)
    theirs = theirs.replace(head=config.head)
    prefix = family.prefix if config.has_head or config.has_task_head else ""
    weights = {name: np.asarray(x) for name, x in flatten(adapters.weights).items()}

    modules = defaultdict(list)
    for row in tensor_rows(family, theirs):
        if _factor(row, "a") in weights:
            modules[row.name.removesuffix(".weight")].append(row)
    tensors: dict[str, np.ndarray] = {}
    for module, rows in modules.items():
        a, b = _joined_factors(rows, weights)
        tensors |= {f"{prefix}{module}.lora_A.weight": a, f"{prefix}{module}.lora_B.weight": b}
    head = _head_tensors(weights, family, theirs, settings) if config.has_task_head else {}
    tensors |= {prefix + name if name.startswith("pooler.") else name: x for name, x in head.items()}

    targets = {_target(module, family): rows for module, rows in modules.items()}
    fused = {target: len(rows) for target, rows in targets.items() if len(rows) > 1}
    alpha, (architecture,) = adapters.scale * adapters.rank, settings["architectures"]
    record = {
        "peft_type": "LORA",
        "task_type": _task_type(config),
        "base_model_name_or_path": base,
        "auto_mapping": {"base_model_class": architecture, "parent_library": "transformers"},
        "inference_mode": True,
        "r": adapters.rank,
        "lora_alpha": _tidy(alpha),
        "lora_dropout": 0.0,
        "bias": "none",
        "fan_in_fan_out": any(is_conv1d(rows[0]) for rows in modules.values()),
        "target_modules": sorted(targets),
        "rank_pattern": {target: count * adapters.rank for target, count in fused.items()},
        "alpha_pattern": {target: _tidy(count * alpha) for target, count in fused.items()},
        "modules_to_save": sorted({name.partition(".")[0] for name in head}) or None,
    }
    labels = {key: value for key, value in (settings | number_keys(config, details)).items() if key in LABEL_KEYS}
    if config.rope_scaling != "none":
        rope = {key: settings[key] for key in settings if key.startswith("rope_") or key == "max_position_embeddings"}
        warnings.warn(
            f"An adapter cannot hold RoPE scaling. Give its base model the run's settings: {rope}.", stacklevel=2
        )
    if details.get("towers"):
        warnings.warn(
            "This adapter names the tensors of a text model, and its base also has a vision or audio tower. "
            "For PEFT, export the base first, which leaves only its text model, and open the adapter on that.",
            stacklevel=2,
        )
    with new_folder(path) as folder:
        write_extra_file(folder, extra)
        write_json(folder / ADAPTER, record)
        _write_tensors(folder, tensors, labels)
        if adapters.tokenizer is not None:
            write_tokenizer_folder(folder, adapters.tokenizer, family.model_type, None)
        if "pooling" in details:
            write_pooling(folder, details["pooling"], config.d_model)
    return architecture


def _factor(row: Row, which: str) -> str:
    return f"{row.path.removesuffix('kernel')}lora/{which}"


def _joined_factors(rows: list[Row], weights: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """A [R,I] and B [O,R] of one of their modules. If it fuses several of ours, each gets its own part of R."""
    a = np.concatenate([weights[_factor(row, "a")][row.place] for row in rows], 1)
    pieces = []
    for number, row in enumerate(rows):
        b = weights[_factor(row, "b")][row.place]
        before, after = number * len(b), (len(rows) - 1 - number) * len(b)
        pieces.append(row.layout.write(np.pad(b, ((before, after), (0, 0)))))
    b = joined(pieces, rows[0].layout)
    return a.T, b.T if is_conv1d(rows[0]) else b


def _head_tensors(
    weights: Mapping[str, np.ndarray], family: Family, config: Config, settings: Mapping[str, Any]
) -> dict[str, np.ndarray]:
    """A bias that the family has and we lack is written as zeros."""
    spec, dtype = flatten(model_spec(config)), weights["head/out/kernel"].dtype
    tensors = {}
    for path, _, name, layout in tensor_rows(family, config):
        if path.startswith("head/") and not re.fullmatch(family.absent(settings), name):
            tensors[name] = layout.write(weights.get(path, np.zeros(spec[path].shape, dtype)))
    return tensors


def _target(module: str, family: Family) -> str:
    """PEFT matches the end of a name. The last word will do, unless a module outside the blocks ends so too."""
    word = module.rpartition(".")[2]
    others = [name for path, (name, _) in family.tensors.items() if "blocks/" not in path]
    is_shared = any(name.endswith(f".{word}.weight") for name in [*others, "pooler.dense.weight"])
    return re.split(r"\.\d+\.", module)[-1] if is_shared else word


def _task_type(config: Config) -> str | None:
    if config.has_task_head:
        return next(name for name, kind in TASK_TYPES.items() if kind == task_of(config.head))
    if not config.has_head:
        return "FEATURE_EXTRACTION"
    if config.encoder_layers:
        return "SEQ_2_SEQ_LM"
    return "CAUSAL_LM" if config.causal else None


def _tidy(alpha: float) -> float | int:
    """Some readers of these folders take only a whole number."""
    return round(alpha) if abs(alpha - round(alpha)) < 1e-9 * alpha else alpha


def _write_tensors(folder: Path, tensors: Mapping[str, np.ndarray], labels: Mapping[str, Any]) -> None:
    """PEFT has no place for a head's labels, and would take a config.json for the base model's."""
    stored = {WRAPPER + name: np.ascontiguousarray(x) for name, x in tensors.items()}
    try:
        safetensors.numpy.save_file(stored, folder / WEIGHTS, {"format": "pt", LABELS: json.dumps(labels)})
    except safetensors.SafetensorError as error:
        raise OSError(errno.EIO, f"The adapter could not be written: {error}.") from None
    shutil.copymode(folder / ADAPTER, folder / WEIGHTS)  # safetensors ignores the umask
