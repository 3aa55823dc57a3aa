"""Config: everything that tells one model from another. Frozen, hashable and validated."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from transformer.errors import UserError, suggest
from transformer.part_records import Code, Parts, find_part, name_of, own_settings
from transformer.parts import Part
from transformer.settings import Settings, check_settings, replaced, setting, settings_of

# How a model is computed, as opposed to what it computes. No part of a checkpoint's identity.
EXECUTION = ("dtype", "scan", "remat", "attention")
CODE = ("attention_part", "feed_forward_part", "score_mod")
CODE_SETTINGS = {name: f"{name}_settings" for name in CODE}  # where a record holds their own settings
LLAMA3 = ("rope_low_freq_factor", "rope_high_freq_factor")
ROTARY = ("rope_theta", "rope_scaling", "rope_factor", *LLAMA3, "rope_original_len")
ROUTING = ("experts_per_token", "normalize_gates", "balance_weight")
SEQUENCE_HEADS = ("classifier", "multilabel", "regression")  # one row of logits for a whole text
TASK_HEADS = (*SEQUENCE_HEADS, "tagger", "span")  # their logits are over labels, and not over the vocabulary
TASK_METHODS = dict.fromkeys(SEQUENCE_HEADS, "classify") | {"tagger": "tag", "span": "answer"}  # of Model
TASK_FIELDS = ("labels", "head_pooling", "head_layer", "head_dropout", "target_mean", "target_std")
SCAN_ABOVE = 8  # layers; a loop steps faster, but its compile time grows with depth


@dataclass(frozen=True, kw_only=True, repr=False)
class Config(Settings):
    """A causal decoder, a bidirectional encoder, or the two together. docs/library.md lists the fields."""

    vocab_size: int | None = setting(None, "rows of the token table; none: no table or head", 1, 2**26)
    max_len: int = setting(128, "context length", 1, 2**24)
    d_model: int = setting(128, "width of the residual stream", 1, 2**18)
    num_layers: int = setting(4, "blocks; with an encoder, the decoder's", 1, 4096)
    encoder_layers: int = setting(0, "blocks of an encoder, which reads a source for the decoder", 0, 4096)
    cross_attention: bool = setting(False, "attend to a source that you encode yourself")
    start_token: int | None = setting(None, "with an encoder, the id that the decoder begins with", 0, 2**26)
    num_heads: int = setting(4, "query heads", 1, 4096)
    num_kv_heads: int | None = setting(None, "key/value heads; none: num_heads", 1, 4096)
    head_dim: int | None = setting(None, "size of a head; none: d_model / num_heads", 1, 2**18)
    d_ff: int | None = setting(None, "feed-forward width; none: 4 * d_model", 1, 2**20)
    causal: bool = setting(True, "true: a decoder; false: a bidirectional encoder")
    window: int | tuple[int | None, ...] | None = setting(
        None, "attend only to tokens fewer than this many places away; a list repeats over the layers", 1, 2**24
    )

    norm: Literal["layer", "rms"] = setting("layer", "LayerNorm or RMSNorm")
    norm_position: Literal["pre", "post", "both"] = setting(
        "pre", "before each sublayer, after its residual sum, or on both its input and its output"
    )
    first_norm: bool = setting(True, "false: the first block's attention has no norm before it")
    norm_eps: float = setting(1e-5, "added to the variance", 1e-30, 1)
    final_norm: bool = setting(True, "a norm after the last block")
    embed_norm: bool = setting(False, "a norm after the embeddings")
    qk_norm: bool = setting(False, "RMSNorm on each head's queries and keys")
    attention_scale: float | None = setting(None, "factor on q.k; none: 1 / sqrt(head_dim)", 1e-9, 1e3)
    attention_cap: float | None = setting(None, "scores become cap * tanh(scores / cap)", 1e-3, 1e6)
    activation: Literal["gelu", "gelu_tanh", "relu", "relu2", "silu"] = setting("gelu", "gelu is exact")
    gated: bool = setting(False, "a gated feed-forward network, such as SwiGLU")
    bias: bool = setting(True, "biases in linear layers and LayerNorm")
    qkv_bias: bool | None = setting(None, "biases on queries, keys and values; none: as bias")
    mlp_bias: bool | None = setting(None, "biases in the feed-forward network; none: as bias")

    num_experts: int = setting(0, "feed-forward networks in each block, each d_ff wide; 0: one, and no router", 0, 4096)
    experts_per_token: int = setting(2, "how many of them each token goes through", 1, 4096)
    normalize_gates: bool = setting(True, "the chosen experts' weights are scaled to sum to 1")
    balance_weight: float = setting(0.01, "factor on the loss that evens out the experts' load", 0, 1e3)

    positions: Literal["learned", "sinusoidal", "rotary", "none"] = setting("learned", "position encoding")
    relative_buckets: int = setting(0, "learned biases on the scores, by distance, as in T5", 0, 2**12)
    relative_distance: int = setting(128, "the distance from which all share the last bucket", 2, 2**16)
    rope_theta: float | tuple[float, ...] = setting(
        10_000.0, "base of the rotary wavelengths; a list repeats over the layers", 1, 1e12
    )
    rope_scaling: Literal["none", "linear", "llama3", "yarn"] = setting("none", "how rotary wavelengths stretch")
    rope_factor: float | tuple[float, ...] = setting(1.0, "by how much they stretch; or a list", 1e-3, 1e6)
    rope_low_freq_factor: float = setting(1.0, "llama3: turns below which a wave fully stretches", 1e-3, 1e6)
    rope_high_freq_factor: float = setting(4.0, "llama3: turns above which a wave is kept", 1e-3, 1e6)
    rope_original_len: int = setting(8192, "llama3 and yarn: the context before it was stretched", 1, 2**24)
    num_token_types: int = setting(0, "rows of BERT's sentence-pair table", 0, 2**16)
    head: Literal["linear", "biased", "mlm", "none", "classifier", "multilabel", "regression", "tagger", "span"] = (
        setting("linear", "mlm is BERT's masked-token head; the last five are task heads")
    )
    labels: tuple[str, ...] = setting((), "the names of a task head's outputs, in order")
    head_pooling: Literal["first", "mean", "last"] | None = setting(
        None, "the tokens that stand for a whole text; none: a decoder's last, or an encoder's first"
    )
    head_layer: Literal["none", "tanh", "relu", "norm"] = setting(
        "none", "a dense layer inside a task head, by what follows it; norm: the activation, then a norm"
    )
    target_mean: float = setting(0.0, "a regression head's output is multiplied by target_std, plus this", -1e30, 1e30)
    target_std: float = setting(1.0, "see target_mean; a run sets both from its labels", 1e-30, 1e30)
    tie_embeddings: bool = setting(True, "the head reuses the token table")
    embed_scale: float = setting(1.0, "factor on the token table's rows, as inputs", 1e-6, 1e6)
    logit_scale: float = setting(1.0, "factor on the head's input", 1e-6, 1e6)
    logit_cap: float | None = setting(None, "logits become cap * tanh(logits / cap)", 1e-3, 1e6)

    dropout: float = setting(0.0, "rate on the embeddings and each sublayer's output", 0, 0.999)
    attention_dropout: float | None = setting(None, "rate on attention weights; none: as dropout", 0, 0.999)
    mlp_dropout: float | None = setting(None, "rate on feed-forward units; none: as dropout", 0, 0.999)
    head_dropout: float | None = setting(None, "rate before a task head's last layer; none: as dropout", 0, 0.999)
    init_std: float = setting(0.02, "standard deviation of new weights", 1e-12, 10)
    residual_init: Literal["scaled", "zeros"] = setting("scaled", "output projections: 1/sqrt(2L), or zero")

    dtype: Literal["float32", "bfloat16"] = setting("float32", "compute precision")
    scan: bool | None = setting(None, f"scan over layers; none: above {SCAN_ABOVE} layers")
    remat: Literal["none", "dots", "attention", "full"] = setting("none", "rematerialisation policy")
    attention: Literal["auto", "plain", "blockwise", "cudnn", "splash"] = setting("auto", "back end")

    attention_part: Part | None = None
    feed_forward_part: Part | None = None
    score_mod: Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.remat, bool):
            object.__setattr__(self, "remat", "full" if self.remat else "none")
        if not isinstance(self.dtype, str):  # jnp.bfloat16, or a NumPy dtype
            object.__setattr__(self, "dtype", getattr(self.dtype, "__name__", str(self.dtype)))
        check_settings(self)
        object.__setattr__(self, "labels", _label_names(self.labels))
        if self.has_task_head:
            _check_task_head(self)
        if self.num_experts:
            _check_experts(self)
        if self.head_dim is None and self.d_model % self.num_heads:
            raise UserError(
                f"d_model={self.d_model} is not divisible by num_heads={self.num_heads}. "
                "Change one of them, or set head_dim."
            )
        if self.num_heads % self.kv_heads:
            raise UserError(f"num_heads={self.num_heads} must be a multiple of num_kv_heads={self.kv_heads}.")
        if self.positions == "rotary" and self.head_size % 2:
            raise UserError(f"Rotary positions need an even head size, got {self.head_size}. Set head_dim.")
        if self.rope_scaling == "none" and self.rope_factor != 1:
            raise UserError("rope_factor has no effect unless rope_scaling is linear, llama3 or yarn.")
        if self.rope_low_freq_factor >= self.rope_high_freq_factor:
            raise UserError("rope_low_freq_factor must be less than rope_high_freq_factor.")
        if self.relative_buckets and not 4 <= self.relative_buckets < 2 * self.relative_distance:
            raise UserError("relative_buckets must be 0, or from 4 to less than twice relative_distance.")
        if not self.first_norm and self.norm_position == "post":
            raise UserError("first_norm=False leaves out a norm before attention, and norm_position=post has none.")
        if self.encoder_layers and self.num_token_types:
            raise UserError("An encoder-decoder model takes no token types. Set num_token_types to 0.")
        if self.start_token is not None and self.vocab_size is not None and self.start_token >= self.vocab_size:
            raise UserError(f"start_token={self.start_token} is not below vocab_size={self.vocab_size}.")
        for name in ("attention_part", "feed_forward_part"):
            if not isinstance(getattr(self, name), Part | None):
                raise UserError(f"{name} must be a Part(name, weights, apply), got {getattr(self, name)!r}.")
        if self.score_mod is not None and not callable(self.score_mod):
            raise UserError("score_mod must be a function of (scores, head, query_position, key_position).")

    @property
    def kv_heads(self) -> int:
        return self.num_kv_heads or self.num_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.d_model // self.num_heads

    @property
    def ff_size(self) -> int:
        return self.d_ff or 4 * self.d_model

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
    if config.feed_forward_part is not None:
        raise UserError("num_experts and feed_forward_part both replace the feed-forward network. Choose one.")
    if config.mlp_bias:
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
    idle: dict[str, str] = {}
    if config.positions != "rotary":
        idle |= dict.fromkeys(ROTARY, f"positions is {config.positions}, not rotary")
    elif config.rope_scaling != "llama3":
        idle |= dict.fromkeys(LLAMA3, f"rope_scaling is {config.rope_scaling}, not llama3")
        if config.rope_scaling != "yarn":
            idle["rope_original_len"] = f"rope_scaling is {config.rope_scaling}, not llama3 or yarn"
    if config.positions == "rotary" and config.rope_factor == 1:
        idle["rope_scaling"] = "rope_factor is 1, so nothing stretches"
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
    if config.num_experts:
        idle |= {"mlp_bias": "experts have no biases", "mlp_dropout": "experts drop none of their units"}
    else:
        idle |= dict.fromkeys(ROUTING, "num_experts is 0")
    if not config.relative_buckets:
        idle["relative_distance"] = "relative_buckets is 0"
    if config.encoder_layers:
        idle["cross_attention"] = "a model with an encoder always has it"
    else:
        idle["start_token"] = "the model has no encoder"
    return idle


def to_record(config: Config) -> dict[str, Any]:
    """A model's identity as JSON values: no execution settings, and users' code by its name and settings."""
    record = {name: getattr(config, name) for name in settings_of(Config) if name not in EXECUTION}
    record |= {name: list(value) for name, value in record.items() if isinstance(value, tuple)}
    for name, code in code_of(config).items():
        record[name], record[CODE_SETTINGS[name]] = name_of(code), own_settings(code)
    return record


def from_record(record: Mapping[str, Any], parts: Parts = ()) -> Config:
    """The inverse of `to_record`. Code is taken from `parts`, and is never imported by name."""
    values = {key: value for key, value in record.items() if key not in CODE and key not in CODE_SETTINGS.values()}
    for key in values:
        if key not in settings_of(Config):
            raise UserError(f"Unknown model setting {key!r}. {suggest(key, settings_of(Config))}")
    values.update(recorded_code(record, parts))
    newer = {name: field.default for name, field in settings_of(Config).items() if name not in values}
    return Config(**newer, **values)


def code_of(config: Config) -> dict[str, Code]:
    """The fields that hold a user's code."""
    return {name: getattr(config, name) for name in CODE if getattr(config, name) is not None}


def recorded_code(record: Mapping[str, Any], parts: Parts) -> dict[str, Code]:
    """The same for a record, found among `parts`."""
    parts = parts if isinstance(parts, Mapping) else list(parts)
    return {key: find_part(key, record[key], record.get(CODE_SETTINGS[key]), parts) for key in CODE if key in record}
