"""A new head on a pretrained body, in the shape that the body's family gives it, so that the result exports."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray

from transformer.config import SEQUENCE_HEADS, TASK_FIELDS, Config
from transformer.convert.hf.families import FAMILIES, fitting_family
from transformer.convert.hf.tables import Task
from transformer.convert.hf.tasks import ACTIVATION_KEYS, LABEL_KEYS, read_head_pooling, task_of
from transformer.convert.hf.weights import unpack_spare
from transformer.parts import Params
from transformer.storage.placing import place, targets
from transformer.storage.stored import Opened
from transformer.trees import flatten, unflatten
from transformer.weights.init import init_from_spec
from transformer.weights.spec import model_spec

HEAD_DETAILS = ("pooling", "generation", "spare", "reranker")  # they describe what was done with the old head


def head_config(config: Config, details: Mapping[str, Any], head: str, labels: Sequence[str] = ()) -> Config:
    """This body under a task head, or under "none". A head of that kind with those labels stays, in its own order."""
    if config.head == head and sorted(config.labels) == sorted(labels):
        return config
    body = _bare(config)
    fields: dict[str, Any] = {}
    if task := _task(body, details, head):
        declared = details.get("config", {})
        fields = {ours: declared.get(key, default) for ours, (key, default) in task.settings.items()}
        fields |= task.fixed
        fields["head_pooling"] = read_head_pooling(fields.get("head_pooling"))
    if config.head in SEQUENCE_HEADS and head in SEQUENCE_HEADS:
        fields = {name: getattr(config, name) for name in TASK_FIELDS if name != "labels"}
    return body.replace(head=head, labels=tuple(labels), **fields)


def put_head(opened: Opened, head: str, labels: Sequence[str], key: PRNGKeyArray) -> Opened:
    """`head_config` for a whole model. Its last layer is new. A pretrained one before that is kept: BERT's pooler."""
    old, tokenizer, details, read_old = opened
    config = head_config(old, details, head, labels)
    if head == old.head == "regression" and len(labels) == len(old.labels) == 1:
        return config, tokenizer, _body_details(details), read_old  # one number, under whatever name
    if config == old:
        return opened

    def read(dtype: str, mesh: Mesh | None, int8: bool = False) -> Params:
        params = dict(read_old(dtype, mesh, int8))
        kept = _kept_layer(params.pop("head", {}), old, config) | _pooler(config, details)
        if not config.has_task_head:
            return params
        spec = {"head": model_spec(config)["head"]}
        weights = flatten(jax.jit(lambda key: init_from_spec(key, spec, config))(key)) | kept
        places = flatten(targets(spec, dtype, mesh))
        return params | unflatten({path: _place(weights[path], target) for path, target in places.items()})

    return config, tokenizer, _body_details(details), read


def _bare(config: Config) -> Config:
    return config.replace(head="none", **{name: getattr(Config, name) for name in TASK_FIELDS})


def _task(body: Config, details: Mapping[str, Any], head: str) -> Task | None:
    family = FAMILIES.get(details.get("family", "")) or fitting_family(body)
    return None if family is None else family.tasks.get(task_of(head))


def _kept_layer(old_head: Params, old: Config, config: Config) -> Params:
    """The old head's dense layer, if the new head has the same. A masked-token head's is one with a norm."""
    old_layer = old.head_layer if old.has_task_head else {"mlm": "norm"}.get(old.head)
    if old_layer != config.head_layer:
        return {}
    return flatten({name: old_head[name] for name in ("transform", "norm") if name in old_head}, "head/")


def _pooler(config: Config, details: Mapping[str, Any]) -> Params:
    """Those of the head's weights that the folder had to spare."""
    task = _task(_bare(config), details, config.head)
    if task is None or "spare" not in details:
        return {}
    spare = unpack_spare(details["spare"])
    return {path: layout.read(spare[name]) for path, (name, layout) in task.tensors.items() if name in spare}


def _place(weight: Any, target: jax.ShapeDtypeStruct) -> jax.Array:
    if isinstance(weight, jax.Array) and weight.sharding == target.sharding and weight.dtype == target.dtype:
        return weight
    return place(weight, target)


def _body_details(details: Mapping[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in details.items() if name not in HEAD_DETAILS}
    if "config" in kept:
        stale = (*LABEL_KEYS, *ACTIVATION_KEYS, "finetuning_task")
        kept["config"] = {key: value for key, value in kept["config"].items() if key not in stale}
    return kept
