"""The rules of docs/architecture.md about how the code is arranged."""

import ast
import graphlib
from pathlib import Path

import numpy as np
import pytest
from jaxtyping import TypeCheckError

from transformer.config import Config
from transformer.functional.attention import attention_scores
from transformer.functional.heads import HEADS
from transformer.settings import choices, settings_of
from transformer.weights.spec import HEAD_SPECS

ROOT = Path(__file__).parent.parent

# From the bottom up. A module belongs to the longest name that fits it, and imports only its own line and those before.
ORDER = [
    "transformer.errors transformer.plurals transformer.foreign_names transformer.unknown_names",
    "transformer.trees transformer.settings transformer.docstrings transformer.parts transformer.devices",
    "transformer.caches",
    "transformer.arguments transformer.part_records transformer.config transformer.plan",
    "transformer.weights",
    "transformer.sharding transformer.explicit transformer.runtime transformer.profiling",
    "transformer.functional.masks transformer.functional.positions",
    "transformer.kernels",
    "transformer.functional",
    "transformer.ops transformer.linen transformer.nnx",
    "transformer.sublayers",
    "transformer.storage.bucket_errors",
    "transformer.storage.bucket transformer.storage.transfer transformer.storage.lease",
    "transformer.storage.files transformer.text",
    "transformer.inference transformer.inspecting",
    "transformer.storage",
    "transformer.convert",
    "transformer.model",
    "transformer",
    "train.garbage train.terminal train.data.files train.data.record train.data.arrow train.data.memory",
    "train.recipe",
    "train.stored_run train.base_model train.context_extension train.initial_model train.migrate train.branching",
    "train.devices train.optimizer train.process",
    "train.data",
    "train.evaluate",
    "train.tasks",
    "train.run.events train.run.metrics train.step train.validation train.trainer",
    "train.run",
    "train.loop train transformer.train transformer.__main__",
    "train.tools train.harness",
    "train.bench",
    "train.cli",
]
RANKS = {name: rank for rank, line in enumerate(ORDER) for name in line.split()}


def rank(module):
    return RANKS[module] if module in RANKS else rank(module.rpartition(".")[0])


@pytest.fixture(scope="module")
def imports():
    """Each module, with those of ours that it imports: at the top, inside a function, or only for its types."""
    paths = [path for package in ("transformer", "train") for path in (ROOT / package).rglob("*.py")]
    modules = {".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path for path in paths}
    graph = {module: set() for module in modules}
    for module, path in modules.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                graph[module] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{module} has a relative import"
                inside = (f"{node.module}.{alias.name}" for alias in node.names)
                graph[module] |= {name if name in modules else node.module for name in inside}
    return {module: imported & modules.keys() for module, imported in graph.items()}


def test_imports_run_one_way(imports):
    assert [(module, other) for module in imports for other in imports[module] if rank(other) > rank(module)] == []


def test_there_is_no_circle(imports):
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports)


def test_the_folders_of_the_tests_mirror_the_source():
    for path in (ROOT / "tests").rglob("test_*.py"):
        assert (ROOT / path.parent.relative_to(ROOT / "tests")).is_dir(), path


def test_shape_annotations_are_checked():
    q, k = np.zeros((2, 3, 4, 8), np.float32), np.zeros((2, 2, 5, 8), np.float32)
    assert attention_scores(q, k).shape == (2, 4, 3, 5)
    with pytest.raises(TypeCheckError):
        attention_scores(q, k.astype(np.int32))
    with pytest.raises(TypeCheckError):
        attention_scores(q, k[..., :1])  # JAX would broadcast it


def test_each_head_has_its_weights_and_its_maths():
    assert set(HEADS) == set(HEAD_SPECS) == set(choices(settings_of(Config)["head"])) - {"none"}
