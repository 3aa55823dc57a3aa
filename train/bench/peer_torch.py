"""PyTorch training peers, from our weights: a GPT with SDPA, and nn.TransformerEncoder. Both use fused AdamW."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from train.bench import shapes
from train.bench.worker import Workload, repeated
from transformer.config import Config
from transformer.convert.pytorch import MODULES
from transformer.errors import UserError
from transformer.runtime import usable_cores
from transformer.trees import unflatten


class _SdpaLayer(nn.TransformerEncoderLayer):
    """The same weights, computed as GPT code does: batch first, with no copies or mask checks on the way."""

    def heads(self, x: Any) -> list[Any]:
        attention = self.self_attn
        fused = functional.linear(self.norm1(x), attention.in_proj_weight, attention.in_proj_bias)
        return [part.unflatten(2, (attention.num_heads, -1)).transpose(1, 2) for part in fused.chunk(3, 2)]

    def finish(self, x: Any, mixed: Any) -> Any:
        x = x + self.self_attn.out_proj(mixed.transpose(1, 2).flatten(2))
        return x + self.linear2(self.activation(self.linear1(self.norm2(x))))

    def forward(self, x: Any, documents: Any) -> Any:
        q, k, v = self.heads(x)
        if isinstance(documents, BlockMask):
            return self.finish(x, flex_attention(q, k, v, block_mask=documents))
        return self.finish(x, functional.scaled_dot_product_attention(q, k, v, documents, is_causal=documents is None))


class LanguageModel(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        activation = nn.GELU("tanh" if config.activation == "gelu_tanh" else "none")
        layer = (nn.TransformerEncoderLayer if config.dropout else _SdpaLayer)(
            config.d_model, config.num_heads, config.ff_size, config.dropout, activation,
            batch_first=True, norm_first=True, bias=config.bias,
        )  # fmt: skip
        norm = nn.LayerNorm(config.d_model, bias=config.bias)
        self.encoder = nn.TransformerEncoder(layer, config.num_layers, norm, enable_nested_tensor=False)
        self.tokens = nn.Embedding(config.vocab_size, config.d_model)
        self.positions = nn.Embedding(config.max_len, config.d_model)
        self.dropout = nn.Dropout(config.dropout)
        self.register_buffer("future", nn.Transformer.generate_square_subsequent_mask(config.max_len), persistent=False)

    def forward(self, tokens: Any, targets: Any, positions: Any = None, documents: Any = None) -> Any:
        placed = self.positions.weight[: tokens.shape[1]] if positions is None else self.positions(positions)
        x = self.dropout(self.tokens(tokens) + placed)
        if isinstance(self.encoder.layers[0], _SdpaLayer):
            for layer in self.encoder.layers:
                x = layer(x, documents)
            x = self.encoder.norm(x)
        else:
            x = self.encoder(x, self.future, is_causal=True)
        logits = functional.linear(x, self.tokens.weight)
        return logits if targets is None else functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def _state(ours: dict[str, np.ndarray], depth: int) -> dict[str, Any]:
    state = {"tokens.weight": ours["embed/tokens"], "positions.weight": ours["embed/positions"]}
    for theirs, kinds in (("weight", ("kernel", "scale")), ("bias", ("bias",))):
        for kind in kinds:
            if f"final_norm/{kind}" in ours:
                state[f"encoder.norm.{theirs}"] = ours[f"final_norm/{kind}"]
            stacked = {f"{name}.{theirs}": ours.get(f"blocks/{path}/{kind}") for path, name in MODULES.items()}
            if f"blocks/attn/q/{kind}" in ours:
                stacked[f"self_attn.in_proj_{theirs}"] = np.concatenate(
                    [ours[f"blocks/attn/{n}/{kind}"] for n in "qkv"], -1
                )
            state |= {
                f"encoder.layers.{i}.{name}": x[i].T
                for name, x in stacked.items()
                if x is not None
                for i in range(depth)
            }
    return {name: torch.tensor(x) for name, x in state.items()}


def _packing(segments: Any, flex: bool) -> tuple[Any, Any]:
    """Each token's place in its document, and what it may attend to. Made once, outside the timed step."""
    rows, length = segments.shape
    visible = (segments[:, :, None] == segments[:, None]).tril()
    positions = visible.sum(-1) - 1
    if not flex:
        return positions, visible[:, None]

    def sees(row: Any, head: Any, query: Any, key: Any) -> Any:
        return (query >= key) & (segments[row, query] == segments[row, key])

    return positions, create_block_mask(sees, rows, None, length, length, device=segments.device)


def train(shape: str, folder: str, compiled: bool, flex: bool = False) -> Workload:
    if flex and not torch.cuda.is_available():
        raise UserError("FlexAttention has no backward pass on a CPU.")
    torch.set_num_threads(usable_cores())
    recipe, start = shapes.shape_recipe(shape), dict(np.load(Path(folder, "start.npz")))
    config, settings = recipe.model, recipe.optimizer
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = LanguageModel(config).to(device)
    model.load_state_dict(_state(start, config.num_layers))
    tokens, targets = (torch.tensor(start[name], device=device) for name in ("tokens", "targets"))
    packing = _packing(torch.tensor(start["segment_ids"], device=device), flex) if "segment_ids" in start else ()
    groups = [
        {
            "params": [p for p in model.parameters() if (p.ndim >= 2) == decays],
            "weight_decay": settings.weight_decay * decays,
        }
        for decays in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, settings.learning_rate, (settings.beta1, settings.beta2), fused=True)
    timed = torch.compile(model) if compiled else model

    def step(module: Any = timed) -> Any:
        with torch.autocast(device, torch.bfloat16, enabled=config.dtype == "bfloat16"):
            loss = module(tokens, targets, *packing)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), settings.clip, foreach=True)
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)
        return loss.detach()

    model.train(not config.dropout)  # the losses are compared without dropout
    losses = [float(step(model if config.dropout else timed)) for _ in range(shapes.CHECKED_STEPS)]
    model.train()
    float(step())
    return Workload(repeated(step, float), losses)


def classify(folder: str, trim: bool) -> Workload:
    """The step of transformers' Trainer, without its bookkeeping. `trim` pads each batch only to its longest text."""
    import transformers

    torch.set_num_threads(usable_cores())
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(Path(folder, "model")).to(device)
    batches = []
    for batch in unflatten(np.load(Path(folder, "batches.npz"))).values():
        rows, width = batch["mask"].any(1), batch["mask"].sum(1).max() if trim else None
        inputs = {"input_ids": batch["tokens"][rows, :width], "attention_mask": batch["mask"][rows, :width]}
        inputs["labels"] = batch["labels"][rows]
        batches.append({name: torch.tensor(x, dtype=torch.long, device=device) for name, x in inputs.items()})
    logits = model.eval()(**batches[0]).logits[:2].tolist()
    optimizer = torch.optim.AdamW(model.train().parameters(), 1e-4, fused=True)

    def steps() -> float:
        for batch in batches:
            with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
                loss = model(**batch).loss
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            model.zero_grad()
        return loss.item()

    return Workload(repeated(steps), logits)
