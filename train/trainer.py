"""Trainer: a recipe made ready to step. It knows nothing of run folders, logs or signals."""

import collections
import math
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
import optax

from train.devices import cost
from train.devices.layout import make_layout
from train.devices.probe import with_sound_kernel
from train.recipe import idle
from train.recipe.schema import Recipe
from train.start.feed import Corpus, open_corpus, own_batch
from train.start.model import open_start
from train.step import Loss, Program, State
from transformer import runtime
from transformer.devices import chip_of_device
from transformer.errors import UserError
from transformer.model import Model
from transformer.parts import Params
from transformer.profiling import program_bytes
from transformer.storage.run_folder import RunFolder

# Steps that may wait on the devices. With a full queue, XLA's CPU collectives can deadlock.
MAX_QUEUED = 8
LARGE_SCRATCH = 48 * 2**20  # glibc reuses blocks of up to 32 MiB by itself


def set_up(recipe: Recipe) -> None:
    """Prepare this process for a recipe. The parts that must come before JAX starts are skipped after it."""
    model, tokens = recipe.model, recipe.batch_size // recipe.micro_batches * recipe.model.max_len
    scratch = 110 * tokens * model.num_layers * model.d_model / runtime.usable_cores()  # bytes per core, roughly
    if (recipe.init or scratch > LARGE_SCRATCH) and not runtime.has_started():
        runtime.keep_freed_memory()
    if not runtime.set_cpu_devices(recipe.cpu_devices) and recipe.cpu_devices:
        raise UserError("JAX has already started, so cpu_devices cannot change. Set JAX_NUM_CPU_DEVICES instead.")
    runtime.use_compilation_cache()


class Trainer:
    def __init__(
        self,
        recipe: Recipe,
        loss: Loss | None = None,
        optimizer: optax.GradientTransformation | None = None,
        batches: Callable[[int], Any] | None = None,
        folder: RunFolder | None = None,
    ) -> None:
        """Reads the data and checks the settings. It allocates no weights, and compiles only a kernel's check."""
        self.recipe, self.batches = recipe, batches
        chip = chip_of_device(jax.local_devices()[0])
        self.start = open_start(recipe, chip, folder)
        self.backend = cost.training_backend(self.start.config, self.start.length, chip)
        self.corpus: Corpus | None = None
        self.batch_size, self.length = recipe.batch_size, self.start.length
        if batches is not None:
            first = own_batch(batches, 0, self.start.config)
            shape = (
                first["tokens"] if isinstance(first, dict) and "tokens" in first else jax.tree.leaves(first)[0]
            ).shape
            self.batch_size, self.length = shape[0], math.prod(shape[1:2])
        own_rows = None if batches is None else self.batch_size
        idle.report_unused(
            recipe, self.start.config, loss=loss is not None, optimizer=optimizer is not None, rows=own_rows
        )
        self._make_layout(may_fill=loss is None and batches is None)  # a wrong mesh need not wait for tokenising
        if batches is None or recipe.data:
            self.corpus, self.start = open_corpus(recipe, self.start, folder)
        elif recipe.val_data or recipe.tokenizer not in (None, "char"):
            raise UserError("With your own batches, val_data and tokenizer also need recipe.data.")
        self.config = self.start.config
        self._make_layout(may_fill=loss is None and batches is None)
        self._check_kernel(first if batches is not None else None)
        self.program = Program(recipe, self.config, self.mesh, loss, optimizer)
        cost.require_fit(
            "the model with its optimiser's state", cost.bytes_per_device(self.program.abstract), self.mesh
        )
        # The estimate is rough, so only a hopeless batch is refused here. The compiler's count decides later.
        activations = cost.activation_bytes(self.config, self.length, self.layout, self.backend[0])
        cost.require_fit("even a quarter of a batch's activations", activations // 4, self.mesh)
        self.state: State = {}
        self.queued: collections.deque[jax.Array] = collections.deque()
        self.frozen: Params | None = None

    def _make_layout(self, may_fill: bool) -> None:
        recipe, config = self.recipe, self.start.config
        self.layout = make_layout(recipe.mesh, self.batch_size, recipe.micro_batches, config, jax.devices(), may_fill)
        self.mesh = self.layout.mesh

    def _check_kernel(self, own: Any) -> None:
        """`own` is a batch of the user's, if there are any. It shows which masks the kernel will meet."""
        batch = own if own is not None or self.corpus is None else self.corpus.rows(0, 1, 0, np.zeros(1, int))
        inputs = batch.keys() if isinstance(batch, Mapping) else ()
        self.config, fault = with_sound_kernel(self.config, self.length, inputs, self.mesh)
        if fault is not None:
            self.backend = (self.config.attention, fault)

    @property
    def validates(self) -> bool:
        return self.corpus is not None and self.corpus.val is not None

    def batch(self, step: int) -> Any:
        """The batch of step number `step`, counted from 0, on its devices."""
        if self.batches is not None:
            whole = own_batch(self.batches, step, self.config, self.batch_size)
            return self.layout.place(lambda rows: jax.tree.map(lambda x: x[rows], whole))
        corpus = self.corpus
        assert corpus is not None
        return self.layout.place(lambda rows: corpus.rows(self.recipe.seed, self.batch_size, step, rows))

    def new_state(self) -> tuple[State, Params | None]:
        pretrained = None if self.start.read is None else self.start.read("float32", self.mesh)
        return (self.program.init(None), pretrained) if self.recipe.lora_rank else (self.program.init(pretrained), None)

    def prepare(self, make_state: Callable[[], tuple[State, Params | None]], batch: Any) -> None:
        """Compile the step on a thread of its own while the state is made or read."""
        program = self.program
        lowered = program.step.lower(program.abstract, program.abstract_frozen, batch, program.seed, np.True_)
        with ThreadPoolExecutor(1) as pool:
            compiling = pool.submit(lowered.compile)
            self.state, self.frozen = make_state()
            if self.validates:
                self.validate(1)  # so that its compilation, too, shares the wait
            self.compiled = compiling.result()
        cost.require_fit("a training step", program_bytes(self.compiled), self.mesh)

    def step(self, batch: Any, live: bool = True) -> dict[str, jax.Array]:
        """Start one step, and return without waiting for it."""
        self.state, measured = self.compiled(self.state, self.frozen, batch, self.program.seed, np.bool_(live))
        self.queued.append(measured["loss"])
        if len(self.queued) > MAX_QUEUED:
            self.queued.popleft().block_until_ready()
        return measured

    def validate(self, windows: int | None = None) -> float | None:
        """The loss per counted token on the validation split, or on that many windows of it."""
        total, waiting = np.zeros(2), []
        for batch in self.corpus.validation(self.layout, windows) if self.corpus else ():
            waiting.append(self.program.score(self.state["weights"], self.frozen, batch))
            if len(waiting) > MAX_QUEUED:
                total += np.asarray(waiting.pop(0))
        total += sum(map(np.asarray, waiting))
        return float(total[0] / total[1]) if total[1] else None

    def is_sound(self, batch: Any) -> bool:
        """Whether training could go on from here: an update can leave the weights finite and yet useless."""
        # One batch may be at fault itself, so the first batch gets a say too.
        return bool(self.step(batch, live=False)["finite"] or self.step(self.batch(0), live=False)["finite"])

    def model(self) -> Model:
        params = self.program.params(self.state, self.frozen)
        small = jax.default_backend() == "cpu" or all(x.is_fully_replicated for x in jax.tree.leaves(params))
        if jax.process_count() == 1 and small:
            params = jax.device_put(params, jax.local_devices()[0])  # so that it mixes with the caller's arrays
        return Model(params, self.config, self.start.tokenizer, details=self.start.details)
