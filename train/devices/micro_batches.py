"""How many parts a fine-tune's batch needs to fit in memory, once the data has chosen its length."""

import jax

from train.devices import cost
from train.devices.layout import Layout, batch_ways, make_layout
from train.initial_model import InitialModel
from train.recipe.schema import Recipe
from train.recipe.sections import MeshSizes
from transformer.weights.spec import count_params

MEMORY_SHARE = 0.6  # of a device's memory. The estimate is rough, and a host has other uses for its own


def choose_micro_batches(recipe: Recipe, initial: InitialModel, backend: str, texts_per_row: int) -> int:
    """The fewest that fit by the estimate, or else the most that leave every device a row."""

    def layout_of(parts: int) -> Layout:
        return make_layout(recipe.mesh, recipe.batch_size, parts, initial.config, jax.devices())

    def fits(layout: Layout) -> bool:
        activations = cost.activation_bytes(initial.config, initial.length, layout, backend, initial.source_length)
        limit = cost.device_memory(layout.mesh)
        weights = _weight_bytes(recipe, initial) * layout.mesh.shape["data"] / layout.mesh.size
        return limit is None or texts_per_row * activations <= MEMORY_SHARE * (limit - weights)

    mesh_follows_rows = jax.default_backend() == "cpu" and jax.process_count() == 1 and recipe.mesh == MeshSizes()
    ways = 1 if mesh_follows_rows else batch_ways(layout_of(1).mesh)
    choices = [1, *(parts for parts in range(2, recipe.batch_size + 1) if recipe.batch_size % (parts * ways) == 0)]
    return next((parts for parts in choices if fits(layout_of(parts))), choices[-1])


def _weight_bytes(recipe: Recipe, initial: InitialModel) -> int:
    """The frozen weights, or else the weights with their gradients, two moments and any reference or EMA."""
    if recipe.lora_rank:
        return count_params(initial.config) * (1 if recipe.quantize == "int8" else 4)
    copies = 4 + (recipe.objective == "preference" or recipe.kl_penalty > 0) + (recipe.ema_decay > 0)
    return count_params(initial.config) * 4 * copies
