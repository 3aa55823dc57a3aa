"""The product's own code paths as contenders."""

import json
import math
from pathlib import Path
from typing import Any

import jax
import numpy as np

from train.bench import shapes
from train.bench.worker import Workload, repeated
from train.devices import cost
from train.process import set_up
from train.recipe.parts import read_parts
from train.recipe.reading import find_recipe, read_typed
from train.recipe.schema import Recipe
from train.recipe.stored_parts import with_parts
from train.tasks.custom import Custom
from train.trainer import Trainer
from transformer import Config, Model, feed_forward, forward, init_params, layer_params, load, use_all_cores
from transformer.inference.replies import plan_replies
from transformer.runtime import keep_freed_memory, step_options, use_compilation_cache
from transformer.trees import flatten
from transformer.weights.spec import count_spec, model_spec


def _start(recipe: Recipe | None = None) -> dict[str, Any]:
    if recipe is not None:
        set_up(recipe)
    use_all_cores()
    use_compilation_cache()
    return {"device": jax.devices()[0].device_kind}


def _ready(recipe: Recipe, batch: Any = None) -> tuple[Trainer, Any]:
    trainer = Trainer(recipe, None if batch is None else Custom(batches=lambda step: batch))
    placed = trainer.batch(0)
    trainer.prepare(trainer.new_state, placed)
    return trainer, placed


def _stepping(trainer: Trainer, batch: Any, answer: Any, facts: dict[str, Any]) -> Workload:
    tokens = trainer.batch_size * trainer.length
    facts |= {"tokens": tokens, "flops": tokens * cost.flops_per_token(trainer.config, trainer.length)}
    facts["peak_flops"] = cost.peak_flops(facts["device"]) if trainer.config.dtype == "bfloat16" else None
    return Workload(repeated(lambda: trainer.step(batch), jax.block_until_ready), answer, facts)


def _random_batch(shape: str) -> dict[str, np.ndarray]:
    recipe, random = shapes.shape_recipe(shape), np.random.default_rng(0)
    rows, length = recipe.batch_size, recipe.model.max_len
    ids = random.integers(recipe.model.vocab_size or 0, size=(rows, length + 1))
    batch = {"tokens": ids[:, :-1], "targets": ids[:, 1:]}
    if shapes.is_packed(shape):
        opens_document = random.random((rows, length)) < 1 / (shapes.DOCUMENT_SHARE * length)
        batch["segment_ids"] = opens_document.cumsum(1)
    return batch


def train(shape: str, folder: str) -> Workload:
    """The step that `fit` runs. Its weights and batch are left in `folder` for the peers."""
    recipe = shapes.shape_recipe(shape)
    facts = _start(recipe)
    batch = _random_batch(shape)
    trainer, placed = _ready(recipe.replace(model={"dropout": 0.0}), batch)
    np.savez(Path(folder, "start.npz"), **flatten(jax.device_get(trainer.state["weights"]) | batch))
    losses = [float(trainer.step(placed)["loss"]) for _ in range(shapes.CHECKED_STEPS)]
    if recipe.model.dropout:
        trainer, placed = _ready(recipe, batch)
    return _stepping(trainer, placed, losses, facts | {"attention": trainer.backend[0]})


def _made_up_labels(folder: str) -> list[str]:
    """Sentences of 4 to 43 words, and enough of them to be batched by length."""
    lines = shapes.texts(4200, 43)
    records = [{"text": " ".join(line.split()[: 4 + n % 40]), "label": n % 2} for n, line in enumerate(lines)]
    path = Path(folder, "labelled.json")
    path.write_text(json.dumps(records))
    return [str(path)]


def classify(data: list[str], folder: str) -> Workload:
    """A classifier's first few steps, again and again. The model and the batches are left in `folder`."""
    recipe = Recipe.load("finetune", init=shapes.ENCODER, objective="classify", data=data or _made_up_labels(folder))
    facts = _start(recipe)
    trainer, _ = _ready(recipe.replace(batch_size=32))
    batches = [trainer.batch(step) for step in range(shapes.TUNED_BATCHES)]
    whole = [jax.tree.map(lambda x: np.asarray(x)[0], batch) for batch in batches]
    model = trainer.model(trainer.weights()[0])
    model.save(Path(folder, "model"), format="hf")
    np.savez(Path(folder, "batches.npz"), **flatten(dict(enumerate(whole))))
    logits = forward(model.params, whole[0]["tokens"][:2], model.config, mask=whole[0]["mask"][:2]).logits

    def steps() -> Any:
        return [trainer.step(batch) for batch in batches]

    tokens = sum(int(batch["mask"].sum()) for batch in whole)
    facts |= {"tokens": tokens, "flops": tokens * cost.flops_per_token(trainer.config, tokens // 32 // len(whole))}
    return Workload(repeated(steps, jax.block_until_ready), np.asarray(logits).tolist(), facts)


def feed_forward_layer(shape: str, dense: bool) -> Workload:
    """One layer's forward and backward pass: with experts, or with the dense network of their active size."""
    keep_freed_memory()  # as the trainer does for a step of this size
    rows, layer = shapes.EXPERT_SHAPES[shape]
    facts, config = _start(), layer.replace(num_layers=1)
    units = config.experts_per_token * config.ff_size
    if dense:
        config = config.replace(num_experts=0, d_ff=units)
    weights = layer_params(init_params(jax.random.key(0), config), 0)["mlp"]
    x = jax.random.normal(jax.random.key(1), (*rows, config.d_model))

    def loss(weights: Any, x: Any) -> Any:
        return (feed_forward(weights, x, config) ** 2).sum()

    gradient = jax.jit(jax.grad(loss, (0, 1)), compiler_options=step_options(jax.default_backend(), devices=1))
    tokens = math.prod(rows)
    facts |= {"tokens": tokens, "flops": tokens * 6 * 3 * config.d_model * units}
    return Workload(repeated(lambda: gradient(weights, x), jax.block_until_ready), facts=facts)


def bare_step(recipe: str, flags: dict[str, Any], parts: list[str]) -> Workload:
    """A recipe's step on one batch, with nothing around it."""
    settings, names = read_typed(Recipe, recipe, flags)
    facts = _start(settings)
    settings = with_parts(settings, names, read_parts(parts), find_recipe(recipe))
    return _stepping(*_ready(settings), None, facts)


def _load(name: str, parts: list[str], form: str) -> Model:
    if form == "int8":
        return load(name, parts=read_parts(parts), quantize="int8")
    return load(name, parts=read_parts(parts), dtype=form)


def _prompts(model: Model, batch: int) -> list[list[int]]:
    """All of one length, so that no contender pads."""
    tokenizer = model.tokenizer
    assert tokenizer is not None
    if not model.config.encoder_layers:
        return [tokenizer.encode(text)[: shapes.PROMPT_TOKENS] for text in shapes.texts(batch, shapes.PROMPT_TOKENS)]
    opening, closing = tokenizer.wrapping
    room = shapes.SOURCE_TOKENS - len(opening) - len(closing)
    texts = [shapes.SOURCE_START + text for text in shapes.texts(batch, room)]
    return [opening + tokenizer.encode(text)[:room] + closing for text in texts]


def _read_for_each_token(config: Config) -> int:
    """Weights. The encoder, and the projections of its result, run only once."""
    spec = {name: entry for name, entry in model_spec(config).items() if name != "encoder"}
    cross = spec["blocks"].get("cross", {})
    return count_spec(spec) - count_spec({name: cross[name] for name in "kv" if name in cross})


def decode(name: str, batch: int, folder: str, parts: list[str], beams: int = 1, form: str = "float32") -> Workload:
    facts, model = _start(), _load(name, parts, form)
    prompts = _prompts(model, batch)
    Path(folder, "prompts.json").write_text(json.dumps(prompts))

    def generate() -> list[list[int]]:
        replies = model.generate(
            prompts,
            max_new_tokens=shapes.NEW_TOKENS,
            temperature=0,
            beams=beams,
            stop_at_eos=False,
            folder_settings=False,
        )
        return [reply.tokens for reply in replies]

    read = jax.numpy.dtype(form).itemsize * _read_for_each_token(model.config)
    facts |= {"tokens": batch * shapes.NEW_TOKENS, "bytes": read * shapes.NEW_TOKENS}
    return Workload(repeated(generate), generate(), facts)


def decode_mixed(name: str, folder: str, parts: list[str], form: str = "float32") -> Workload:
    """Many prompts, with replies of very different lengths. A limit for each stands in for its end token."""
    facts, model = _start(), _load(name, parts, form)
    texts = shapes.texts(len(shapes.MIXED_PROMPTS), max(shapes.MIXED_PROMPTS))
    prompts = [model.encode_prompt(text, chat=False)[:n] for text, n in zip(texts, shapes.MIXED_PROMPTS, strict=True)]
    Path(folder, "prompts.json").write_text(json.dumps(prompts))

    def generate() -> list[int]:
        longest = max(shapes.MIXED_REPLIES)
        decoder = model.decoder(max_new_tokens=longest, temperature=0, stop_at_eos=False, folder_settings=False)
        replies = plan_replies(prompts, decoder.options, model.config, slide=False)
        for reply, length in zip(replies, shapes.MIXED_REPLIES, strict=True):
            reply.budget = length
        return [token for completion in decoder.complete(replies) for token in completion.tokens]

    tokens = sum(shapes.MIXED_REPLIES)
    facts |= {"tokens": tokens, "flops": 2 * _read_for_each_token(model.config) * (tokens + sum(map(len, prompts)))}
    return Workload(repeated(generate), generate(), facts)


def encode(name: str, parts: list[str], form: str = "float32") -> Workload:
    facts, model, texts = _start(), _load(name, parts, form), shapes.texts(shapes.TEXTS, shapes.TEXT_WORDS)
    assert model.tokenizer is not None
    model.details["pooling"] = {"mode": "mean", "normalize": True}  # what the peers do
    length = len(model.tokenizer.encode(texts[0], add_special=True))
    flops = cost.flops_per_token(model.config.replace(head="none"), length) // 3
    facts |= {"tokens": len(texts) * length, "flops": len(texts) * length * flops}
    return Workload(repeated(lambda: model.embed(texts)), model.embed(texts).tolist(), facts)
