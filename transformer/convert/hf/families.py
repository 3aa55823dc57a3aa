"""The list of families, and the translation between a config.json and a Config."""

from collections.abc import Mapping
from typing import Any

from transformer.config import CODE, Config, to_record
from transformer.convert.hf import decoders, encoders
from transformer.convert.hf.keys import optional
from transformer.convert.hf.tables import Family
from transformer.convert.hf.windows import layer_windows, simplest_window
from transformer.errors import UserError

FAMILIES = {
    family.model_type: family
    for family in (
        *(decoders.GPT2, decoders.LLAMA, decoders.MISTRAL, decoders.QWEN2, decoders.QWEN3),
        *(encoders.BERT, encoders.ROBERTA, encoders.XLM_ROBERTA, encoders.DISTILBERT),
    )
}
# Their name: ours. An export writes the first that fits.
ACTIVATIONS = {name: name for name in ("gelu", "relu", "relu2", "silu")} | {
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "swish": "silu",
}
TRAINING_ONLY = ("dropout", "attention_dropout", "mlp_dropout", "init_std", "residual_init")
# Keys of any family that put other code, files or weights in place of the usual ones.
REFUSED = (
    *("quantization_config", "auto_map", "pruned_heads"),
    *("per_layer_config", "transformers_weights", "configuration_files"),
)
# Keys that an export writes in another form, or that describe only the folder that they came from.
REWRITTEN = (
    *(
        "model_type",
        "architectures",
        "dtype",
        "torch_dtype",
        "transformers_version",
        "_name_or_path",
        "tokenizer_class",
    ),
    *("rope_parameters", "rope_scaling", "rope_theta", "original_max_position_embeddings"),
    *("layer_types", "sliding_window", "use_sliding_window", "max_window_layers"),
)


def read_config(settings: Mapping[str, Any]) -> tuple[Family, Config]:
    """A setting that would change the result and is not supported is refused by name. Others are ignored."""
    family = FAMILIES.get(str(settings.get("model_type")))
    if family is None:
        raise UserError(
            f"The model_type {settings.get('model_type')!r} is not supported. These are: {', '.join(FAMILIES)}."
        )
    for name in optional(settings, "architectures", list, "config.json") or ():
        if name not in family.architectures:
            raise UserError(f"The architecture {name} is not supported. These are: {', '.join(family.architectures)}.")
    only_values: dict[str, Any] = {key: {} for key in REFUSED} | dict(family.required)
    for key, only in only_values.items():
        if settings.get(key, only) not in (only, None):
            raise UserError(f"The setting {key}={settings[key]!r} is not supported: it would change the result.")
    renamed = {key: settings[other] for other, key in family.synonyms.items() if other in settings}
    settings = {**settings, **renamed}
    fields = {"mlp_dropout": 0.0, **family.fixed}
    fields |= {ours: settings.get(key, default) for ours, (key, default) in family.settings.items()}
    if str(fields["activation"]) not in ACTIVATIONS:
        raise UserError(
            f"The activation {fields['activation']!r} is not supported. These are: {', '.join(ACTIVATIONS)}."
        )
    fields["activation"] = ACTIVATIONS[fields["activation"]]
    return family, Config(**fields | family.read(settings))


def other_settings(family: Family, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The keys of a config.json that no Config holds, such as its token ids and labels."""
    ours = {*REWRITTEN, *family.synonyms, *(key for key, _ in family.settings.values())}
    if "pad_token_id" in family.required:
        ours.add("pad_token_id")
    return {key: value for key, value in settings.items() if key not in ours}


def _explicit(config: Config) -> dict[str, Any]:
    """A Config's fields, with each "same as that one" spelled out."""
    record = to_record(config) | {"num_kv_heads": config.kv_heads, "head_dim": config.head_size, "d_ff": config.ff_size}
    record["window"] = simplest_window(layer_windows(config), config.max_len)
    follows = {"qkv_bias": config.bias, "mlp_bias": config.bias, "attention_dropout": config.dropout}
    return record | {name: value for name, value in follows.items() if record[name] is None}


def _write(family: Family, config: Config) -> dict[str, Any]:
    fields = _explicit(config)
    fields["activation"] = next(theirs for theirs, ours in ACTIVATIONS.items() if ours == config.activation)
    bare, with_head, *_ = family.architectures
    settings = {"model_type": family.model_type, "architectures": [with_head if config.has_head else bare]}
    return settings | {key: fields[ours] for ours, (key, _) in family.settings.items()} | family.write(config)


def _misfits(family: Family, config: Config) -> list[str]:
    """The settings that would not survive a round trip through this family."""
    try:
        theirs = _explicit(read_config(_write(family, config))[1])
    except UserError as error:
        return [str(error)] * len(to_record(config))  # once for each setting, so that it is the worst fit

    def fits(name: str, value: Any) -> bool:
        is_unused = name in TRAINING_ONLY or (name.startswith("rope_") and config.positions != "rotary")
        if is_unused or value == theirs[name] or (name, value) == ("head", "none"):
            return True
        zeros_can_stand_in = name.endswith("bias") or (name == "num_token_types" and theirs[name] == 1)
        return zeros_can_stand_in and not value

    return [f"{k}={v!r} (it needs {theirs[k]!r})" for k, v in _explicit(config).items() if not fits(k, v)]


def write_config(config: Config, preferred: str | None) -> dict[str, Any]:
    """The config.json of the first family that computes the same function."""
    for name in CODE:
        if getattr(config, name) is not None:
            raise UserError(f"A model with its own {name} fits no Hugging Face family. Save it with format='orbax'.")
    if config.vocab_size is None:
        raise UserError("A model with vocab_size=None fits no Hugging Face family. Save it with format='orbax'.")
    misfits = {name: _misfits(family, config) for name, family in FAMILIES.items()}
    fewest = min(map(len, misfits.values()))
    nearest = [name for name in misfits if len(misfits[name]) == fewest]
    closest = preferred if preferred in nearest else nearest[0]
    if misfits[closest]:
        raise UserError(
            f"This model fits no Hugging Face family. The closest is {closest}, "
            f"which cannot have {', '.join(dict.fromkeys(misfits[closest]))}."
        )
    return _write(FAMILIES[closest], config)
