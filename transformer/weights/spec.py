"""One tree of Weight for each Config. Initialisation, counts, shardings and checks all follow from it."""

import math
from collections.abc import Hashable

import jax

from transformer.config import PARTS, TASK_HEADS, Config, own_part, pooling_of
from transformer.errors import UserError
from transformer.parts import Spec, Weight
from transformer.plan import encoder_of, only_layer, plan_of
from transformer.trees import flatten
from transformer.weights.layers import GROUP, group_layers, group_name, without_group


def norm_spec(config: Config) -> Spec:
    """Describe the weights of the Config's norm: a [d_model] "scale", and for LayerNorm with biases a "bias".

    Example:
        >>> import transformer as tj
        >>> tj.ops.norm_weights(tj.Config(d_model=32))["scale"].shape
        (32,)
    """
    spec = {"scale": Weight((config.d_model,), ("embed",), "ones")}
    if config.norm == "layer" and config.bias:
        spec["bias"] = Weight((config.d_model,), ("embed",), "zeros")
    return spec


def linear_spec(shape: tuple[int, int], axes: tuple[str | None, str | None], bias: bool) -> Spec:
    """Describe the weights of a linear layer: a "kernel" of `shape` (inputs, outputs), and a "bias" if `bias` is true.

    `axes` names the two axes for sharding, as in `Weight`. If the second is "embed", the layer writes to the residual
    stream, and is initialised as the other output projections are.

    Example:
        >>> import transformer as tj
        >>> tj.ops.linear_weights((32, 128), ("embed", "mlp"), bias=True)["bias"].shape
        (128,)
    """
    spec = {"kernel": Weight(shape, axes, "residual" if axes[1] == "embed" else "normal")}
    return spec | {"bias": Weight(shape[1:], axes[1:], "zeros")} if bias else spec


def attention_spec(config: Config) -> Spec:
    d, size = config.d_model, config.head_size
    bias = config.bias if config.qkv_bias is None else config.qkv_bias
    heads = {"q": config.num_heads, "k": config.kv_heads, "v": config.kv_heads}
    spec = {name: linear_spec((d, n * size), ("embed", "heads"), bias) for name, n in heads.items()}
    spec["out"] = linear_spec((config.num_heads * size, d), ("heads", "embed"), config.bias)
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
    spec = {name: linear_spec((d, f), ("embed", "mlp"), bias) for name in names}
    return spec | {"down": linear_spec((f, d), ("mlp", "embed"), bias)}


def experts_spec(config: Config) -> Spec:
    if not config.num_experts:
        raise UserError("EXPERTS needs a Config with num_experts. For a dense network, use tj.FEED_FORWARD.")
    count, d, f = config.num_experts, config.d_model, config.ff_size
    names = ("up", "gate") if config.gated else ("up",)
    experts = {name: Weight((count, d, f), ("experts", "embed", "mlp")) for name in names}
    experts["down"] = Weight((count, f, d), ("experts", "mlp", "embed"), "residual")
    return {"router": Weight((d, count), ("embed", None)), "experts": experts}


def block_spec(config: Config) -> Spec:
    config = only_layer(config)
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
    for name in PARTS:
        if (part := own_part(config, name)) and part.owns_residual:
            del spec[f"{name}_norm"]
    if config.norm_position == "both":
        spec |= {name.replace("_norm", "_out_norm"): norm_spec(config) for name in spec if name.endswith("_norm")}
    for path, leaf in flatten(spec).items():
        if not isinstance(leaf, Weight):
            raise UserError(f"A part's weights must be a dict of Weight, but {path} is a {type(leaf).__name__}.")
    return {name: entry for name, entry in spec.items() if entry}


def _blocks_spec(config: Config) -> Spec:
    """One stack of all the layers, or if their weights differ, one for each group that is alike."""
    plan = plan_of(config)
    specs = {kind: block_spec(kind) for kind in plan.kinds}
    if len(specs) == 1:
        return _stacked(specs[plan.period[0]], plan.depth, config)
    signatures = {kind: _signature(spec, kind) for kind, spec in specs.items()}
    layers = plan.layers
    groups: dict[Hashable, list[int]] = {}
    for index, layer in enumerate(layers):
        groups.setdefault(signatures[layer], []).append(index)
    stacks = {group_name(group): _stacked(specs[layers[group[0]]], len(group), config) for group in groups.values()}
    return stacks if len(stacks) > 1 else stacks.popitem()[1]


def _signature(spec: Spec, layer: Config) -> Hashable:
    """Equal for layers that can share a stack. An init may be a new lambda each time, so its part stands for it."""
    return frozenset(
        (path, tuple(w.shape), tuple(w.axes or ()), own_part(layer, path.split("/")[0]) if callable(w.init) else w.init)
        for path, w in flatten(spec).items()
    )


def _stacked(spec: Spec, depth: int, config: Config) -> Spec:
    def stacked(weight: Weight) -> Weight:
        # Unnamed weights still shard, along their first axis of the model's width.
        first = weight.shape.index(config.d_model) if config.d_model in weight.shape else None
        axes = weight.axes or tuple("embed" if i == first else None for i in range(len(weight.shape)))
        return Weight((depth, *weight.shape), ("layers", *axes), weight.init)

    return jax.tree.map(stacked, spec)


def layers_at(path: str, config: Config) -> dict[int, Config]:
    """The number and the Config of each layer in the stacked weight at this path, in order."""
    layers = plan_of(encoder_of(config) if path.startswith("encoder/") else config).layers
    group = path.removeprefix("encoder/").split("/")[1]
    return {index: layers[index] for index in (group_layers(group) if GROUP.fullmatch(group) else range(len(layers)))}


def may_be_typed(path: str, config: Config) -> bool:
    """Whether each part that reads the stacked weight at this path can multiply by a TypedWeight."""
    sublayer = without_group(path).removeprefix("encoder/").split("/")[1]
    parts = (own_part(layer, sublayer) for layer in layers_at(path, config).values())
    return all(part is None or part.typed_weights for part in parts)


def stack_spec(config: Config) -> Spec:
    spec = {"blocks": _blocks_spec(config)}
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
        "transform": linear_spec((config.d_model, config.d_model), ("embed", None), config.bias),
        "norm": norm_spec(config),
    }


def _task_head_spec(config: Config) -> Spec:
    outputs = 2 if config.head == "span" else len(config.labels)
    has_bias = pooling_of(config) != "last"  # no decoder family's classifier has one
    spec = {"out": linear_spec((config.d_model, outputs), ("embed", None), has_bias)}
    if config.head_layer == "none":
        return spec
    spec["transform"] = linear_spec((config.d_model, config.d_model), ("embed", None), config.bias)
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


def is_matrix(weight: Weight) -> bool:
    stacked = is_stacked(weight)
    by_expert = "experts" in (weight.axes or ())[stacked : stacked + 1]  # so the experts' biases are no matrix
    return len(weight.shape) - stacked - by_expert >= 2


def is_table(weight: Weight) -> bool:
    """Whether it has a row for each token id."""
    return "vocab" in (weight.axes or ())


def active_size(path: str, weight: Weight, config: Config) -> int:
    """How many of its numbers one token meets in a matmul."""
    size = math.prod(weight.shape)
    if not is_stacked(weight):
        return size
    if is_table(weight):
        return 0
    each, layers = size // weight.shape[0], layers_at(path, config).values()
    is_routed = is_by_expert(weight)
    return sum(each // c.num_experts * c.experts_per_token if is_routed and c.num_experts else each for c in layers)


def count_params(config: Config) -> int:
    """Count a Config's parameters without allocating them. Tied weights count once.

    Example:
        >>> import transformer as tj
        >>> tj.count_params(tj.Config(vocab_size=50257, max_len=1024, d_model=768, num_layers=12, num_heads=12))
        124439808
    """
    return count_spec(model_spec(config))


def count_spec(spec: Spec) -> int:
    return sum(math.prod(weight.shape) for weight in jax.tree.leaves(spec))
