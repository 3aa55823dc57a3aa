"""Config: everything that tells one model from another. Frozen, hashable and validated."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from transformer.docstrings import lists_settings
from transformer.errors import UserError, suggest
from transformer.foreign_names import MODEL
from transformer.part_records import Code, Parts, find_part, own_settings, recorded_name
from transformer.parts import Part
from transformer.settings import ByLayer, Settings, check_settings, replaced, setting, settings_of
from transformer.unknown_names import UnknownNameError, advise

# How a model is computed, as opposed to what it computes. No part of a checkpoint's identity.
EXECUTION = ("dtype", "scan", "remat", "attention")
PARTS = {"attn": "attention_part", "mlp": "feed_forward_part"}  # for each sublayer, the field that replaces it
CODE = (*PARTS.values(), "score_mod")
CODE_SETTINGS = {name: f"{name}_settings" for name in CODE}  # where a record holds their own settings
LLAMA3 = ("rope_low_freq_factor", "rope_high_freq_factor")
ROTARY = ("rope_theta", "rope_scaling", "rope_factor", *LLAMA3, "rope_original_len")
ROUTING = ("experts_per_token", "normalize_gates", "balance_weight")
SEQUENCE_HEADS = ("classifier", "multilabel", "regression")  # one row of logits for a whole text
TASK_HEADS = (*SEQUENCE_HEADS, "tagger", "span")  # their logits are over labels, and not over the vocabulary
TASK_METHODS = dict.fromkeys(SEQUENCE_HEADS, "classify") | {"tagger": "tag", "span": "answer"}  # of Model
TASK_FIELDS = ("labels", "head_pooling", "head_layer", "head_dropout", "target_mean", "target_std")
SCAN_ABOVE = 8  # layers; a loop steps faster, but its compile time grows with depth


@lists_settings
@dataclass(frozen=True, kw_only=True, repr=False)
class Config(Settings):
    """The architecture of a model: a causal decoder, a bidirectional encoder, or an encoder-decoder.

    The defaults give a small GPT-2. A Config is frozen and hashable, so it can be a static argument of `jit`, and
    `replace` makes a changed copy. A setting that may differ by layer also takes a tuple, which repeats over the
    layers. Besides the settings below, `attention_part` and `feed_forward_part` take a `Part` that replaces that
    sublayer, and `score_mod` takes a function of (scores, head, query_position, key_position) that changes the
    attention scores.

    Example:
        >>> import transformer as tj
        >>> llama = tj.Config(
        ...     vocab_size=32000, d_model=512, num_layers=8, num_heads=8, num_kv_heads=2,  # grouped-query attention
        ...     norm="rms", positions="rotary", activation="silu", gated=True, bias=False,  # RMSNorm, RoPE and SwiGLU
        ... )
        >>> llama.replace(window=(256, None)).layer(0).window  # every other layer has a sliding window
        256
    """

    vocab_size: int | None = setting(
        None,
        "the vocabulary size; none: the tokenizer's. With no tokenizer, the model has no embedding table or head",
        1,
        2**26,
    )
    max_len: int = setting(128, "the context length in tokens; in a fine-tune, the training length", 1, 2**24)
    d_model: int = setting(128, "the hidden size, which is the width of the residual stream", 1, 2**18)
    num_layers: int = setting(4, "the number of layers, not counting an encoder's", 1, 4096)
    encoder_layers: int = setting(0, "the number of encoder layers; above 0 makes an encoder-decoder model", 0, 4096)
    cross_attention: bool = setting(False, "add cross-attention to vectors that you encode yourself")
    start_token: int | None = setting(
        None, "the token id that an encoder-decoder model's decoder begins with", 0, 2**26
    )
    num_heads: int | ByLayer = setting(4, "the number of attention heads", 1, 4096)
    num_kv_heads: int | ByLayer | None = setting(
        None, "the number of key/value heads, for grouped-query attention (GQA); none: num_heads", 1, 4096
    )
    head_dim: int | ByLayer | None = setting(None, "the size of each head; none: d_model / num_heads", 1, 2**18)
    d_ff: int | ByLayer | None = setting(None, "the width of the feed-forward network; none: 4 * d_model", 1, 2**20)
    causal: bool = setting(True, "true makes a causal decoder, and false a bidirectional encoder")
    window: int | tuple[int | None, ...] | None = setting(
        None, "the size of the sliding attention window, in tokens; none: full attention", 1, 2**24
    )

    norm: Literal["layer", "rms"] = setting("layer", "LayerNorm or RMSNorm")
    norm_position: Literal["pre", "post", "both", "output"] = setting(
        "pre", "pre-norm, post-norm, a norm on both the input and the output of each sublayer, or on its output only"
    )
    first_norm: bool = setting(True, "whether the first layer's attention has a norm before it")
    norm_eps: float = setting(1e-5, "the epsilon that the norms add to the variance", 1e-30, 1)
    final_norm: bool = setting(True, "apply a norm after the last layer")
    embed_norm: bool = setting(False, "apply a norm after the embeddings")
    qk_norm: bool | ByLayer = setting(False, "apply RMSNorm to each head's queries and keys (QK norm)")
    attention_scale: float | ByLayer | None = setting(
        None, "the factor on the attention scores; none: 1 / sqrt(head_dim)", 1e-9, 1e3
    )
    attention_cap: float | ByLayer | None = setting(
        None, "soft-cap the attention scores, as cap * tanh(scores / cap)", 1e-3, 1e6
    )
    activation: Literal["gelu", "gelu_tanh", "relu", "relu2", "silu"] | ByLayer = setting(
        "gelu", "the feed-forward network's activation; gelu is the exact one, and relu2 is squared ReLU"
    )
    gated: bool | ByLayer = setting(
        False, "gate the feed-forward network; with silu this is SwiGLU, and with gelu GeGLU"
    )
    bias: bool = setting(True, "use biases in linear layers and LayerNorm")
    qkv_bias: bool | None = setting(None, "use biases in the query, key and value projections; none: as bias")
    mlp_bias: bool | None = setting(None, "use biases in the feed-forward network; none: as bias")

    num_experts: int | ByLayer = setting(
        0, "the number of experts, each d_ff wide, for a mixture of experts (MoE); 0 is a dense network", 0, 4096
    )
    experts_per_token: int | ByLayer = setting(2, "the number of experts that each token is routed to", 1, 4096)
    normalize_gates: bool = setting(True, "scale the weights of a token's experts to sum to 1")
    balance_weight: float = setting(0.01, "the weight of the experts' load-balancing loss", 0, 1e3)

    positions: Literal["learned", "sinusoidal", "rotary", "none"] | ByLayer = setting(
        "learned", "the position encoding; rotary is RoPE"
    )
    relative_buckets: int = setting(0, "the number of buckets of T5's relative position bias; 0 turns it off", 0, 2**12)
    relative_distance: int = setting(128, "the distance beyond which all relative positions share one bucket", 2, 2**16)
    rope_theta: float | tuple[float, ...] = setting(10_000.0, "the base frequency of RoPE", 1, 1e12)
    rope_scaling: Literal["none", "linear", "llama3", "yarn"] | ByLayer = setting(
        "none", "the RoPE scaling method, for a longer context"
    )
    rope_factor: float | ByLayer = setting(1.0, "the factor by which RoPE scaling extends the context", 1e-3, 1e6)
    rope_low_freq_factor: float | ByLayer = setting(1.0, "the low_freq_factor of llama3 RoPE scaling", 1e-3, 1e6)
    rope_high_freq_factor: float | ByLayer = setting(4.0, "the high_freq_factor of llama3 RoPE scaling", 1e-3, 1e6)
    rope_original_len: int | ByLayer = setting(8192, "the context length before llama3 or yarn RoPE scaling", 1, 2**24)
    num_token_types: int = setting(0, "the number of token types, as for BERT's sentence pairs", 0, 2**16)
    head: Literal["linear", "biased", "mlm", "none", "classifier", "multilabel", "regression", "tagger", "span"] = (
        setting(
            "linear",
            "the output head; linear and biased predict tokens, mlm is BERT's, and classifier and so on are for tasks",
        )
    )
    labels: tuple[str, ...] = setting(
        (), "the names of a task head's outputs, in order; a flag separates them by commas"
    )
    head_pooling: Literal["first", "mean", "last"] | None = setting(
        None, "which tokens a classifier reads; none: a decoder's last, or an encoder's first"
    )
    head_layer: Literal["none", "tanh", "relu", "norm"] = setting(
        "none", "add a dense layer to a task head, followed by tanh, relu, or the model's activation and a norm"
    )
    target_mean: float = setting(
        0.0, "the mean of a regression's targets, which is added to the output; training sets it", -1e30, 1e30
    )
    target_std: float = setting(
        1.0, "the standard deviation of a regression's targets, which scales the output; training sets it", 1e-30, 1e30
    )
    tie_embeddings: bool = setting(True, "share the token embeddings with the output head")
    embed_scale: float = setting(1.0, "the factor on the input embeddings", 1e-6, 1e6)
    logit_scale: float = setting(1.0, "the factor on the output head's input", 1e-6, 1e6)
    logit_cap: float | None = setting(None, "soft-cap the logits, as cap * tanh(logits / cap)", 1e-3, 1e6)

    dropout: float = setting(0.0, "the dropout rate on the embeddings and on each sublayer's output", 0, 0.999)
    attention_dropout: float | None = setting(None, "the dropout rate on attention weights; none: as dropout", 0, 0.999)
    mlp_dropout: float | None = setting(
        None, "the dropout rate inside the feed-forward network; none: as dropout", 0, 0.999
    )
    head_dropout: float | None = setting(
        None, "the dropout rate before a task head's last layer; none: as dropout", 0, 0.999
    )
    init_std: float = setting(0.02, "the standard deviation of the initial weights", 1e-12, 10)
    residual_init: Literal["scaled", "zeros"] = setting(
        "scaled", "initialise the output projections scaled by 1 / sqrt(2 * num_layers), or as zeros"
    )

    dtype: Literal["float32", "bfloat16"] = setting("float32", "the precision of the computation")
    scan: bool | None = setting(
        None, f"compile the layers as one jax.lax.scan; none: for more than {SCAN_ABOVE} layers"
    )
    remat: Literal["none", "dots", "attention", "full"] = setting(
        "none", "gradient checkpointing, which saves memory by recomputing; full saves the most"
    )
    attention: Literal["auto", "plain", "blockwise", "cudnn", "splash"] = setting(
        "auto", "the attention kernel; cudnn and splash are flash attention on GPUs and TPUs"
    )

    attention_part: Part | ByLayer | None = None
    feed_forward_part: Part | ByLayer | None = None
    score_mod: Callable[..., Any] | None = None

    @staticmethod
    def _check_arguments(values: Mapping[str, Any]) -> None:
        for name in values:
            if name not in Config.__dataclass_fields__:
                advice = advise(name, Config.__dataclass_fields__, MODEL, otherwise="help(Config) lists the fields.")
                raise UnknownNameError(f"Config has no field {name!r}. {advice}")

    def __post_init__(self) -> None:
        if isinstance(self.remat, bool):
            object.__setattr__(self, "remat", "full" if self.remat else "none")
        if not isinstance(self.dtype, str):  # jnp.bfloat16, or a NumPy dtype
            object.__setattr__(self, "dtype", getattr(self.dtype, "__name__", str(self.dtype)))
        check_settings(self)
        object.__setattr__(self, "labels", _label_names(self.labels))
        if self.has_task_head:
            _check_task_head(self)
        for name in PARTS.values():
            object.__setattr__(self, name, _checked_parts(name, getattr(self, name)))
        if by_layer(self):
            _check_layers(self)
        else:
            _check_layer(self)
        if self.relative_buckets and not 4 <= self.relative_buckets < 2 * self.relative_distance:
            raise UserError("relative_buckets must be 0, or from 4 to less than twice relative_distance.")
        if not self.first_norm and self.norm_position in ("post", "output"):
            raise UserError(
                f"first_norm=False leaves out a norm before attention, and norm_position={self.norm_position} has none."
            )
        if self.encoder_layers and self.num_token_types:
            raise UserError("An encoder-decoder model takes no token types. Set num_token_types to 0.")
        if self.start_token is not None and self.vocab_size is not None and self.start_token >= self.vocab_size:
            raise UserError(f"start_token={self.start_token} is not below vocab_size={self.vocab_size}.")
        if self.score_mod is not None and not callable(self.score_mod):
            raise UserError("score_mod must be a function of (scores, head, query_position, key_position).")

    @property
    def kv_heads(self) -> int:
        return self._single("num_kv_heads") or self._single("num_heads")

    @property
    def head_size(self) -> int:
        return self._single("head_dim") or self.d_model // self._single("num_heads")

    @property
    def ff_size(self) -> int:
        return self._single("d_ff") or 4 * self.d_model

    def _single(self, name: str) -> Any:
        value = getattr(self, name)
        if isinstance(value, tuple):
            raise UserError(f"The layers of this Config differ ({name}={value}). Use config.layer(index) for one.")
        return value

    def layer(self, index: int) -> "Config":
        """The Config of one layer, in which each tuple has become that layer's value."""
        if not -self.num_layers <= index < self.num_layers:
            raise UserError(f"There is no layer {index}: the model has {self.num_layers} layers, counted from 0.")
        return self.replace(**layer_settings(self)[index])

    @property
    def has_head(self) -> bool:
        """Whether it has logits over the vocabulary."""
        return self.vocab_size is not None and self.head not in ("none", *TASK_HEADS)

    @property
    def has_task_head(self) -> bool:
        """Whether it has logits over labels, or over an answer's start and end."""
        return self.head in TASK_HEADS

    @property
    def has_source(self) -> bool:
        """Whether each block also attends to a source."""
        return self.cross_attention or self.encoder_layers > 0

    def replace(self, **changes: Any) -> "Config":
        """A copy with some fields changed."""
        return replaced(self, changes)

    def __repr__(self) -> str:
        changed = (f.name for f in dataclasses.fields(self) if getattr(self, f.name) != f.default)
        return f"Config({', '.join(f'{name}={getattr(self, name)!r}' for name in changed)})"


def by_layer(config: Config) -> dict[str, tuple[Any, ...]]:
    """The settings that differ by layer."""
    return {name: value for name, value in vars(config).items() if isinstance(value, tuple) and name != "labels"}


def layer_settings(config: Config) -> list[dict[str, Any]]:
    """For each layer, its value of each of those."""
    patterns = by_layer(config).items()
    return [{name: values[index % len(values)] for name, values in patterns} for index in range(config.num_layers)]


def distinct_layers(config: Config) -> list[Config]:
    """The Configs of the layers that differ from each other, an encoder's included."""
    patterns = by_layer(config)
    if not patterns:
        return [config]
    depth = max(config.num_layers, config.encoder_layers)
    kinds = dict.fromkeys(tuple(values[index % len(values)] for values in patterns.values()) for index in range(depth))
    return [config.replace(**dict(zip(patterns, kind, strict=True))) for kind in kinds]


def own_part(layer: Config, sublayer: str) -> Part | None:
    """The part that one layer's Config names for "attn", "cross" or "mlp"."""
    return getattr(layer, PARTS[sublayer]) if sublayer in PARTS else None


def parts_of(config: Config) -> list[Part]:
    """The parts that any of the layers names."""
    parts = (own_part(layer, sublayer) for layer in distinct_layers(config) for sublayer in PARTS)
    return list(dict.fromkeys(part for part in parts if part is not None))


def has_rope(config: Config) -> bool:
    return any(layer.positions == "rotary" for layer in distinct_layers(config))


def has_state(config: Config) -> bool:
    """Whether any layer is recurrent."""
    return any(part.state is not None for part in parts_of(config))


def _checked_parts(name: str, given: Any) -> Any:
    parts = tuple(given) if isinstance(given, list | tuple) else (given,)
    if not parts or not all(isinstance(part, Part | None) for part in parts):
        raise UserError(f"{name} must be a Part(name, weights, apply), or a tuple of them, got {given!r}.")
    return parts if any(part != parts[0] for part in parts) else parts[0]


def _check_layers(config: Config) -> None:
    """What the model has only once cannot follow a setting that differs by layer."""
    differing = by_layer(config)
    if not set(differing.get("positions", ())) <= {"rotary", "none"}:
        raise UserError(f"In a tuple of positions, only rotary and none are allowed. Got {config.positions}.")
    shared = {
        "relative_buckets": ["num_heads"] if config.relative_buckets else [],
        "cross-attention": ["num_heads", "num_kv_heads", "head_dim", "qk_norm"] if config.has_source else [],
        "a head that uses it": ["activation"] if config.head == "mlm" or config.head_layer == "norm" else [],
    }
    for reason, names in shared.items():
        for name in differing.keys() & names:
            raise UserError(f"{name} cannot differ by layer in a model with {reason}.")
    distinct_layers(config)  # each checks itself


def _check_layer(config: Config) -> None:
    if config.num_experts:
        _check_experts(config)
    if config.head_dim is None and config.d_model % config.num_heads:
        raise UserError(
            f"d_model={config.d_model} is not divisible by num_heads={config.num_heads}. "
            "Change one of them, or set head_dim."
        )
    if config.num_heads % config.kv_heads:
        raise UserError(f"num_heads={config.num_heads} must be a multiple of num_kv_heads={config.kv_heads}.")
    if config.positions == "rotary" and config.head_size % 2:
        raise UserError(f"RoPE needs an even head size, got {config.head_size}. Set head_dim.")
    if config.rope_scaling == "none" and config.rope_factor != 1:
        raise UserError("rope_factor has no effect unless rope_scaling is linear, llama3 or yarn.")
    if config.rope_low_freq_factor >= config.rope_high_freq_factor:
        raise UserError("rope_low_freq_factor must be less than rope_high_freq_factor.")


def _label_names(labels: Any) -> tuple[str, ...]:
    if isinstance(labels, str):  # as a flag gives them
        labels = [name.strip() for name in labels.split(",")]
    if not isinstance(labels, list | tuple) or not all(isinstance(name, str) for name in labels):
        raise UserError(f"labels must be a list of names, got {labels!r:.80}.")
    return tuple(map(str, labels))


def _check_task_head(config: Config) -> None:
    if config.head == "regression" and config.target_mean and pooling_of(config) == "last":
        raise UserError("A head that reads the last token has no bias, so its target_mean must be 0.")
    if config.encoder_layers:
        raise UserError(f"An encoder-decoder model cannot have a {config.head} head. Use an encoder or a decoder.")
    if config.head == "span":
        if config.labels:
            raise UserError("A span head gives an answer's start and end, so it takes no labels.")
        return
    least = 2 if config.head in ("classifier", "tagger") else 1
    if len(config.labels) < least:
        raise UserError(f"A {config.head} head needs {least} or more names in labels, got {list(config.labels)}.")


def _check_experts(config: Config) -> None:
    if config.experts_per_token > config.num_experts:
        raise UserError(f"experts_per_token={config.experts_per_token} is more than num_experts={config.num_experts}.")
    if config.mlp_bias and config.feed_forward_part is None:
        raise UserError("Experts have no biases. Leave out mlp_bias.")


def pooling_of(config: Config) -> str | None:
    """Which tokens a task head reads for a whole text. None if it has logits for each token."""
    if config.head not in SEQUENCE_HEADS:
        return None
    return config.head_pooling or ("last" if config.causal else "first")


def require_vocabulary_head(config: Config, what: str) -> None:
    if config.has_task_head:
        raise UserError(
            f"{what} needs logits over the vocabulary, and this model has a {config.head} head. "
            f"Use Model.{TASK_METHODS[config.head]}, or `transformer predict`."
        )


def uses_scan(config: Config) -> bool:
    return config.num_layers > SCAN_ABOVE if config.scan is None else config.scan


def idle_fields(config: Config) -> dict[str, str]:
    """The fields that cannot change this model, each with the reason."""
    first, *others = map(_idle_in_layer, distinct_layers(config))
    return {name: reason for name, reason in first.items() if all(name in other for other in others)}


def _idle_in_layer(config: Config) -> dict[str, str]:
    idle: dict[str, str] = {}
    if config.positions != "rotary":
        idle |= dict.fromkeys(ROTARY, f"positions is {config.positions}, not rotary")
    elif config.rope_scaling != "llama3":
        idle |= dict.fromkeys(LLAMA3, f"rope_scaling is {config.rope_scaling}, not llama3")
        if config.rope_scaling != "yarn":
            idle["rope_original_len"] = f"rope_scaling is {config.rope_scaling}, not llama3 or yarn"
    if config.positions == "rotary" and config.rope_factor == 1:
        idle["rope_scaling"] = "rope_factor is 1, so nothing is scaled"
    if config.head == "none":
        idle |= dict.fromkeys(("tie_embeddings", "logit_scale", "logit_cap"), "the model has no head")
    if config.has_task_head:
        idle |= dict.fromkeys(("tie_embeddings", "logit_scale", "logit_cap"), f"the model has a {config.head} head")
        if config.head != "regression":
            idle |= dict.fromkeys(("target_mean", "target_std"), f"the model has a {config.head} head")
        if config.head not in SEQUENCE_HEADS:
            idle["head_pooling"] = f"a {config.head} head reads each token"
    else:
        idle |= dict.fromkeys(TASK_FIELDS, "the model has no task head")
    if not config.num_experts:
        idle |= dict.fromkeys(ROUTING, "num_experts is 0")
    elif config.feed_forward_part is None:
        idle |= {"mlp_bias": "experts have no biases", "mlp_dropout": "experts have no dropout"}
    if not config.relative_buckets:
        idle["relative_distance"] = "relative_buckets is 0"
    if config.encoder_layers:
        idle["cross_attention"] = "a model with an encoder always has it"
    else:
        idle["start_token"] = "the model has no encoder"
    return idle


def to_record(config: Config) -> dict[str, Any]:
    """A model's identity as JSON values: no execution settings, and code by its name and settings."""
    record = {name: getattr(config, name) for name in settings_of(Config) if name not in EXECUTION}
    record |= {name: list(value) for name, value in record.items() if isinstance(value, tuple)}
    for name, code in code_of(config).items():
        if isinstance(code, tuple):
            record[name] = [part and recorded_name(part) for part in code]
            record[CODE_SETTINGS[name]] = [own_settings(part) for part in code]
        else:
            record[name], record[CODE_SETTINGS[name]] = recorded_name(code), own_settings(code)
    return record


def from_record(record: Mapping[str, Any], parts: Parts = ()) -> Config:
    """The inverse of `to_record`. Code is taken from `parts`, and is never imported by name."""
    values = {key: value for key, value in record.items() if key not in CODE and key not in CODE_SETTINGS.values()}
    for key in values:
        if key not in settings_of(Config):
            raise UserError(f"Unknown model setting {key!r}. {suggest(key, settings_of(Config))}")
    values.update(recorded_code(record, parts))
    defaults: dict[str, Any] = {name: field.default for name, field in settings_of(Config).items()}
    return Config(**(defaults | values))  # as a copy of all settings, even if some are newer than the record


def has_dropout(config: Config) -> bool:
    return any((config.dropout, config.attention_dropout, config.mlp_dropout, config.head_dropout))


def code_of(config: Config) -> dict[str, Any]:
    """The fields that hold code: a part or a function, or a tuple with a part or None for each layer."""
    return {name: getattr(config, name) for name in CODE if getattr(config, name) is not None}


def all_code(config: Config) -> list[Code]:
    """Each part and function in those fields."""
    fields = [code if isinstance(code, tuple) else (code,) for code in code_of(config).values()]
    return list(dict.fromkeys(code for field in fields for code in field if code is not None))


def recorded_code(record: Mapping[str, Any], parts: Parts) -> dict[str, Any]:
    """`code_of` for a record. What is not built in is found among `parts`."""
    parts = parts if isinstance(parts, Mapping) else list(parts)

    def find(key: str, name: Any, settings: Any) -> Any:
        if isinstance(name, list):
            return tuple(find(key, *layer) for layer in zip(name, settings, strict=True))
        return None if name is None else find_part(key, name, settings, parts)

    return {key: find(key, record[key], record.get(CODE_SETTINGS[key])) for key in CODE if key in record}
