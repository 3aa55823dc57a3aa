"""One program's compilation, stage by stage. It runs in a fresh process, so that nothing is warm by accident."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from train.bench.worker import Workload
from train.objectives.own import Own
from train.process import set_up
from train.recipe.parts import read_parts
from train.recipe.reading import find_recipe, read_typed
from train.recipe.schema import Recipe
from train.start.parts import with_parts
from train.step import StepFunctions
from train.tools.plan import planned_model
from train.trainer import Trainer
from transformer import forward, init_params, make_mesh, use_all_cores
from transformer.devices import chip_of_device
from transformer.model import open_model
from transformer.profiling import median_seconds, program_bytes, timed
from transformer.runtime import use_compilation_cache

# A jitted function, the same without jit, its first arguments, and how a result becomes the next arguments.
Subject = tuple[Any, Callable[..., Any], tuple[Any, ...], Callable[[Any, tuple[Any, ...]], tuple[Any, ...]]]


def _training_step(source: str, changes: dict[str, Any], data: list[str], parts: list[str]) -> tuple[Subject, Any]:
    recipe, names = read_typed(Recipe, source, {"data": data} if data else {})
    recipe = recipe.replace(model=changes)
    set_up(recipe)
    recipe = with_parts(recipe, names, read_parts(parts), find_recipe(source))
    config, length = planned_model(recipe, chip_of_device(jax.devices()[0]))
    ids = np.random.default_rng(0).integers(config.vocab_size or 0, size=(recipe.batch_size, length))
    recipe = recipe.replace(data=(), val_data=(), tokenizer=None, model={"vocab_size": config.vocab_size})
    trainer = Trainer(recipe, Own(batches=lambda step: {"tokens": ids, "targets": np.roll(ids, -1, 1)}))
    functions = trainer.functions
    alone = StepFunctions(recipe, trainer.config, make_mesh(devices=jax.devices()[:1]), trainer.objective)
    arguments = (*trainer.new_state(), trainer.batch(0), functions.seed, np.True_)
    return (functions.step, alone.train_step, arguments, lambda out, old: (out[0], *old[1:])), (config, length)


def _forward_pass(source: str, changes: dict[str, Any], parts: list[str]) -> tuple[Subject, Any]:
    config = open_model(source, parts=read_parts(parts))[0]
    length = changes.pop("max_len", min(config.max_len, 128))
    config = config.replace(**changes, max_len=max(length, config.max_len))

    def logits(params: Any, tokens: Any) -> Any:
        out = forward(params, tokens, config)
        return out.hidden if out.logits is None else out.logits

    arguments = init_params(jax.random.key(0), config), jax.device_put(np.zeros((1, length), np.int32))
    return (jax.jit(logits), logits, arguments, lambda out, old: old), (config, length)


def measure(
    source: str, is_recipe: bool, changes: dict[str, Any], data: list[str], parts: list[str], steps: bool, eager: bool
) -> Workload:
    use_all_cores()
    use_compilation_cache()
    (jitted, plain, arguments, advance), (config, length) = (
        _training_step(source, changes, data, parts) if is_recipe else _forward_pass(source, changes, parts)
    )
    jax.block_until_ready(arguments)
    traced, trace = timed(jitted.trace, *arguments)
    lowered, lower = timed(traced.lower)
    compiled, compile_ = timed(lowered.compile)
    facts = {"layers": config.num_layers, "length": length, "trace": trace, "lower": lower, "compile": compile_}
    facts |= {"peak_bytes": program_bytes(compiled), "device": jax.devices()[0].device_kind}

    def call(function: Callable[..., Any]) -> Any:
        nonlocal arguments
        out = function(*arguments)
        arguments = advance(out, arguments)
        return out

    if steps:
        facts["step"] = median_seconds(lambda: call(compiled), 7)
    if eager:  # on one device, as code without jit runs
        arguments = jax.device_put(jax.device_get(arguments))
        with jax.disable_jit():
            facts["eager"] = median_seconds(lambda: call(plain), 3)
    return Workload(lambda count: None, facts=facts)
