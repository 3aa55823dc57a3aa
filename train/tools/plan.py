"""What a recipe will need, worked out without allocating: by estimate, or by the real compiler of a TPU or GPU."""

import re
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import jax
import numpy as np

from train.data.corpus import Corpus
from train.data.files import is_prepared
from train.data.mixture import for_tokenizer
from train.data.read import Reading
from train.data.tokenizer_choice import choose_tokenizer, sized
from train.data.validation_files import open_sources
from train.data.vocabulary import BPE_SIZE
from train.devices import cost
from train.devices.layout import Layout, make_layout
from train.devices.prefetch import MaxSegments
from train.initial_model import open_initial_model
from train.migrate import open_run
from train.recipe.schema import Recipe
from train.step import StepFunctions
from train.tasks.base import choose_task
from train.tasks.on_policy import OnPolicyTask
from train.tools.hlo import Compiled
from train.tools.plan_generation import plan_generation
from train.tools.step_time import estimate_step
from train.tools.targets import Target, open_target
from transformer.config import Config
from transformer.devices import Chip, chip_of_device
from transformer.errors import UserError
from transformer.kernels.cudnn_packed import usual_segments
from transformer.profiling import bytes_per_device, program_bytes
from transformer.sharding import param_shardings
from transformer.storage import files
from transformer.storage.run_folder import RunFolder
from transformer.trees import flatten
from transformer.weights import lora
from transformer.weights.layers import without_group
from transformer.weights.spec import count_params, count_spec, model_spec

PART_NAMES = {
    "embed": "embeddings",
    "attn": "attention",
    "cross": "cross-attention",
    "mlp": "feed-forward",
    "relative": "relative biases",
}


def planned_model(recipe: Recipe, chip: Chip, folder: RunFolder | None = None) -> tuple[Config, int]:
    """A recipe's Config and window. The data is read only if the vocabulary's size depends on it."""
    initial = open_initial_model(recipe, chip, open_run(folder, recipe))
    config = initial.config
    task = choose_task(recipe, config)
    task.check(config)
    prepared = any(is_prepared(files.any_path(path)) for path in recipe.data)
    if config.vocab_size is None and recipe.tokenizer == "bpe" and not prepared:
        config = config.replace(vocab_size=BPE_SIZE)
    elif config.vocab_size is None:
        corpora = for_tokenizer(*open_sources(recipe, task.reads))  # type: ignore[arg-type]
        config = sized(config, choose_tokenizer(recipe.tokenizer, corpora, None, not config.causal))
    return config, initial.length


def _part_of(path: str) -> str:
    """The line of the table of parameters that a weight counts in."""
    if path.startswith("encoder/"):
        return f"encoder {_part_of(path.removeprefix('encoder/'))}"
    kind = (
        "norms" if re.search(r"(^|/)(\w+_)?norm/", path) else without_group(path).removeprefix("blocks/").split("/")[0]
    )
    return PART_NAMES.get(kind, kind)


def abstract_batch(layout: Layout, length: int, config: Config) -> dict[str, Any]:
    """A batch as the trainer makes it from a corpus of many documents, or from pairs whose sides are equally long."""
    shape = (*layout.rows.shape, length)
    types: dict[str, type] = {"tokens": np.int32, "targets": np.int32, "segment_ids": np.int32}
    if not config.causal:
        types["mask"] = np.bool_
    if config.encoder_layers:
        types |= {"source": np.int32, "source_segment_ids": np.int32}
    return {name: jax.ShapeDtypeStruct(shape, dtype, sharding=layout.sharding) for name, dtype in types.items()}


def _abstract_rollouts(task: OnPolicyTask, layout: Layout, length: int) -> dict[str, Any]:
    """The longest replies, after prompts that fill the rest of the window."""
    row = task.stand_in(length - task.max_new_tokens, task.max_new_tokens).batch(np.zeros(1, int))
    shapes = {name: (*layout.rows.shape, *x.shape[1:]) for name, x in row.items()}
    return {name: jax.ShapeDtypeStruct(shapes[name], x.dtype, sharding=layout.sharding) for name, x in row.items()}


def _is_packed(recipe: Recipe) -> bool:
    """Whether a row may hold several documents. Text is not read, and data that is not here yet counts as text."""
    try:
        tokens = Corpus(recipe.data, Reading()).ready_tokens()
    except UserError:
        return True
    return tokens is None or tokens.starts is not None


def _compile(functions: StepFunctions, batch: Any, options: dict[str, Any]) -> tuple[int, str | None]:
    """Bytes per device, and the program's text if the compiler found room for them."""
    seed, live = (
        jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=functions.replicated) for x in (functions.seed, np.True_)
    )
    try:
        with jax.sharding.use_abstract_mesh(functions.mesh.abstract_mesh):  # it names the chips, even if there is one
            lowered = functions.step.lower(functions.abstract, functions.abstract_frozen, batch, seed, live)
        compiled = lowered.compile(options)
        return program_bytes(compiled), compiled.as_text()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise UserError(f"The target's compiler failed: {str(error)[:500]}") from None
        used = re.search(r"Used ([\d.]+)([GT]) of", str(error))
        return (int(float(used[1]) * 2 ** {"G": 30, "T": 40}[used[2]]) if used else 0), None


def _merge_bytes(functions: StepFunctions, compiles: bool) -> int:
    """What a LoRA run holds while its adapters are merged at the end, which it does a kernel at a time."""
    held = bytes_per_device((functions.abstract, functions.abstract_frozen))
    frozen, factors = flatten(functions.abstract_frozen), lora.factors_by_kernel(functions.abstract["weights"])
    if functions.is_int8 or not factors:  # those stay apart
        return held
    largest = max(factors, key=lambda path: frozen[path].size)
    kernel, (a, b) = frozen[largest], factors[largest]
    if not compiles:
        return held + 2 * bytes_per_device(kernel) // kernel.shape[0]
    program = lora.compiled_addition(kernel.sharding).lower(kernel, a, b, 1.0).compile()
    return held + program_bytes(program) - bytes_per_device((kernel, a, b))


def _report(text: str, target: Target | None) -> dict[str, Any]:
    compiled = Compiled(text)
    report = {"collectives": compiled.collectives(), "kernels": compiled.kernels()}
    if target is not None and target.hertz:
        return report | {"estimated_compute_ms": 1e3 * compiled.cycles() / target.hertz}
    if target is not None and target.gpu:
        return report | {
            "host_waits": len(compiled.host_waits()),
            "estimated_step": estimate_step(compiled, target.gpu),
        }
    return report


def make_generation_plan(recipe: Recipe, target_name: str, folder: RunFolder | None = None) -> dict[str, Any]:
    target = open_target(target_name)
    config, length = planned_model(recipe, chip_of_device(target.devices[0]), folder)
    mesh = make_layout(recipe.mesh, len(target.devices), 1, config, target.devices, False).mesh
    return plan_generation(config, length, mesh, target.bytes, int8=recipe.quantize == "int8")


def make_plan(
    recipe: Recipe, target_name: str | None = None, hlo: Path | None = None, folder: RunFolder | None = None
) -> dict[str, Any]:
    """With a target, or a file for the program's text, the step is compiled."""
    target = None if target_name is None else open_target(target_name)
    devices = jax.devices() if target is None else target.devices
    chip = chip_of_device(devices[0])
    config, length = planned_model(recipe, chip, folder)
    backend, reason = cost.training_backend(config, length, chip)
    task = choose_task(recipe, config)
    if isinstance(task, OnPolicyTask):
        recipe, length = task.recipe, max(length, min(config.max_len, 2 * task.max_new_tokens))
    may_fill = task.takes_fillers(config)
    layout = make_layout(recipe.mesh, recipe.batch_size, recipe.micro_batches, config, devices, may_fill)
    functions = StepFunctions(recipe, config, layout.mesh, task)
    limit = cost.device_memory(layout.mesh) if target is None else target.bytes
    weights = bytes_per_device(functions.abstract["weights"])
    memory = {
        "weights": weights + bytes_per_device(functions.abstract_frozen),
        "optimizer": bytes_per_device(functions.abstract["optimizer"]),
        "gradients": weights,
        "activations": cost.activation_bytes(config, length, layout, backend),
    }
    needed, method, text = sum(memory.values()), "estimate", None
    fits = limit is None or needed <= limit
    hopeless = limit is not None and memory["weights"] + memory["optimizer"] > limit
    if (target or hlo) and not hopeless:
        options = {} if target is None else target.compiler_options
        batch = abstract_batch(layout, length, config)
        if isinstance(task, OnPolicyTask):
            batch = _abstract_rollouts(task, layout, length)
        elif not config.encoder_layers and not _is_packed(recipe):
            del batch["segment_ids"]
        elif task.takes_max_segments and "cudnn" in backend:
            batch["max_segments"] = MaxSegments(usual_segments(length))
        compiled, text = _compile(functions, batch, options)
        if compiled:
            needed, method = compiled, "compiler"
        # Only the TPU compiler refuses what does not fit.
        fits = text is not None and (chip.platform == "tpu" or limit is None or needed <= limit)
    merge = _merge_bytes(functions, compiles=text is not None) if functions.has_lora else None
    if merge is not None and merge > needed:
        needed, fits = merge, fits and (limit is None or merge <= limit)
    if hlo and text:
        files.write_new_text(hlo, text)
    elif hlo:
        warnings.warn(f"The step does not fit, so there is no program to write to {hlo}.", stacklevel=2)
    spec, parts = flatten(model_spec(config)), Counter[str]()
    for path, weight in spec.items():
        parts[_part_of(path)] += count_spec(weight)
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
        "merge_bytes": merge,
        "method": method,
        "device_bytes": limit,
        "fits": fits,
        "remark": None if target is None or "cudnn" not in backend else target.remark,
        **({} if text is None else _report(text, target)),
        "weights": {path: {"shape": spec[path].shape, "sharding": list(shardings[path].spec)} for path in spec},
    }
