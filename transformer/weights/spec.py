"""One tree of Weight for each Config. Initialisation, counts, shardings and checks all follow from it."""

import math

import jax

from transformer.config import TASK_HEADS, Config, pooling_of
from transformer.errors import UserError
from transformer.parts import Spec, Weight
from transformer.plan import encoder_of
from transformer.trees import flatten


def norm_spec(config: Config) -> Spec:
    spec = {"scale": Weight((config.d_model,), ("embed",), "ones")}
    if config.norm == "layer" and config.bias:
        spec["bias"] = Weight((config.d_model,), ("embed",), "zeros")
    return spec


def _linear_spec(shape: tuple[int, int], axes: tuple[str, str | None], bias: bool) -> Spec:
    spec = {"kernel": Weight(shape, axes, "residual" if axes[1] == "embed" else "normal")}
    return spec | {"bias": Weight(shape[1:], axes[1:], "zeros")} if bias else spec


def attention_spec(config: Config) -> Spec:
    d, size = config.d_model, config.head_size
    bias = config.bias if config.qkv_bias is None else config.qkv_bias
    heads = {"q": config.num_heads, "k": config.kv_heads, "v": config.kv_heads}
    spec = {name: _linear_spec((d, n * size), ("embed", "heads"), bias) for name, n in heads.items()}
    spec["out"] = _linear_spec((config.num_heads * size, d), ("heads", "embed"), config.bias)
    if config.qk_norm:
        spec |= {name: {"scale": Weight((size,), (None,), "ones")} for name in ("q_norm", "k_norm")}
    return spec


def feed_forward_spec(config: Config) -> Spec:
    if config.num_experts:
        raise UserError(
            f"FEED_FORWARD is a dense network, and this Config has num_experts={config.num_experts}. "
            "Use tj.EXPERTS, or config.replace(num_experts=0)."
        )
    d, f = config.d_model, config.ff_size
    bias = config.bias if config.mlp_bias is None else config.mlp_bias
    names = ("up", "gate") if config.gated else ("up",)
    spec = {name: _linear_spec((d, f), ("embed", "mlp"), bias) for name in names}
    return spec | {"down": _linear_spec((f, d), ("mlp", "embed"), bias)}


def experts_spec(config: Config) -> Spec:
    if not config.num_experts:
        raise UserError("EXPERTS needs a Config with num_experts. For a dense network, use tj.FEED_FORWARD.")
    count, d, f = config.num_experts, config.d_model, config.ff_size
    names = ("up", "gate") if config.gated else ("up",)
    experts = {name: Weight((count, d, f), ("experts", "embed", "mlp")) for name in names}
    experts["down"] = Weight((count, f, d), ("experts", "mlp", "embed"), "residual")
    return {"router": Weight((d, count), ("embed", None)), "experts": experts}


def block_spec(config: Config) -> Spec:
    attention, mlp = config.attention_part, config.feed_forward_part
    our_mlp = experts_spec if config.num_experts else feed_forward_spec
    spec = {
        "attn_norm": norm_spec(config),
        "attn": attention.weights(config) if attention else attention_spec(config),
        "mlp_norm": norm_spec(config),
        "mlp": mlp.weights(config) if mlp else our_mlp(config),
    }
    if config.has_source:
        spec |= {"cross_norm": norm_spec(config), "cross": attention_spec(config)}
    if config.norm_position == "both":
        spec |= {name.replace("_norm", "_out_norm"): norm_spec(config) for name in spec if name.endswith("_norm")}
    for path, leaf in flatten(spec).items():
        if not isinstance(leaf, Weight):
            raise UserError(f"A part's weights must be a dict of Weight, but {path} is a {type(leaf).__name__}.")
    return {name: entry for name, entry in spec.items() if entry}


def stack_spec(config: Config) -> Spec:
    def stacked(weight: Weight) -> Weight:
        # Unnamed weights still shard, along their first axis of the model's width.
        first = weight.shape.index(config.d_model) if config.d_model in weight.shape else None
        axes = weight.axes or tuple("embed" if i == first else None for i in range(len(weight.shape)))
        return Weight((config.num_layers, *weight.shape), ("layers", *axes), weight.init)

    spec = {"blocks": jax.tree.map(stacked, block_spec(config))}
    if config.final_norm:
        spec["final_norm"] = norm_spec(config)
    if config.relative_buckets:
        spec["relative"] = {"table": Weight((config.relative_buckets, config.num_heads), (None, None))}
    return spec


def embed_spec(config: Config) -> Spec:
    spec: Spec = {}
    if config.vocab_size:
        spec["tokens"] = Weight((config.vocab_size, config.d_model), ("vocab", "embed"))
    if config.positions == "learned":
        spec["positions"] = Weight((config.max_len, config.d_model), (None, "embed"))
    if config.num_token_types:
        spec["types"] = Weight((config.num_token_types, config.d_model), (None, "embed"))
    if config.embed_norm:
        spec["norm"] = norm_spec(config)
    return spec


def _token_head_spec(config: Config) -> Spec:
    return {} if config.tie_embeddings else {"tokens": embed_spec(config)["tokens"]}


def _biased_head_spec(config: Config) -> Spec:
    return _token_head_spec(config) | {"bias": Weight((config.vocab_size or 0,), ("vocab",), "zeros")}


def _masked_token_head_spec(config: Config) -> Spec:
    return _biased_head_spec(config) | {
        "transform": _linear_spec((config.d_model, config.d_model), ("embed", None), config.bias),
        "norm": norm_spec(config),
    }


def _task_head_spec(config: Config) -> Spec:
    outputs = 2 if config.head == "span" else len(config.labels)
    has_bias = pooling_of(config) != "last"  # no decoder family's classifier has one
    spec = {"out": _linear_spec((config.d_model, outputs), ("embed", None), has_bias)}
    if config.head_layer == "none":
        return spec
    spec["transform"] = _linear_spec((config.d_model, config.d_model), ("embed", None), config.bias)
    if config.head_layer == "norm":
        spec["norm"] = norm_spec(config)
    return spec


HEAD_SPECS = {"linear": _token_head_spec, "biased": _biased_head_spec, "mlm": _masked_token_head_spec}
HEAD_SPECS |= dict.fromkeys(TASK_HEADS, _task_head_spec)


def model_spec(config: Config) -> Spec:
    head = HEAD_SPECS[config.head](config) if config.has_head or config.has_task_head else {}
    spec = {"embed": embed_spec(config), **stack_spec(config), "head": head}
    if config.encoder_layers:
        spec["encoder"] = model_spec(encoder_of(config).replace(vocab_size=None))  # it shares the token table
    return {name: entry for name, entry in spec.items() if entry}


def is_stacked(weight: Weight) -> bool:
    return weight.axes is not None and weight.axes[:1] == ("layers",)


def is_by_expert(weight: Weight) -> bool:
    return "experts" in (weight.axes or ())


def active_size(weight: Weight, config: Config) -> int:
    """How many of its numbers one token meets."""
    size = math.prod(weight.shape)
    if config.num_experts and is_by_expert(weight):
        return size // config.num_experts * config.experts_per_token
    return size


def count_params(config: Config) -> int:
    """How many numbers the model holds. Tied weights count once."""
    return count_spec(model_spec(config))


def count_spec(spec: Spec) -> int:
    return sum(math.prod(weight.shape) for weight in jax.tree.leaves(spec))
