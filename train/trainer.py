"""Trainer: a recipe's state on its devices, ready to step. It knows nothing of run directories, logs or signals."""

import collections
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from train.branching import open_run_or_parent
from train.data.rollouts import Rollouts
from train.devices import cost
from train.devices.cpu_tuning import CpuSettings, choose_cpu_settings
from train.devices.layout import Layout, make_layout
from train.devices.micro_batches import choose_micro_batches
from train.devices.prefetch import DEPTH, Prefetch, SegmentBound
from train.devices.probe import with_sound_kernel
from train.initial_model import open_initial_model, read_weights
from train.recipe import unused_settings
from train.recipe.schema import Recipe, given_keys
from train.recipe.tasks import filled, with_steps
from train.step import State, StepFunctions
from train.tasks.base import choose_task
from train.tasks.custom import Custom, CustomTask
from train.tasks.on_policy import OnPolicyTask
from transformer.devices import chip_of_device
from transformer.kernels.cudnn_packed import can_pack, usual_segments
from transformer.model import Model
from transformer.parts import Params
from transformer.profiling import bytes_per_device, program_bytes
from transformer.storage.bucket import is_url
from transformer.storage.placing import cast
from transformer.storage.run_folder import RunFolder
from transformer.storage.stored import TRAINED
from transformer.weights import lora

# Steps that may wait on the devices. With a full queue, XLA's CPU collectives can deadlock.
MAX_QUEUED = 8


class Trainer:
    def __init__(self, recipe: Recipe, own: Custom | None = None, folder: RunFolder | None = None) -> None:
        """Open the model, then the task's data, and build the step. It allocates no weights, and compiles little."""
        self.own, self.cpu, self.stored = own or Custom(), CpuSettings(), open_run_or_parent(folder, recipe)
        self.chip = chip_of_device(jax.local_devices()[0])
        self.initial = open_initial_model(recipe, self.chip, self.stored, self.own.given)

        self.task = self._built_in = choose_task(recipe, self.initial.config)
        self.recipe = self.task.recipe
        self.task.take_reward(self.own.reward)
        self.on_policy = self.task if isinstance(self.task, OnPolicyTask) else None  # if it samples its batches
        if self.own.given:
            self.task = CustomTask(self.task, self.own, self.initial.config)
        self.batch_size, self.length = self.task.batch_shape(self.initial)
        unused_settings.report_unused(self.recipe, self.initial.config, self.own.given, self.batch_size)
        self._make_layout(may_fill=True)  # a wrong mesh need not wait for tokenising
        self.data, self.initial = self.task.open(self.initial, self.stored)
        self.length = self.task.batch_shape(self.initial)[1]  # the data may have changed it

        self._fit_recipe_to_data()
        self._build_step()
        self.state: State = {}
        self.frozen: Params | None = None
        self.queued: collections.deque[Any] = collections.deque()
        self.programs: dict[Any, jax.stages.Compiled] = {}  # the step, for each shape of batch
        self._validation_ready: Future[Any] | None = None

    def _fit_recipe_to_data(self) -> None:
        """Fill in the length, the micro-batches and the steps that the user left open."""
        window = max(self.initial.length, self.initial.source_length or 0)
        self.backend = cost.training_backend(self.initial.config, window, self.chip)
        if self.recipe.init is not None and "model.max_len" not in given_keys(self.recipe):
            self._follow_length(window)
        if self.recipe.epochs is not None or self.recipe.init is not None:
            self._count_steps()

    def _build_step(self) -> None:
        """Choose the mesh and the attention kernel, and refuse what cannot fit in memory."""
        may_fill = self.task.takes_fillers(self.initial.config)
        self.layout = self._make_layout(may_fill)
        inputs = self.data.example.keys() if isinstance(self.data.example, Mapping) else ()
        source_length = self.initial.source_length
        longest = max(self.length, source_length or 0)
        self.config, fault = with_sound_kernel(self.initial.config, longest, inputs, self.mesh)
        if fault is not None:
            self.backend = (self.config.attention, fault)
        self.functions = self._make_functions()
        cost.require_fit("the model with its optimiser's state", bytes_per_device(self.functions.abstract), self.mesh)
        # The estimate is rough, so only a hopeless batch is refused here. The compiler's count decides later.
        activations = cost.activation_bytes(self.config, self.length, self.layout, self.backend[0], source_length)
        activations = activations * self.task.micro_batches() // self.recipe.micro_batches  # it may split itself
        cost.require_fit("even a quarter of a batch's activations", activations // 4, self.mesh)
        if self.chip.platform == "cpu" and (measured := self._cpu_settings()) != self.cpu:
            self.cpu = measured
            self.layout = self._make_layout(may_fill)
            self.functions = self._make_functions()
        self._read = self._reader(is_packed="segment_ids" in inputs)

    @property
    def mesh(self) -> Mesh:
        return self.layout.mesh

    @property
    def row_shape(self) -> tuple[int, ...]:
        """The tokens of a row in the widest batch: [T], or [texts, T] if an example has several texts."""
        return (self.length,) if self.own.batches is not None else self.data.example["tokens"].shape[1:]

    def _make_functions(self) -> StepFunctions:
        return StepFunctions(self.recipe, self.config, self.mesh, self.task, self.own.optimizer, self.cpu.library)

    def _cpu_settings(self) -> CpuSettings:
        stored = self.stored.record.get("execution")
        return choose_cpu_settings(self.recipe, self.initial.config, (self.batch_size, self.row_shape[-1]), stored)

    def _reader(self, is_packed: bool) -> Callable[[int], Any]:
        """The user's own `batches` stay on the caller's thread, and a CPU has no core to spare for a local disk."""
        read: Callable[[int], Any] = self._read_batch
        is_remote = any(map(is_url, self.recipe.data))
        if self.own.batches is None and (is_remote or self.chip.platform != "cpu"):
            read = Prefetch(read, self.recipe.steps, threads=DEPTH if is_remote else 1)
        if is_packed and self.task.takes_max_segments and "cudnn" in self.backend[0] and can_pack(self.chip):
            read = SegmentBound(read, self.recipe.steps, usual_segments(self.length))
        return read

    def _follow_length(self, window: int) -> None:
        """The recipe records the length that the data chose, and takes a batch in as many parts as that needs."""
        recipe = self.recipe
        if window != min(recipe.model.max_len, self.initial.config.max_len):
            recipe = filled(recipe, {"model.max_len": window})
        is_open = recipe.micro_batches == 1 and "micro_batches" not in given_keys(recipe)
        if is_open and self.own.batches is None and self.own.loss is None:  # the user's loss may need the whole batch
            parts = self.stored.record.get("execution", {}).get("micro_batches")
            if parts is None or recipe.batch_size % parts:
                texts_per_row = math.prod(self.row_shape[:-1])
                parts = choose_micro_batches(recipe, self.initial, self.backend[0], texts_per_row)
            recipe = filled(recipe, {"micro_batches": parts})
        self.recipe = self.task.recipe = self._built_in.recipe = recipe

    def _count_steps(self) -> None:
        """The user's own batches have no passes, so they keep the recipe's steps."""
        if self.own.batches is None or self.recipe.epochs is not None:
            whole, epoch = (rows / self.batch_size for rows in (self.data.rows_to_read_all, self.data.train_rows))
            self.recipe = with_steps(self.recipe, epoch, whole, self.stored.record.get("steps"))
        if self.stored.is_new_or_branch:
            unused_settings.report_steps(self.recipe)

    def _make_layout(self, may_fill: bool) -> Layout:
        parts, config = self.task.micro_batches(), self.initial.config
        config = config.replace(vocab_size=config.vocab_size or 2)  # a part may need one before the data has given it
        return make_layout(
            self.recipe.mesh, self.batch_size, parts, config, jax.devices(), may_fill, self.cpu.one_device
        )

    def batch(self, step: int) -> Any:
        """The batch of step number `step`, counted from 0, on its devices."""
        return self._read(step)

    def _read_batch(self, step: int) -> Any:
        return self.layout.place(lambda rows: self.data.rows(self.recipe.seed, self.batch_size, step, rows))

    def new_state(self) -> tuple[State, Params | None]:
        """The state, and the frozen weights."""
        pretrained = read_weights(self.initial, self.recipe, self.mesh)
        state, frozen = self.functions.start(pretrained, self.task.extra_values())
        return state, self.with_given_weights(frozen)

    def with_given_weights(self, frozen: Params | None) -> Params | None:
        """The model's frozen weights, and those that the task brings."""
        return (frozen or {}) | self.task.frozen_values(self.config, self.mesh) or None

    def rollouts(self, step: int) -> Rollouts:
        """The replies that step number `step` trains on, sampled with the weights as they are."""
        assert self.on_policy is not None
        return self.on_policy.rollouts(self._policy(self.state["weights"]), step)

    def _policy(self, weights: Params) -> Model:
        """In bfloat16, adapters stay apart, since merging would round away their small changes."""
        dtype = self.config.dtype
        merge = lora.merge if dtype == "float32" and self.chip.platform == "cpu" else lora.attach
        params = self._gathered(self.functions.merged(weights, self.frozen, merge)[0])
        return Model(cast(params, dtype), self.config.replace(attention="auto"), self.initial.tokenizer)

    def prepare(self, make_state: Callable[[], tuple[State, Params | None]], batch: Any) -> None:
        """Compile the step on a thread of its own while the state is made or read."""
        pool = ThreadPoolExecutor(1)
        compiling = pool.submit(self._lower(batch).compile)
        try:
            self.state, self.frozen = make_state()
            for val_batch in itertools.islice(self.data.validation(self.layout), 1):
                validate, arguments = self.functions.validate, (self.state["weights"], self.frozen, val_batch)
                if self.has_idle_cores:  # it is traced now, so that a mistake shows, and compiled beside the steps
                    self._validation_ready = pool.submit(validate.lower(*arguments).compile)
                else:
                    jax.block_until_ready(validate(*arguments))
            self._keep(batch, compiling.result())
        finally:
            pool.shutdown(wait=False)

    @property
    def has_idle_cores(self) -> bool:
        return self.mesh.size == 1 < jax.local_device_count() and jax.default_backend() == "cpu"

    def _lower(self, batch: Any) -> jax.stages.Lowered:
        functions = self.functions
        return functions.step.lower(functions.abstract, functions.abstract_frozen, batch, functions.seed, np.True_)

    def _keep(self, batch: Any, program: jax.stages.Compiled) -> None:
        cost.require_fit("a training step", program_bytes(program), self.mesh)
        self.programs[_shapes(batch)] = program

    def step(self, batch: Any, live: bool = True) -> dict[str, Any]:
        """Start one step, and return without waiting for it. A new shape of batch is compiled first."""
        shapes = _shapes(batch)
        if shapes not in self.programs:
            self._keep(batch, self._lower(batch).compile())
        program = self.programs[shapes]
        self.state, measured = program(self.state, self.frozen, batch, self.functions.seed, np.bool_(live))
        self.queued.append(measured["loss"])
        if len(self.queued) > MAX_QUEUED:
            self.queued.popleft().block_until_ready()
        return measured

    @property
    def unfinished_steps(self) -> int:
        return sum(not loss.is_ready() for loss in self.queued)

    def score(self, limit: int | None = None, ema: bool = False) -> dict[str, float]:
        """The "loss" and the metrics of the validation batches, or of `limit` rows. Empty if nothing counts."""
        if self._validation_ready is not None:
            self._validation_ready.result()
        weights = self.state["ema" if ema else "weights"]

        def score(batches: Iterable[Any]) -> dict[str, float]:
            return self.task.validate(self._validation_outputs(weights, batches))

        if self.on_policy is None:
            return score(self.data.validation(self.layout, limit))
        return self.on_policy.score_held_out(self._policy(weights), limit, lambda x: score(x.batches(self.layout)))

    def _validation_outputs(self, weights: Params, batches: Iterable[Any]) -> Iterator[Any]:
        started: collections.deque[Any] = collections.deque()
        for batch in batches:
            started.append(self.functions.validate(weights, self.frozen, batch))
            if len(started) > MAX_QUEUED:
                yield jax.device_get(started.popleft())
        yield from jax.device_get(list(started))

    def is_sound(self, batch: Any) -> bool:
        """Whether training could go on from here: an update can leave the weights finite and yet useless."""
        # One batch may be at fault itself, so the first batch gets a say too.
        return bool(self.step(batch, live=False)["finite"] or self.step(self.batch(0), live=False)["finite"])

    def weights(self, last: bool = False, ema: bool = False) -> tuple[Params, Params]:
        """The model's weights, with any adapters merged in, and the extra weights. No step can follow the `last`."""
        merge = lora.merge_in_place if last else lora.merge
        return self._gathered(self.functions.merged(self.state["ema" if ema else "weights"], self.frozen, merge))

    def _gathered(self, weights: Any) -> Any:
        small = jax.default_backend() == "cpu" or all(x.is_fully_replicated for x in jax.tree.leaves(weights))
        if jax.process_count() == 1 and small:
            # So that they mix with the caller's arrays. Put on a bare device, their type would still name the mesh.
            return jax.device_put(weights, jax.sharding.make_single_device_sharding(jax.local_devices()[0]))
        return weights

    def model(self, params: Params) -> Model:
        return Model(params, self.config, self.initial.tokenizer, details=self.initial.details | {TRAINED: True})


def _shapes(batch: Any) -> Hashable:
    leaves, structure = jax.tree.flatten(batch)
    return structure, *(x.shape for x in leaves)
