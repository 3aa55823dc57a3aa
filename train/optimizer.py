"""The Optax optimiser and schedule that a recipe describes."""

import operator
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

import jax
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from train.recipe.sections import Optimizer, factors
from transformer.errors import UserError
from transformer.parts import Params, Spec
from transformer.sharding import partition
from transformer.trees import flatten, unflatten
from transformer.weights.layers import without_group
from transformer.weights.optimizing import decay_mask_of, muon_axes_of


def make_schedule(settings: Optimizer, steps: int) -> optax.Schedule:
    peak, warmup = settings.learning_rate, min(settings.warmup_steps, steps // 2)
    rise = optax.linear_schedule(peak / (warmup + 1), peak, max(1, warmup))
    if settings.schedule == "cosine":
        fall = optax.cosine_decay_schedule(peak, steps - warmup, settings.final_fraction)
    else:
        decay = min(round(steps * settings.decay_fraction), steps - warmup)
        fall = optax.linear_schedule(peak, peak * settings.final_fraction, max(1, decay), steps - warmup - decay)
    return optax.join_schedules([rise, fall], [warmup])


def make_optimizer(settings: Optimizer, steps: int, spec: Spec, mesh: Mesh) -> optax.GradientTransformation:
    optimizer = _adamw_or_muon(settings, steps, spec, mesh)
    if not settings.multipliers:
        return optimizer
    scales = multipliers_of(spec, factors(settings.multipliers))
    # The gradient of a weight that does not train must not count in the norm that is clipped.
    return optax.chain(_scale_by(jax.tree.map(bool, scales)), optimizer, _scale_by(scales))


def multipliers_of(spec: Spec, by_name: Mapping[str, float]) -> Params:
    """Each weight's factor. A name matches whole parts of a path, with * for anything, and the last match wins."""
    scales = dict.fromkeys(flatten(spec), 1.0)
    for name, factor in by_name.items():
        pattern = f"*/{name.strip('/')}/*"
        matched = [path for path in scales if any(fnmatchcase(f"/{x}/", pattern) for x in (path, without_group(path)))]
        if not matched:
            names = ", ".join(dict.fromkeys(without_group(path).rpartition("/")[0] or path for path in scales))
            raise UserError(f"optimizer.multipliers names {name!r}, which matches no weight that trains: {names}.")
        scales |= dict.fromkeys(matched, factor)
    if not any(scales.values()):
        raise UserError("optimizer.multipliers gives every weight 0, so nothing would train.")
    return unflatten(scales)


def _scale_by(scales: Params) -> optax.GradientTransformation:
    return optax.stateless(lambda updates, _: jax.tree.map(operator.mul, updates, scales))


def _adamw_or_muon(settings: Optimizer, steps: int, spec: Spec, mesh: Mesh) -> optax.GradientTransformation:
    schedule, mask, decay = make_schedule(settings, steps), decay_mask_of(spec), settings.weight_decay
    clip = optax.clip_by_global_norm(settings.clip) if settings.clip else optax.identity()
    if settings.name == "adamw":
        return optax.chain(clip, optax.adamw(schedule, settings.beta1, settings.beta2, weight_decay=decay, mask=mask))
    # Optax's own Muon gives its AdamW half no decay mask, so the two halves are joined here.
    axes = muon_axes_of(spec)
    labels = jax.tree.map(lambda _, found: "adam" if found is None else "muon", spec, axes)

    def matrix_axes(tree: Any) -> Any:
        return jax.tree.map(lambda x: optax.contrib.MuonDimensionNumbers(x.ndim - 2, x.ndim - 1), tree)

    muon = optax.chain(
        _by_layer(mesh),
        optax.contrib.scale_by_muon(beta=settings.beta1, weight_dimension_numbers=matrix_axes),
        _by_layer(mesh),
        # An orthogonal [m, n] update has RMS 1/sqrt(max(m, n)); AdamW's is about 0.2 (Liu et al., 2025).
        optax.stateless_with_tree_map(lambda update, _: update * (0.2 * max(update.shape[-2:]) ** 0.5)),
    )
    both = optax.partition({"muon": muon, "adam": optax.scale_by_adam(settings.beta1, settings.beta2)}, labels)
    return optax.chain(clip, both, optax.add_decayed_weights(decay, mask), optax.scale_by_learning_rate(schedule))


def _by_layer(mesh: Mesh) -> optax.GradientTransformation:
    """Give each device whole layers to orthogonalise, where they would all repeat the same work."""

    def place(update: jax.Array, _: Any) -> jax.Array:
        spec = partition(mesh, update.shape, ("batch",))
        return (
            update if spec == PartitionSpec() else jax.lax.with_sharding_constraint(update, NamedSharding(mesh, spec))
        )

    return optax.stateless_with_tree_map(place)
