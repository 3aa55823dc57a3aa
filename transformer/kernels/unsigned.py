"""uint8 times int8, which is the one product that x86's VNNI instructions have. `jnp.dot` would widen both first."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import batching, mlir
from jaxtyping import Array, Int8, Int32, UInt8

from transformer.runtime import processor_has

HAS_VNNI = processor_has("avx512_vnni")
_product = Primitive("unsigned_product")


def unsigned_product(rows: UInt8[Array, "N I"], values: Int8[Array, "O I"]) -> Int32[Array, "N O"]:
    return _product.bind(rows, values)


def _widened(rows: Array, values: Array) -> Array:
    return jnp.einsum("ni,oi->no", rows.astype(jnp.int32), values.astype(jnp.int32))


def _lower(context: Any, rows: Any, values: Any) -> list[Any]:
    sizes = [size if isinstance(size, int) else ir.ShapedType.get_dynamic_size() for size in context.avals_out[0].shape]
    result = ir.RankedTensorType.get(sizes, ir.IntegerType.get_signless(32))
    return [stablehlo.dot_general(result, rows, values, stablehlo.DotDimensionNumbers.get([], [], [1], [1]))]


def _batch(arguments: tuple[Array, Array], axes: tuple[int | None, int | None]) -> tuple[Array, int]:
    (rows, values), (row_axis, value_axis) = arguments, axes
    if row_axis is None or value_axis is not None:
        return jax.vmap(_widened, axes)(rows, values), 0
    rows = jnp.moveaxis(rows, row_axis, 0)
    return unsigned_product(rows.reshape(-1, rows.shape[-1]), values).reshape(*rows.shape[:2], -1), 0


_product.def_impl(_widened)
_product.def_abstract_eval(
    lambda rows, values: rows.update(shape=(rows.shape[0], values.shape[0]), dtype=jnp.dtype("int32"))
)
mlir.register_lowering(_product, _lower)
batching.primitive_batchers[_product] = _batch
