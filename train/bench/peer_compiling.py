"""torch.compile's first call and its steady one, on a model of the same shape."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from train.bench import shapes
from train.bench.peer_torch import LanguageModel
from train.bench.worker import Workload
from transformer.config import Config, to_record
from transformer.errors import UserError
from transformer.runtime import usable_cores

SIZES = ("vocab_size", "max_len", "d_model", "num_layers", "num_heads", "d_ff", "bias", "norm_eps")


def _plain_gpt(record: dict[str, Any]) -> Config:
    config = Config(**{name: record[name] for name in SIZES})
    if record["activation"] == "gelu_tanh":
        config = config.replace(activation="gelu_tanh")
    own = to_record(config)
    unlike = [name for name in record if record[name] != own.get(name) and not name.endswith(("dropout", "_std"))]
    if unlike:
        raise UserError(f"Its model is a plain GPT, which has no such {', '.join(unlike)}.")
    return config


def _logits(model: LanguageModel, tokens: Any, places: Any, cache: Any) -> Any:
    """Of the last of these tokens, whose keys and values go into the cache."""
    x = model.tokens(tokens) + model.positions(places)
    visible = torch.arange(cache[0][0].shape[2], device=x.device) <= places[:, None]
    for layer, (keys, values) in zip(model.encoder.layers, cache, strict=True):
        q, k, v = layer.heads(x)
        keys[:, :, places], values[:, :, places] = k, v
        x = layer.finish(x, functional.scaled_dot_product_attention(q, keys, values, visible))
    return functional.linear(model.encoder.norm(x[:, -1]), model.tokens.weight)


def _call(program: str, config: Config, tokens: Any, prepare: Callable[[Any], Any]) -> Callable[[], Any]:
    model = LanguageModel(config).to(tokens.device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    whole, logits = prepare(model), prepare(_logits)

    def train() -> float:
        loss = whole(tokens, tokens.roll(-1, 1))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    @torch.no_grad()
    def forward() -> float:
        return whole(tokens, None)[0, 0, 0].item()

    @torch.no_grad()
    def decode() -> int:
        latest, places = tokens[:1, : shapes.PROMPT_TOKENS], torch.arange(shapes.PROMPT_TOKENS, device=tokens.device)
        shape = (1, config.num_heads, shapes.PROMPT_TOKENS + shapes.COMPILED_TOKENS, config.head_size)
        cache = [[torch.zeros(shape, device=tokens.device) for _ in "kv"] for _ in range(config.num_layers)]
        for _ in range(shapes.COMPILED_TOKENS):
            latest, places = logits(model, latest, places, cache).argmax(-1, keepdim=True), places[-1:] + 1
        return latest.item()

    return {shapes.TRAINING: train, shapes.FORWARD: forward, shapes.DECODING: decode}[program]


def _seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def measure(program: str, config: dict[str, Any], rows: int, length: int, steps: bool, eager: bool) -> Workload:
    torch.set_num_threads(usable_cores())
    shape, device = _plain_gpt(config), "cuda" if torch.cuda.is_available() else "cpu"
    tokens = torch.randint(shape.vocab_size or 1, (rows, length), device=device)
    compiled = _call(program, shape, tokens, lambda function: torch.compile(function, dynamic=False))
    facts = {"layers": shape.num_layers, "length": length, "device": device, "first_call": _seconds(compiled)}
    if steps:
        facts["step"] = statistics.median([_seconds(compiled) for _ in range(6)][1:])
    if eager:
        plain = _call(program, shape, tokens, lambda function: function)
        facts["eager"] = statistics.median([_seconds(plain) for _ in range(6)][1:])
    return Workload(lambda count: None, facts=facts)
