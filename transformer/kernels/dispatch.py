"""Bringing each token to its experts, and their results back. No token is dropped, however they choose."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int

from transformer.devices import chip_of
from transformer.kernels.grouped import grouped_matmul
from transformer.kernels.tiles import choose_tiling, lay_out, tiled_matmul
from transformer.kernels.token_shards import shares_of
from transformer.parts import Params
from transformer.sharding import RULES, mesh_of, splitting
from transformer.weights.typed import as_arrays

MANY_ROWS = 1024  # for fewer, as in decoding, moving the experts' weights would cost more than it saves
Product = Callable[[Array, Array], Array]  # of rows that are sorted by expert, and the experts' [E,I,O] matrices
Network = Callable[[Params, Array, Product], Array]


def dispatch(
    network: Network,
    weights: Params,
    x: Float[Array, "B T D"],
    chosen: Int[Array, "B T k"],
    gates: Float[Array, "B T k"],
) -> Float[Array, "B T D"]:
    """The sum over each token's chosen experts of gate * network(x). An expert of -1 is none, and no other repeats.

    `weights["down"]` is [E,F,D], and the others are [E,D,F], or [E,1,F] for a bias.
    """
    count, units, _ = weights["down"].shape
    mesh = mesh_of(x)
    if mesh is None:
        tokens = (each.reshape(-1, each.shape[-1]) for each in (x, chosen, gates))
        return _on_one_device(network, count, weights, *tokens).reshape(x.shape)

    # Each device sorts its own tokens. Left to itself, the partitioner would have all of them do all the work.
    weights, shares = as_arrays(weights), shares_of(x, *x.shape[:2])
    token_axes, _ = splitting(x, shares.axis)
    expert_axes, _ = splitting(x, "experts", count)
    unit_axes, _ = splitting(x, "mlp", units)
    traded = tuple(name for name in expert_axes if name in token_axes)
    by_units = chip_of(x).platform == "gpu" and chosen.size > MANY_ROWS and bool(expert_axes)
    if by_units:
        # A GPU pays for the worst routing, in which all tokens choose its experts. So it takes a share of the units
        # of every expert instead, or, if they do not divide, whole experts and only its own tokens.
        split_axes, _ = splitting(x, ("mlp", "experts"), units)
        expert_axes, unit_axes = (), split_axes or unit_axes
        traded = tuple(name for name in unit_axes if name in token_axes)
    summed = tuple(name for name in (*expert_axes, *unit_axes) if name not in traded)

    def on_each(weights: Params, numbers: Int[Array, " held"], *own: Array) -> Array:
        tokens = [jax.lax.all_gather(each[0], traded, tiled=True) if traded else each[0] for each in own]
        x, chosen, gates = tokens
        y = _on_one_device(network, count, weights, x, chosen - numbers[0], gates)
        if traded:
            y = jax.lax.psum_scatter(y, traded, tiled=True)
        return jax.lax.psum(y, summed)[None]

    by_token, experts = PartitionSpec(token_axes or None), expert_axes or None
    by_expert = {name: PartitionSpec(experts, None, unit_axes or None) for name in weights}
    by_expert["down"] = PartitionSpec(experts, unit_axes or None)
    split = jax.shard_map(
        on_each,
        mesh=mesh,
        in_specs=(by_expert, PartitionSpec(experts), by_token, by_token, by_token),
        out_specs=by_token,
        axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
        check_vma=False,
    )
    if shares.count > 1 and x.dtype != jnp.float32:  # they travel in the narrower type
        weights = jax.tree.map(lambda weight: weight.astype(x.dtype), weights)
    if by_units:
        weights = _regrouped(weights, mesh, unit_axes)
    return shares.join(split(weights, jnp.arange(count), *map(shares.split, (x, chosen, gates))))


def _regrouped(weights: Params, mesh: AbstractMesh, unit_axes: tuple[str, ...]) -> Params:
    """Exchange one layer's weights while FSDP still splits them.

    Both layouts are pinned. Left to itself, the partitioner would exchange the whole stack of layers for each layer.
    """
    down = weights["down"]
    count, units, width = down.shape
    width_axes = tuple(name for name in splitting(down, "embed", width)[0] if name not in RULES["experts"])
    stored = splitting(down, "experts", count)[0], splitting(down, "mlp", units)[0]

    def pin(name: str, weight: Array, expert_axes: tuple[str, ...], unit_axes: tuple[str, ...]) -> Array:
        input_axes = width_axes if weight.shape[1] > 1 else ()  # a bias has one row
        sides = (unit_axes, width_axes) if name == "down" else (input_axes, unit_axes)
        spec = PartitionSpec(*(axes or None for axes in (expert_axes, *sides)))
        return jax.lax.with_sharding_constraint(weight, NamedSharding(mesh, spec))

    return {name: pin(name, pin(name, weight, *stored), (), unit_axes) for name, weight in weights.items()}


def _on_one_device(
    network: Network,
    total: int,
    weights: Params,
    x: Float[Array, "N D"],
    chosen: Int[Array, "N k"],
    gates: Float[Array, "N k"],
) -> Float[Array, "N D"]:
    """`weights` are those of some of the `total` experts, and `chosen` counts from the first of them."""
    held, per_token = weights["down"].shape[0], chosen.shape[1]
    experts = jnp.where((chosen >= 0) & (chosen < held), chosen, held).reshape(-1)  # the others sort last
    order = jnp.argsort(experts)
    back = jnp.argsort(order)
    sizes = (experts[:, None] == jnp.arange(held)[None]).sum(0, dtype=jnp.int32)

    product: Product = functools.partial(grouped_matmul, sizes=sizes, usual=len(order) // total)
    if chip_of(x).platform == "gpu":
        tiling = choose_tiling(len(x), per_token, held)
        firsts, owners = lay_out(tiling, sizes)
        product, room = functools.partial(tiled_matmul, owners=owners), tiling.count * tiling.size
        shifts = firsts - (jnp.cumsum(sizes) - sizes)
        back = jnp.where(experts < held, back + jnp.take(shifts, experts, mode="clip"), room)
        order = jnp.full(room, len(back)).at[back].set(jnp.arange(len(back)), mode="drop")

    rows = _permute(jnp.repeat(x, per_token, axis=0), order, back)
    results = _permute(network(weights, rows, product), back, order).reshape(len(x), per_token, -1)
    return (results.astype(jnp.float32) * gates[..., None]).sum(1).astype(x.dtype)


@jax.custom_vjp
def _permute(x: Float[Array, "M D"], order: Int[Array, " N"], back: Int[Array, " M"]) -> Float[Array, "N D"]:
    """x[order], where `back` is the inverse of `order`. An index past the end stands for a row of zeros."""
    return x.at[order].get(mode="fill", fill_value=0)


# JAX's own derivative would be a scatter, which is far slower.
_permute.defvjp(
    lambda x, order, back: (_permute(x, order, back), (order, back)),
    lambda orders, grad: (_permute(grad, *orders[::-1]), None, None),
)
