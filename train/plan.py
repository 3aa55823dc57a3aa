"""What a recipe will need, worked out without allocating: by estimate, or by the real TPU compiler."""

import importlib.util
import os
import re
from collections import Counter
from typing import Any

import jax
import numpy as np

from train import cost
from train.data.corpus import Source, choose_tokenizer
from train.data.records import reading_of
from train.data.vocabulary import BPE_SIZE
from train.feed import sized
from train.job import open_start
from train.layout import Layout, make_layout
from train.objectives import check_objective
from train.recipe import Recipe
from train.step import Program
from transformer.config import Config
from transformer.errors import UserError
from transformer.params import count_params, count_spec, model_spec
from transformer.profiling import program_bytes
from transformer.sharding import param_shardings
from transformer.trees import flatten

GIB = 2**30
FLAT = {1: "1x1", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"}
CUBES = {4: "2x2x1", 8: "2x2x2", 16: "2x2x4", 32: "2x4x4", 64: "4x4x4", 128: "4x4x8"}
CUBES |= {256: "4x8x8", 512: "8x8x8", 1024: "8x8x16", 2048: "8x16x16", 4096: "16x16x16"}
# Generation: what the number in a slice's name counts per chip, its shapes by chips, and usable bytes per chip.
TPUS = {
    "v4": (2, CUBES, 30.75 * GIB),
    "v5e": (1, FLAT, 15.75 * GIB),
    "v5p": (2, CUBES, 95 * GIB),
    "v6e": (1, FLAT, 31.25 * GIB),
}


def tpu_devices(target: str) -> tuple[list[Any], int]:
    """Descriptions of a slice's chips, and the bytes of each. No TPU and no network are needed."""
    known = {
        f"{name}-{chips * per}": (name, shape)
        for name, (per, shapes, _) in TPUS.items()
        for chips, shape in shapes.items()
    }
    if target.lower() not in known:
        raise UserError(f"Unknown target {target!r}. Choose from: {', '.join(known)}.")
    if importlib.util.find_spec("libtpu") is None:
        raise UserError("--target needs the TPU compiler. In the project's folder, run: pip install '.[tpu]'")
    # Without these, libtpu asks a cloud metadata server for its settings.
    os.environ.update(TPU_SKIP_MDS_QUERY="1", TPU_ACCELERATOR_TYPE="v5litepod-8", TPU_WORKER_HOSTNAMES="localhost")
    os.environ.update(TPU_WORKER_ID="0", TPU_LOG_DIR="disabled", ALLOW_MULTIPLE_LIBTPU_LOAD="1")
    jax.config.update("jax_platforms", "cpu")
    from jax.experimental import topologies

    name, shape = known[target.lower()]
    options = {"chips_per_host_bounds": (1, 1, 1)} if shape == "1x1" else {}
    if shape.count("x") == 2:
        options["chip_config_name"] = "megacore"  # type: ignore[assignment]
    return topologies.get_topology_desc(f"{name}:{shape}", "tpu", **options).devices, int(TPUS[name][2])


def planned_model(recipe: Recipe, platform: str) -> tuple[Config, int]:
    """A recipe's Config and window. The data is read only if the vocabulary's size depends on it."""
    start = open_start(recipe, platform)
    config = start.config
    check_objective(recipe.objective, config)
    if config.vocab_size is None and recipe.tokenizer == "bpe":
        config = config.replace(vocab_size=BPE_SIZE)
    elif config.vocab_size is None:
        config = sized(
            config,
            choose_tokenizer(recipe.tokenizer, [Source(recipe.data, reading_of(recipe))], None, not config.causal),
        )
    return config, start.length


def abstract_batch(layout: Layout, length: int) -> dict[str, jax.ShapeDtypeStruct]:
    one = jax.ShapeDtypeStruct((*layout.rows.shape, length), np.int32, sharding=layout.sharding)
    return {"tokens": one, "targets": one}


def _compile(program: Program, batch: Any) -> tuple[int, bool]:
    """Bytes per chip, and whether the compiler found room for them."""
    seed, live = (jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=program.replicated) for x in (program.seed, np.True_))
    try:
        with jax.sharding.use_abstract_mesh(program.mesh.abstract_mesh):  # it names the chips, even if there is one
            lowered = program.step.lower(program.abstract, program.abstract_frozen, batch, seed, live)
        return program_bytes(lowered.compile()), True
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        used = re.search(r"Used ([\d.]+)([GT]) of", str(error))
        return int(float(used[1]) * GIB * (1024 if used[2] == "T" else 1)) if used else 0, False


def make_plan(recipe: Recipe, target: str | None = None) -> dict[str, Any]:
    devices, limit = tpu_devices(target) if target else (jax.devices(), None)
    config, length = planned_model(recipe, devices[0].platform)
    backend, reason = cost.training_backend(config, length, devices[0].platform)
    layout = make_layout(recipe.mesh, recipe.batch_size, recipe.micro_batches, config, devices)
    program = Program(recipe, config, layout.mesh)
    limit = limit or cost.device_memory(layout.mesh)
    weights = cost.bytes_per_device(program.abstract["weights"])
    memory = {
        "weights": weights + cost.bytes_per_device(program.abstract_frozen),
        "optimizer": cost.bytes_per_device(program.abstract["optimizer"]),
        "gradients": weights,
        "activations": cost.activation_bytes(config, length, layout, backend),
    }
    needed, found_room, method = sum(memory.values()), True, "estimate"
    if target and limit and memory["weights"] + memory["optimizer"] <= limit:  # else there is nothing to ask
        compiled, found_room = _compile(program, abstract_batch(layout, length))
        needed, method = (compiled, "compiler") if compiled else (needed, method)
    spec, parts = flatten(model_spec(config)), Counter[str]()
    for path, weight in spec.items():
        kind = "norms" if re.search(r"(^|/)(\w+_)?norm/", path) else path.removeprefix("blocks/").split("/")[0]
        parts[{"embed": "embeddings", "attn": "attention", "mlp": "feed-forward"}.get(kind, kind)] += count_spec(weight)
    shardings = flatten(param_shardings(config, layout.mesh))
    return {
        "parameters": count_params(config),
        "parameters_by_part": dict(parts),
        "flops_per_token": cost.flops_per_token(config, length),
        "tokens_per_step": recipe.batch_size * length,
        "devices": f"{layout.mesh.size} x {devices[0].device_kind}",
        "mesh": dict(layout.mesh.shape),
        "dtype": config.dtype,
        "attention": backend,
        "attention_reason": reason,
        "estimated_bytes": memory,
        "bytes_per_device": needed,
        "method": method,
        "device_bytes": limit,
        "fits": found_room and (method == "compiler" or limit is None or needed <= limit),
        "weights": {path: {"shape": spec[path].shape, "sharding": list(shardings[path].spec)} for path in spec},
    }
