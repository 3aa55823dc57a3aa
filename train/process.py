"""Setting up the process for a recipe. All of it must come before JAX starts, and none of it can be undone."""

from train.garbage import collect_rarely
from train.recipe.schema import Recipe
from transformer import runtime
from transformer.errors import UserError

LARGE_SCRATCH = 48 * 2**20  # glibc reuses blocks of up to 32 MiB by itself


def split_cpu(recipe: Recipe) -> None:
    """One CPU device for each core, or as many as the recipe asks for. This is all that `fit` sets up."""
    if not runtime.set_cpu_devices(recipe.cpu_devices) and recipe.cpu_devices:
        raise UserError("JAX has already started, so cpu_devices cannot change. Set JAX_NUM_CPU_DEVICES instead.")


def set_up(recipe: Recipe) -> None:
    """For a process that is ours alone: also its allocator, its garbage collector and the compilation cache."""
    collect_rarely()
    model = recipe.model
    tokens = recipe.batch_size // recipe.micro_batches * model.max_len
    layers = model.num_layers + model.encoder_layers
    scratch = 110 * tokens * layers * model.d_model / runtime.usable_cores()  # bytes per core, roughly
    if (recipe.init or scratch > LARGE_SCRATCH) and not runtime.has_started():
        runtime.keep_freed_memory()
    split_cpu(recipe)
    runtime.use_compilation_cache()
