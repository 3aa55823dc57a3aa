"""The table of objectives. A new one is a line here, and a Task in a file of train/tasks/."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Defaults:
    """What a fine-tune on examples uses where the user gave nothing."""

    batch_size: int
    learning_rate: float  # for all the weights of a model of width 384
    length: int = 512  # longer examples raise it, unless they are read `in_windows`
    in_windows: bool = False
    epochs: int = 3
    least_steps: int = 200  # a small file is read more often, since a new head takes a while to learn
    has_dropout: bool = True
    generations: int | None = None  # replies to each prompt, if the model trains on its own samples


@dataclass(frozen=True)
class Objective:
    task: str  # its class, which is imported only when it is needed
    defaults: Defaults | None = None  # only for one that fine-tunes a trained model on examples
    settings: tuple[str, ...] = ()  # the recipe keys that it reads, and that others do not
    heads: tuple[str, ...] = ()  # those that it trains. `auto` chooses it for a model that has one


SAMPLING = ("generations", "max_new_tokens", "temperature")
OBJECTIVES = {
    "next_token": Objective("train.tasks.language:NextToken"),
    "masked": Objective("train.tasks.masked:Masked", settings=("mask_rate",)),
    "pairs": Objective("train.tasks.pairs:Pairs"),
    "classify": Objective(
        "train.tasks.classify:Classify",
        Defaults(32, 1e-4),
        ("label_field", "best_metric", "class_weights"),
        ("classifier", "multilabel", "regression"),
    ),
    "tag": Objective("train.tasks.tag:Tag", Defaults(16, 2e-4, in_windows=True), ("label_field",), ("tagger",)),
    "span": Objective(
        "train.tasks.span:Span", Defaults(16, 1e-4, length=384, in_windows=True, epochs=2), ("label_field",), ("span",)
    ),
    "contrastive": Objective(
        "train.tasks.contrastive:Contrastive", Defaults(32, 4e-5, epochs=1, least_steps=50), ("label_field",)
    ),
    "preference": Objective(
        "train.tasks.preference:Preference",
        Defaults(8, 1e-5, length=1024, epochs=1, least_steps=1, has_dropout=False),  # noise would part it from init
        ("preference_beta",),
    ),
    "grpo": Objective(
        "train.tasks.grpo:Grpo",
        Defaults(64, 2e-5, length=128, epochs=1, least_steps=100, has_dropout=False, generations=8),
        (*SAMPLING, "kl_penalty"),
    ),
    "distill": Objective(
        "train.tasks.distill:Distill",
        Defaults(16, 5e-5, length=128, epochs=1, least_steps=100, has_dropout=False, generations=1),
        (*SAMPLING, "teacher"),
    ),
}
FINE_TUNING = {name: objective.defaults for name, objective in OBJECTIVES.items() if objective.defaults is not None}
ON_POLICY = tuple(name for name, defaults in FINE_TUNING.items() if defaults.generations is not None)
