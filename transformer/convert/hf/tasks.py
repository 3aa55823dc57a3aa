"""A family's task models: their heads as tables, and the keys of config.json that name their labels."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from transformer.config import SEQUENCE_HEADS, Config, pooling_of
from transformer.convert.hf.keys import optional, positive
from transformer.convert.hf.tables import Family, Task, Tensors, linear
from transformer.errors import UserError

PROBLEMS = {
    "classifier": "single_label_classification",
    "multilabel": "multi_label_classification",
    "regression": "regression",
}
LABEL_KEYS = ("id2label", "label2id", "num_labels", "_num_labels", "problem_type")
# What sentence-transformers' CrossEncoder does to the logits, in its present spelling and its older one.
ACTIVATION_KEYS = ("sentence_transformers", "sbert_ce_default_activation_function")
IDENTITY = "torch.nn.modules.linear.Identity"


def encoder_tasks(name: str, sequence: Tensors, layer: str, dropout: Mapping[str, tuple[str, Any]]) -> dict[str, Task]:
    """The three models of a family like BERT, whose classifier has the tensors `sequence`."""
    shape = {"head_pooling": "first", "head_layer": layer}
    return {
        "sequence": Task(f"{name}ForSequenceClassification", sequence, shape, dropout),
        "tagger": Task(f"{name}ForTokenClassification", linear("head/out", "classifier"), {}, dropout),
        "span": Task(f"{name}ForQuestionAnswering", linear("head/out", "qa_outputs"), {"head_dropout": 0.0}),
    }


def decoder_tasks(name: str, tagger: str | None = "score") -> dict[str, Task]:
    """`tagger` is the last layer of the family's model for tokens, if it has one."""
    shape = {"head_pooling": "last", "head_dropout": 0.0}
    tasks = {"sequence": Task(f"{name}ForSequenceClassification", linear("head/out", "score"), shape)}
    if tagger is not None:
        dropout = {"head_dropout": ("classifier_dropout", 0.1)}
        tasks["tagger"] = Task(f"{name}ForTokenClassification", linear("head/out", tagger), {}, dropout)
    return tasks


def read_head_pooling(name: Any) -> Any:
    return "first" if name == "cls" else name


def write_head_pooling(config: Config) -> str:
    """For a family that lets config.json choose. It cannot choose the last token."""
    return "mean" if pooling_of(config) == "mean" else "cls"


def task_of(head: str) -> str:
    return "sequence" if head in SEQUENCE_HEADS else head


def for_task(family: Family, kind: str) -> Family:
    """The family with this task's head in place of its own."""
    if kind not in family.tasks:
        raise UserError(f"a {kind} head")
    task = family.tasks[kind]
    body = {path: row for path, row in family.tensors.items() if not path.startswith("head/")}
    uses_pooler = any(name.startswith("pooler.") for name, _ in task.tensors.values())

    return dataclasses.replace(
        family,
        architectures=(task.architecture, task.architecture),
        prefix=task.prefix or family.prefix,
        fixed={**family.fixed, **task.fixed},
        settings={**family.settings, **task.settings},
        tensors=body | task.tensors,
        ignored=family.ignored if uses_pooler else f"{family.ignored}|{family.spare}",
        spare="$^",
        aliases={},
        read=lambda settings: family.read(settings) | _read_labels(kind, settings),
        write=lambda config: family.write(config) | _write_labels(config),
        rewritten=(*family.rewritten, *LABEL_KEYS),
    )


def _read_labels(kind: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    if kind == "span":
        return {"head": kind}
    labels = _label_names(settings)
    if kind == "tagger":
        return {"head": kind, "labels": labels}
    heads = {problem: head for head, problem in PROBLEMS.items()}
    problem = optional(settings, "problem_type", str, "config.json")
    if problem is not None and problem not in heads:
        raise UserError(f"problem_type in config.json is {problem!r}. It must be one of: {', '.join(heads)}.")
    if len(labels) == 1 and problem != PROBLEMS["multilabel"]:
        return {"head": "regression", "labels": labels}
    return {"head": heads[problem] if problem else "classifier", "labels": labels}


def _label_names(settings: Mapping[str, Any]) -> list[str]:
    named = optional(settings, "id2label", dict, "config.json")
    if not named:
        return [f"LABEL_{index}" for index in range(positive(settings, "num_labels", "config.json") or 2)]
    numbers = [str(index) for index in range(len(named))]
    if set(named) != set(numbers):
        raise UserError(f"id2label in config.json must number its labels from 0 to {len(named) - 1}, with no gap.")
    return [str(named[number]) for number in numbers]


def _write_labels(config: Config) -> dict[str, Any]:
    if config.head == "span":
        return {}
    keys: dict[str, Any] = {
        "id2label": {str(index): name for index, name in enumerate(config.labels)},
        "label2id": {name: index for index, name in enumerate(config.labels)},
    }
    if config.head in PROBLEMS:
        keys["problem_type"] = PROBLEMS[config.head]
    return keys


def is_reranker(config: Config, settings: Mapping[str, Any]) -> bool:
    """Whether it has one output that is not declared a number. transformers' pipeline reads that as log-odds."""
    return config.head == "regression" and settings.get("problem_type") != PROBLEMS["regression"]


def number_keys(config: Config, details: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that tell other programs whether to put a sigmoid on a regression head's output."""
    if config.head != "regression":
        return {}
    if details.get("reranker"):
        return {"problem_type": None}
    if any(key in details.get("config", {}) for key in ACTIVATION_KEYS):
        return {}
    return {"sentence_transformers": {"activation_fn": IDENTITY}}
