"""What a run costs: FLOPs, memory, and the chips' published limits."""

import contextlib
import math
import re
from collections.abc import Iterator

import jax
import psutil

from train.devices.layout import Layout, batch_ways
from train.terminal import size
from transformer.config import Config
from transformer.devices import Chip, chip_of_mesh
from transformer.errors import UserError
from transformer.functional.head_loss import chunk_tokens
from transformer.kernels.choice import Needs, choose_backend
from transformer.plan import encoder_of, plan_of
from transformer.sublayers.latent_attention import LatentAttention
from transformer.trees import flatten
from transformer.weights.layers import without_group
from transformer.weights.spec import active_size, is_matrix, model_spec

# Dense bfloat16 TFLOP/s for one JAX device, by a part of its device_kind. The first match counts.
PEAK_TFLOPS = {
    "h100 pcie": 756, "h100 nvl": 835, "h100": 989, "h200 nvl": 835, "h200": 989, "gb200": 2500, "b200": 2250,
    "a100": 312,
    "tpu v4 lite": 138, "tpu v4": 275, "tpu v5 lite": 197, "tpu v5e": 197, "tpu v5p": 459, "tpu v5": 459,
    "tpu v6 lite": 918, "tpu v6e": 918,
    "tpu7x": 2307 / 2,  # a chip is two devices
}  # fmt: skip
MEMORY_ADVICE = (
    "Lower --batch-size or raise --micro-batches; set --model.remat full, --model.attention blockwise or "
    "--model.dtype bfloat16; or spread the weights with --mesh.fsdp."
)


def flops_per_token(config: Config, length: int, source_length: int | None = None) -> int:
    """Forward and backward: 6 per weight that a token meets, plus 12 L H K T for attention (PaLM's formula).

    An encoder-decoder's tokens are its targets'. Each bears its share of the work on a row's `source_length` others.
    """
    in_products = on_source = 0
    for path, weight in flatten(model_spec(config)).items():
        if not is_matrix(weight) or path.startswith(("embed/", "relative/", "encoder/")):
            continue
        if without_group(path).startswith(("blocks/cross/k/", "blocks/cross/v/")):
            on_source += math.prod(weight.shape)
        else:
            in_products += active_size(path, weight, config)
    if config.has_head and config.tie_embeddings:
        in_products += (config.vocab_size or 0) * config.d_model
    source_length = source_length or length
    in_attention = sum(_attention_products(layer, length, source_length) for layer in plan_of(config).layers)
    per_source_token = 6 * on_source
    if config.encoder_layers:
        per_source_token += flops_per_token(encoder_of(config), source_length)
    own = 6 * in_products + 12 * in_attention
    return own + per_source_token * source_length // length


def _attention_products(layer: Config, length: int, source_length: int) -> int:
    """H K T for one layer. A recurrent one's cost does not grow with the length, and counts by its weights alone."""
    span = min(length, layer.window) if isinstance(layer.window, int) else length
    keys = span * _attends(layer) + source_length * layer.has_source
    return layer.num_heads * (layer.head_size + _value_size(layer)) * keys // 2


def _attends(layer: Config) -> bool:
    return layer.attention_part is None or layer.attention_part.state is None


def _value_size(layer: Config) -> int:
    part = layer.attention_part
    return part.head_sizes(layer)[-1] if isinstance(part, LatentAttention) else layer.head_size


def peak_flops(device_kind: str) -> float | None:
    """None for an unknown kind, and for a part of a card. An RTX A1000 is no A100, so whole words must match."""
    kind = device_kind.lower().replace("gh200", "h200")
    if re.search(r"\bmig\b", kind):
        return None
    return next((peak * 1e12 for name, peak in PEAK_TFLOPS.items() if re.search(rf"\b{name}\b", kind)), None)


def training_backend(config: Config, length: int, chip: Chip) -> tuple[str, str]:
    rate = config.dropout if config.attention_dropout is None else config.attention_dropout
    reasons = {}
    kinds = plan_of(config).kinds  # layers may take different ones
    for layer in [layer for layer in kinds if _attends(layer)] or kinds:
        has_sinks = layer.attention_part is not None and "sinks" in layer.attention_part.weights(layer)
        needs = Needs(chip, length, (layer.head_size, _value_size(layer)), dropout=rate > 0, sinks=has_sinks)
        backend, reason = choose_backend(layer, needs)
        reasons[backend] = reason
    return " and ".join(reasons), "; ".join(reasons.values())


def activation_bytes(
    config: Config, length: int, layout: Layout, backend: str, source_length: int | None = None
) -> int:
    """A rough count of what the backward pass keeps."""
    mesh, source_length = layout.mesh.shape, source_length or length
    rows, splits = layout.rows.shape[1] // batch_ways(layout.mesh), mesh.get("sequence", 1)
    row = _row_bytes(config, length, source_length, layout, backend)
    if config.encoder_layers:
        row += _row_bytes(encoder_of(config), source_length, 0, layout, backend)
    vocab = max(1, (config.vocab_size or 0) // mesh["tensor"])
    logits = 8 * vocab * min(rows * length // splits, chunk_tokens(chip_of_mesh(layout.mesh), rows, vocab))
    return int(rows * row / splits + logits)


def _row_bytes(config: Config, length: int, source_length: int, layout: Layout, backend: str) -> float:
    """What one stack of layers keeps of one row, and the most that one layer needs while it is computed again."""
    sizes = [_token_bytes(layer, length, source_length, layout, backend) for layer in plan_of(config).layers]
    return length * (sum(kept for kept, _ in sizes) + max(whole for _, whole in sizes))


def _token_bytes(config: Config, length: int, source_length: int, layout: Layout, backend: str) -> tuple[float, float]:
    """What one layer keeps of one token, and what it would keep with no remat."""
    mesh, item = layout.mesh.shape, 2 if config.dtype == "bfloat16" else 4
    units = (1 + config.gated) * config.ff_size
    if config.num_experts:  # a device makes room for all the tokens of those that share the experts with it
        units = (units + 2 * config.d_model) * config.experts_per_token * mesh.get("expert", 1)
    products = ((config.num_heads + config.kv_heads) * 2 * config.head_size + units) / mesh["tensor"]
    scores = 8 * config.num_heads * length / mesh["tensor"] * ("plain" in backend and _attends(config))
    streams = 4 * config.d_model
    if config.has_source:  # cross-attention is always plain
        heads = config.num_heads + config.kv_heads * source_length / length
        products += 2 * heads * config.head_size / mesh["tensor"]
        scores += 8 * config.num_heads * source_length / mesh["tensor"]
        streams += 2 * config.d_model
    whole = item * (streams + 1.5 * products) + scores
    kept = {
        "none": whole,
        "dots": item * (2 * config.d_model + products),
        "attention": 2 * item * config.d_model,
        "full": item * config.d_model,
    }
    return kept[config.remat], whole


def device_memory(mesh: jax.sharding.Mesh) -> int | None:
    """The bytes that one device may use. CPU devices share the host's."""
    device = mesh.local_devices[0]
    if device.platform == "cpu":
        return psutil.virtual_memory().total // len(mesh.local_devices)
    return (device.memory_stats() or {}).get("bytes_limit")


@contextlib.contextmanager
def advice_if_out_of_memory() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, MemoryError) as error:
        if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error):
            raise UserError(f"Out of memory. {MEMORY_ADVICE}") from error
        raise


def require_fit(what: str, needed: int, mesh: jax.sharding.Mesh) -> None:
    """Refuse before allocating: a host that runs out of memory kills the process without a word."""
    if (limit := device_memory(mesh)) is not None and needed > limit:
        raise UserError(
            f"Out of memory: {what} needs {size(needed)} on each device, which has {size(limit)}. {MEMORY_ADVICE} "
            "`transformer plan` shows the sizes."
        )
