"""The list of families, and the translation between a config.json and a Config."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from transformer.config import (
    CODE,
    CODE_SETTINGS,
    PARTS,
    ROTARY,
    Config,
    code_of,
    distinct_layers,
    idle_fields,
    parts_of,
    pooling_of,
    to_record,
)
from transformer.convert.hf import (
    decoders,
    deepseek,
    encoder_decoders,
    encoders,
    gemma,
    gemma4,
    gpt_oss,
    llama_variants,
    moe,
    qwen_hybrids,
)
from transformer.convert.hf.activations import read_activation, write_activation
from transformer.convert.hf.keys import optional
from transformer.convert.hf.rotary import with_yarn_context
from transformer.convert.hf.tables import Family
from transformer.convert.hf.tasks import for_task, read_head_pooling, task_of, write_head_pooling
from transformer.convert.hf.windows import layer_windows, shortest_pattern, simplest_window
from transformer.convert.hf.wrappers import unwrap
from transformer.errors import UserError
from transformer.part_records import OURS, describe, is_built_in
from transformer.parts import PartWithSettings
from transformer.plan import plan_of
from transformer.sublayers.delta import GatedDeltaNet
from transformer.sublayers.latent_attention import LatentAttention

FAMILIES = {
    family.name: family
    for family in (
        *(decoders.GPT2, decoders.LLAMA, decoders.MISTRAL, decoders.QWEN2, decoders.QWEN3),
        *(encoders.BERT, encoders.ROBERTA, encoders.XLM_ROBERTA, encoders.DISTILBERT),
        *(gemma.GEMMA2, gemma.GEMMA3, encoders.MPNET, encoders.MODERNBERT),
        *(encoder_decoders.T5, encoder_decoders.T5_ENCODER, encoder_decoders.BART, encoder_decoders.BLENDERBOT),
        *(moe.MIXTRAL, moe.QWEN3_MOE),
        *(*llama_variants.FAMILIES, *qwen_hybrids.FAMILIES, *deepseek.FAMILIES, *gpt_oss.FAMILIES, *gemma4.FAMILIES),
    )
}
OWN_FORMAT = "Save it with format='orbax', or export it with --format orbax."
TRAINING_ONLY = ("dropout", "attention_dropout", "mlp_dropout", "head_dropout", "init_std", "residual_init")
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


def text_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A config.json as it is, or if it also describes a vision or audio tower, that of its text model."""
    for family in FAMILIES.values():
        if settings.get("model_type") in family.wrappers:
            return unwrap(settings, family) | {key: settings[key] for key in REFUSED if settings.get(key)}
    return dict(settings)


def _family_of(settings: Mapping[str, Any]) -> Family:
    model_type = settings.get("model_type")
    candidates = [family for family in FAMILIES.values() if family.model_type == model_type]
    if not candidates:
        known = dict.fromkeys(name for family in FAMILIES.values() for name in (family.model_type, *family.wrappers))
        raise UserError(f"The model_type {model_type!r} is not supported. The supported ones are: {', '.join(known)}.")
    candidates += [for_task(family, kind) for family in candidates for kind in family.tasks]
    declared = optional(settings, "architectures", list, "config.json") or []
    for family in candidates:
        if all(name in family.architectures for name in declared):
            return family
    known = dict.fromkeys(name for family in candidates for name in family.architectures)
    raise UserError(
        f"The architecture {' with '.join(map(str, declared))} is not supported. "
        f"The supported ones are: {', '.join(known)}."
    )


def read_config(settings: Mapping[str, Any]) -> tuple[Family, Config]:
    """A setting that would change the result and is not supported is refused by name. Others are ignored."""
    settings = text_settings(settings)
    family = _family_of(settings)
    only_values: dict[str, Any] = {key: {} for key in REFUSED if key not in family.accepts} | dict(family.required)
    for key, only in only_values.items():
        if settings.get(key, only) not in (only, None):
            raise UserError(f"The setting {key}={settings[key]!r} is not supported: it would change the result.")
    renamed = {key: settings[other] for other, key in family.synonyms.items() if other in settings}
    settings = {**settings, **renamed}
    fields = {"mlp_dropout": 0.0, **family.fixed}
    fields |= {ours: settings.get(key, default) for ours, (key, default) in family.settings.items()}
    fields |= family.read(settings)
    fields["activation"] = read_activation(fields["activation"])
    if "head_pooling" in fields:
        fields["head_pooling"] = read_head_pooling(fields["head_pooling"])
    return family, with_yarn_context(Config(**fields))


def other_settings(family: Family, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The keys of a config.json that no Config holds, such as its token ids and labels."""
    ours = {*REWRITTEN, *family.rewritten, *family.accepts, *family.synonyms}
    ours |= {key for key, _ in family.settings.values()}
    if "pad_token_id" in family.required:
        ours.add("pad_token_id")
    return {key: value for key, value in settings.items() if key not in ours}


def _explicit(config: Config) -> dict[str, Any]:
    """A Config's fields, with each "same as that one" spelled out."""
    config = with_yarn_context(config)
    deepest = config.replace(num_layers=max(config.num_layers, config.encoder_layers))
    layers = plan_of(deepest).layers
    records = {layer: _explicit_layer(layer) for layer in dict.fromkeys(layers)}
    names = dict.fromkeys(name for record in records.values() for name in record)
    in_order = [records[layer] for layer in layers]  # once, since a Config is slow to hash
    record = {name: shortest_pattern([own.get(name) for own in in_order]) for name in names}
    return record | {"num_layers": config.num_layers, "window": simplest_window(layer_windows(deepest), config.max_len)}


def _explicit_layer(layer: Config) -> dict[str, Any]:
    if layer.rope_factor == 1:  # nothing stretches, whatever the scaling is called
        layer = layer.replace(**{name: getattr(Config, name) for name in ROTARY if name != "rope_theta"})
    if isinstance(layer.attention_part, GatedDeltaNet | LatentAttention):
        layer = layer.replace(attention_part=layer.attention_part.explicit(layer))
    record = dict.fromkeys((*CODE, *CODE_SETTINGS.values())) | to_record(layer)
    follows = {
        "num_kv_heads": layer.kv_heads,
        "head_dim": layer.head_size,
        "d_ff": layer.ff_size,
        **dict.fromkeys(("qkv_bias", "mlp_bias"), layer.bias),
        **dict.fromkeys(("attention_dropout", "mlp_dropout", "head_dropout"), layer.dropout),
        "head_pooling": pooling_of(layer),
        "attention_scale": layer.head_size**-0.5,
    }
    return record | {name: value for name, value in follows.items() if record[name] is None}


def _write(family: Family, config: Config) -> dict[str, Any]:
    if config.has_task_head:
        family = for_task(family, task_of(config.head))
    fields = _explicit(config) | {
        "max_len": config.max_len,
        "activation": write_activation(config),
        "head_pooling": write_head_pooling(config),
    }
    bare, with_head, *_ = family.architectures
    architecture = with_head if config.has_head else bare
    settings: dict[str, Any] = {"model_type": family.model_type, "architectures": [architecture]}
    settings |= {key: fields[ours] for ours, (key, _) in family.settings.items()} | family.write(config)
    for ours, (key, _) in family.settings.items():
        if isinstance(settings[key], tuple):  # it would survive our round trip, and transformers could not read it
            raise UserError(f"{ours}={settings[key]} (it needs one value for all layers)")
    return settings


def _misfits(family: Family, config: Config) -> list[str]:
    """The settings that would not survive a round trip through this family."""
    try:
        theirs = _explicit(read_config(_write(family, config))[1])
    except UserError as error:
        return [str(error)] * len(to_record(config))  # once for each setting, so that it is the worst fit

    idle = idle_fields(config)

    def fits(name: str, value: Any) -> bool:
        if name in TRAINING_ONLY or name in idle or value == theirs[name]:
            return True
        if name == "head":  # a folder may lack its head, or only that head's bias
            return value == "none" or (value, theirs[name]) == ("linear", "biased")
        if name.endswith("_scale") and np.shape(value) == np.shape(
            theirs[name]
        ):  # a square root, which can be rounded in more than one way
            return np.allclose(value, theirs[name], rtol=1e-9, atol=0)
        zeros_can_stand_in = name.endswith("bias") or (name == "num_token_types" and theirs[name] == 1)
        return zeros_can_stand_in and not value

    ours = _explicit(config)
    fields = {key: field for field, key in CODE_SETTINGS.items()}  # a part is shown together with its settings
    names = dict.fromkeys(fields.get(name, name) for name, value in ours.items() if not fits(name, value))
    return [f"{name}={_shown(ours, name)} (it needs {_shown(theirs, name)})" for name in names]


def _shown(record: Mapping[str, Any], name: str) -> str:
    if name not in PARTS.values():
        return repr(record[name])
    parts, settings = (x if isinstance(x, tuple) else (x,) for x in (record[name], record[CODE_SETTINGS[name]]))
    layers = itertools.islice(zip(itertools.cycle(parts), itertools.cycle(settings)), max(len(parts), len(settings)))
    return ",".join(dict.fromkeys(describe((part or "default").removeprefix(OURS), own) for part, own in layers))


def _special_parts(config: Config) -> set[str]:
    """The names of its parts, other than those that a Config has by default."""
    return {part.name for part in parts_of(config) if isinstance(part, PartWithSettings)}


def _closest(misfits: Mapping[str, list[str]], config: Config) -> str:
    """A family with the model's kinds of layer is closer than any without them, however many settings differ."""
    wanted, shared = _special_parts(config), {}
    for name in misfits:
        usual = {"model_type": FAMILIES[name].model_type, "architectures": [FAMILIES[name].architectures[0]]}
        shared[name] = wanted & _special_parts(read_config(usual)[1]) if wanted else set()
    closest = min(misfits, key=lambda name: (-len(shared[name]), len(misfits[name])))
    if wanted and not shared[closest]:
        raise UserError(
            f"This model fits no Hugging Face family, because none has {' and '.join(sorted(wanted))} layers "
            f"together with this model's other settings. {OWN_FORMAT}"
        )
    return closest


def fitting_family(config: Config, preferred: str | None = None) -> Family | None:
    """The family that an export would choose, if there is one."""
    try:
        return _family_of(write_config(config, preferred))
    except UserError:
        return None


def write_config(config: Config, preferred: str | None) -> dict[str, Any]:
    """The config.json of the first family that computes the same function. `preferred` is tried first."""
    for name, code in code_of(config).items():
        if not is_built_in(code):
            raise UserError(f"A model with its own {name} fits no Hugging Face family. {OWN_FORMAT}")
    if config.vocab_size is None:
        raise UserError(f"A model with vocab_size=None fits no Hugging Face family. {OWN_FORMAT}")
    misfits, has_experts = {}, any(layer.num_experts for layer in distinct_layers(config))
    for family in sorted(FAMILIES.values(), key=lambda family: family.name != preferred):
        if (family.has_encoder, family.has_experts) != (config.encoder_layers > 0, has_experts):
            continue
        misfits[family.name] = _misfits(family, config)
        if not misfits[family.name]:
            return _write(family, config)
    body = fitting_family(config.replace(head="none"), preferred) if config.has_task_head else None
    if body is not None and task_of(config.head) not in body.tasks:
        raise UserError(f"A {body.model_type} model with a {config.head} head cannot be exported. {OWN_FORMAT}")
    if not misfits:
        raise UserError(f"No Hugging Face family that is supported has both an encoder and experts. {OWN_FORMAT}")
    closest = _closest(misfits, config)
    raise UserError(
        f"This model fits no Hugging Face family. The closest is {closest}, "
        f"which cannot have {', '.join(dict.fromkeys(misfits[closest]))}. {OWN_FORMAT}"
    )
