"""Which matmul library a CPU run uses, and whether each core is a device. The best choice differs by processor.

So a long run first times one layer each way. The result is cached for this machine and shape, and recorded in the
run, because each choice rounds differently and a resumed run must give the same bits.
"""

import contextlib
import dataclasses
import functools
import hashlib
import math
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float

from train.devices.cost import flops_per_token
from train.devices.layout import batch_ways, cpu_mesh, is_large_on_cpu, suits_one_device
from train.recipe.schema import Recipe
from train.recipe.sections import MeshSizes
from train.terminal import say
from transformer.caches import cache_folder
from transformer.config import CODE, Config
from transformer.errors import UserError
from transformer.functional.forward import apply_blocks
from transformer.parts import Params
from transformer.plan import plan_of
from transformer.profiling import median_seconds
from transformer.runtime import CPU_LIBRARIES, batch_options, processor_name, usable_cores, usual_library
from transformer.sharding import batch_sharding, spec_shardings
from transformer.storage import files
from transformer.weights.spec import stack_spec

LONG_RUN = 5e12  # FLOPs, or about a minute on 2 cores; a shorter run would not earn back the measurement
TRIAL_FLOPS = 1e10  # in one timed call, at most
ROUNDS = 7
TOLERANCES = {"float32": 1e-3, "bfloat16": 0.1}
CLEAR_GAIN = 1.05  # a smaller one may be noise


@dataclass(frozen=True)
class CpuSettings:
    """None stands for the usual choice, where nothing was measured."""

    one_device: bool | None = None  # on the default mesh: one device with all the cores, or a device for each core
    library: str | None = None

    @property
    def record(self) -> dict[str, Any]:
        """Its entries in a run's record. Those that nothing measured follow from the recipe."""
        return {} if self.library is None else {"cpu_one_device": self.one_device, "cpu_library": self.library}


def choose_cpu_settings(
    recipe: Recipe, config: Config, shape: tuple[int, int], stored: Mapping[str, Any] | None
) -> CpuSettings:
    """`shape` is a batch's rows and length. `stored` is what a run that resumes has recorded of its execution."""
    if stored is not None:
        return CpuSettings(stored.get("cpu_one_device"), stored.get("cpu_library"))
    is_long = recipe.steps * shape[0] * shape[1] * flops_per_token(config, shape[1]) >= LONG_RUN
    if not is_long or recipe.mesh != MeshSizes() or jax.process_count() > 1:
        return CpuSettings()

    plain = dict.fromkeys(CODE) | dict(encoder_layers=0, cross_attention=False, start_token=None, num_layers=1)
    first = plan_of(config).layers[0]
    layer = first.replace(**plain, mlp_bias=None if first.num_experts else first.mlp_bias)  # only a part's have biases
    per_token = flops_per_token(layer.replace(vocab_size=None), shape[1])
    tokens = int(TRIAL_FLOPS / per_token)
    rows = min(shape[0] // recipe.micro_batches, max(jax.device_count(), tokens // shape[1]))
    length = min(shape[1], tokens // rows)
    if length < min(shape[1], 16):  # even a few tokens of so wide a layer take too long
        return CpuSettings()
    # One layer does not show what passing a large model's weights between devices costs.
    may_switch = jax.device_count() > 1 and not is_large_on_cpu(config, jax.device_count())
    usual = suits_one_device(config, shape[0], jax.device_count())
    layouts = (usual, not usual) if may_switch else (usual,)
    meshes = {one: cpu_mesh(config, rows, jax.devices(), one) for one in layouts}
    ways = max(map(batch_ways, meshes.values()))
    return _cached(layer, (ways * math.ceil(rows / ways), length), meshes)


def _cached(layer: Config, shape: tuple[int, int], meshes: dict[bool, Mesh]) -> CpuSettings:
    facts = (
        processor_name(),
        usable_cores(),
        jax.__version__,
        layer,
        shape,
        {one_device: mesh.shape_tuple for one_device, mesh in meshes.items()},
    )
    path = cache_folder() / "cpu" / f"{hashlib.sha256(repr(facts).encode()).hexdigest()[:32]}.json"
    with contextlib.suppress(OSError, UserError, TypeError):  # a missing or damaged cache costs only time
        if (known := CpuSettings(**files.read_json(path))).library in CPU_LIBRARIES:
            return known
    say("Autotuning for this processor, once for this model and batch shape.")
    best = _fastest(layer, shape, meshes)
    with contextlib.suppress(OSError, UserError):
        path.parent.mkdir(parents=True, exist_ok=True)
        files.write_json(path, dataclasses.asdict(best))
    return best


def _fastest(layer: Config, shape: tuple[int, int], meshes: dict[bool, Mesh]) -> CpuSettings:
    """The candidates take turns. The first mesh with its usual library wins, unless another is clearly faster."""
    trials = {
        CpuSettings(one_device, library): trial
        for one_device, mesh in meshes.items()
        for library, trial in _trials(layer, shape, mesh).items()
    }
    one_device, mesh = next(iter(meshes.items()))
    usual = CpuSettings(one_device, usual_library(mesh.size))
    expected = trials[usual]()
    trials = {choice: trial for choice, trial in trials.items() if _agree(trial(), expected, layer.dtype)}
    rounds = [{choice: median_seconds(trial, 1) for choice, trial in trials.items()} for _ in range(ROUNDS)]
    seconds = {choice: statistics.median(times[choice] for times in rounds) for choice in trials}
    seconds[usual] /= CLEAR_GAIN
    return min(seconds, key=seconds.__getitem__)


def _agree(found: Any, expected: Any, dtype: str) -> bool:
    """XLA calls these options experimental, so none is taken on trust."""
    a, b = (np.concatenate([np.ravel(x) for x in jax.tree.leaves(jax.device_get(tree))]) for tree in (found, expected))
    return bool(np.linalg.norm(a - b) <= TOLERANCES[dtype] * np.linalg.norm(b))


def _trials(layer: Config, shape: tuple[int, int], mesh: Mesh) -> dict[str, Callable[[], Any]]:
    """One layer's forward and backward pass, compiled with each library."""
    spec = stack_spec(layer)
    shardings, normal = spec_shardings(spec, mesh), np.random.default_rng(0).standard_normal
    weights = jax.device_put(jax.tree.map(lambda w: 0.02 * normal(w.shape, np.float32), spec), shardings)
    x = jax.device_put(normal((*shape, layer.d_model), np.float32), batch_sharding(mesh))

    def loss(weights: Params, x: Float[Array, "B T D"]) -> Float[Array, ""]:
        return (apply_blocks(weights, x, layer) * x[:, ::-1]).mean()

    lowered = jax.jit(jax.grad(loss, (0, 1)), out_shardings=(shardings, x.sharding)).lower(weights, x)
    compiled = {library: lowered.compile(batch_options("cpu", library)) for library in CPU_LIBRARIES}
    return {library: functools.partial(program, weights, x) for library, program in compiled.items()}
