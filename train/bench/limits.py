"""The machine's limits: a large matrix product ("flops"), or a pass over a matrix larger than any cache ("bytes")."""

import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from train.bench.worker import Workload, repeated
from transformer.profiling import median_seconds
from transformer.runtime import batch_options, usable_cores


def _candidates(a: np.ndarray, b: np.ndarray, dtype: str) -> dict[str, Callable[[], Any]]:
    """a @ b.T by each library at hand. Which is fastest depends on the processor."""

    def product(x: Any, y: Any) -> Any:
        precision, result = "highest" if dtype == "float32" else None, "int32" if dtype == "int8" else None
        return jnp.einsum("ni,oi->no", x, y, precision=precision, preferred_element_type=result)

    x, y, plain = jnp.asarray(a, dtype), jnp.asarray(b, dtype), jax.jit(product)
    found: dict[str, Callable[[], Any]] = {"XLA": lambda: plain(x, y)}
    if jax.default_backend() != "cpu" or dtype != "float32":
        return found
    for_batches = jax.jit(product, compiler_options=batch_options("cpu"))
    found |= {"XLA without YNNPACK": lambda: for_batches(x, y), "NumPy": lambda: a @ b.T}
    if importlib.util.find_spec("torch"):
        import torch

        torch.set_num_threads(usable_cores())
        found["PyTorch"] = lambda: torch.from_numpy(a) @ torch.from_numpy(b).T
    return found


def limit(unit: str, dtype: str = "float32") -> Workload:
    side = 2048 if jax.default_backend() == "cpu" else 8192
    shapes = [(side, side)] * 2 if unit == "flops" else [(1, 1024), (64 * side, 1024)]
    a, b = (np.ones(shape, np.float32) for shape in shapes)
    candidates = _candidates(a, b, dtype)
    fastest = min(candidates, key=lambda name: median_seconds(candidates[name], 3))
    facts = {unit: 2 * side**3 if unit == "flops" else b.nbytes, "library": fastest}
    return Workload(repeated(lambda: jax.block_until_ready(candidates[fastest]()).shape), facts=facts)
