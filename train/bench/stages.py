"""One program's compilation, stage by stage. It runs in a fresh process, so that nothing is warm by accident."""

import functools
import logging
import math
import os
import signal
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from train.bench import shapes
from train.process import set_up
from train.recipe.parts import read_parts
from train.recipe.reading import find_recipe, read_typed
from train.recipe.schema import Recipe
from train.recipe.stored_parts import with_parts
from train.step import StepFunctions
from train.tasks.custom import Custom
from train.tools.plan import planned_model
from train.trainer import Trainer
from transformer import Config, forward, generate, make_mesh, use_all_cores
from transformer.config import to_record, uses_scan
from transformer.devices import chip_of_device
from transformer.model import open_model
from transformer.profiling import median_seconds, program_bytes, timed
from transformer.runtime import use_compilation_cache
from transformer.storage.placing import targets
from transformer.weights.spec import model_spec

MODEL_LENGTH = 128  # of the one row that a loaded model reads


class Subject(NamedTuple):
    jitted: Any
    plain: Callable[..., Any]
    arguments: tuple[Any, ...]
    has_state: bool = False  # the first of its results replaces its first argument


def _made_up(abstract: Any, spread: float = 0.02) -> Any:
    """Arrays for these ShapeDtypeStructs. NumPy draws them, so nothing is traced or compiled before the timing."""
    random = np.random.default_rng(0)

    def draw(x: jax.ShapeDtypeStruct) -> jax.Array:
        return jax.device_put((spread * random.standard_normal(x.shape, np.float32)).astype(x.dtype), x.sharding)

    return jax.tree.map(draw, abstract)


def _training_step(recipe: Recipe, ids: np.ndarray) -> Subject:
    batch = {"tokens": ids, "targets": np.roll(ids, -1, 1)} | ({"source": ids} if recipe.model.encoder_layers else {})
    trainer = Trainer(recipe, Custom(batches=lambda step: batch))
    functions = trainer.functions
    alone = StepFunctions(recipe, trainer.config, make_mesh(devices=jax.devices()[:1]), trainer.task)
    state = _made_up(functions.abstract, 0) | {"weights": _made_up(functions.abstract["weights"])}
    arguments = state, _made_up(functions.abstract_frozen), trainer.batch(0), functions.seed, np.True_
    return Subject(functions.step, alone.train_step, arguments, has_state=True)


def _inference(program: str, config: Config, ids: np.ndarray) -> Subject:
    def source(tokens: Any) -> Any:
        return tokens if config.encoder_layers else None

    def logits(params: Any, tokens: Any) -> Any:
        out = forward(params, tokens, config, source=source(tokens))
        return out.hidden if out.logits is None else out.logits

    def decode(params: Any, tokens: Any) -> Any:
        settings: dict[str, Any] = {"max_new_tokens": shapes.COMPILED_TOKENS, "source": source(tokens)}
        return generate(params, tokens, config, jax.random.key(0), temperature=0, **settings).tokens

    function, tokens = (decode, ids[:1, : shapes.PROMPT_TOKENS]) if program == shapes.DECODING else (logits, ids)
    params = _made_up(targets(model_spec(config), "float32", None))
    return Subject(jax.jit(function), function, (params, jax.device_put(tokens)))


def _open(source: str, is_recipe: bool, changes: dict[str, Any], data: list[str], parts: list[str]) -> tuple[Any, ...]:
    """The recipe, if it is one, the Config, and the shape of a batch."""
    if not is_recipe:
        use_all_cores()
        use_compilation_cache()
        config = open_model(source, parts=read_parts(parts))[0]
        length = changes.get("max_len", min(config.max_len, MODEL_LENGTH))
        return None, config.replace(**changes | {"max_len": max(length, config.max_len)}), (1, length)
    recipe, names = read_typed(Recipe, source, {"data": data} if data else {})
    recipe = recipe.replace(model=changes)
    set_up(recipe)
    recipe = with_parts(recipe, names, read_parts(parts), find_recipe(source))
    config, length = planned_model(recipe, chip_of_device(jax.devices()[0]))
    recipe = recipe.replace(data=(), val_data=(), tokenizer=None, model={"vocab_size": config.vocab_size})
    return recipe, config, (recipe.batch_size, length)


def isolate(cache: str) -> None:
    """This process gets that compilation cache, prints no result of its own, and ends silently at a Ctrl-C."""
    jax.config.update("jax_compilation_cache_dir", cache)
    os.dup2(2, 1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def measure(program: str, steps: bool, eager: bool, **given: Any) -> dict[str, Any]:
    recipe, config, (rows, length) = _open(**given)
    ids = np.random.default_rng(0).integers(config.vocab_size or 1, size=(rows, length), dtype=np.int32)
    subject = _training_step(recipe, ids) if program == shapes.TRAINING else _inference(program, config, ids)
    arguments = jax.block_until_ready(subject.arguments)

    def call(function: Callable[..., Any]) -> Any:
        nonlocal arguments
        out = function(*arguments)
        if subject.has_state:
            arguments = out[0], *arguments[1:]
        return out

    traced, trace = timed(subject.jitted.trace, *arguments)
    lowered, lower = timed(traced.lower)
    compiled, compile_ = timed(lowered.compile)
    _, first_call = timed(call, compiled)
    facts: dict[str, Any] = {"trace": trace, "lower": lower, "compile": compile_, "first_call": first_call}
    facts |= {"peak_bytes": program_bytes(compiled), "device": jax.devices()[0].device_kind}
    facts |= {"layers": config.num_layers, "length": length, "rows": rows, "scan": uses_scan(config)}
    has_room = config.max_len >= shapes.PROMPT_TOKENS + shapes.COMPILED_TOKENS
    facts |= {"config": to_record(config), "decodes": config.causal and config.has_head and has_room}
    if steps:
        facts["step"] = median_seconds(functools.partial(call, compiled), min(max(5, int(2 / first_call)), 15))
    if eager:  # on one device, as code without jit runs
        jax.config.update("jax_persistent_cache_min_compile_time_secs", math.inf)  # for its hundreds of programs
        arguments = jax.device_put(jax.device_get(arguments))
        with jax.disable_jit():
            facts["eager"] = median_seconds(functools.partial(call, subject.plain), 3)
    return facts
