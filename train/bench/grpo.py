"""A whole GRPO step, from sampling to the update: ours, and that of TRL's GRPOTrainer with the same settings."""

import queue
import re
import threading
from typing import Any

from train.bench.worker import Workload, repeated

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, GENERATIONS, NEW_TOKENS = 8, 8, 32
REPLIES = PROMPTS * GENERATIONS
RATE = 1e-7  # so low that the replies stay as long as they were
STEPS = 10_000  # more than any race takes


def records() -> list[dict[str, Any]]:
    pairs = [(10 + 37 * n % 90, 10 + 53 * n % 89) for n in range(800)]
    return [
        {"prompt": [{"role": "user", "content": f"Which is larger, {a} or {b}?"}], "answer": max(a, b)}
        for a, b in pairs
    ]


def reward(completions: list[Any], answer: list[int], **fields: Any) -> list[float]:
    found = [re.findall(r"\d+", completion[0]["content"])[:1] for completion in completions]
    return [float(numbers == [str(wanted)]) for numbers, wanted in zip(found, answer, strict=True)]


def ours() -> Workload:
    import jax

    from train.devices.cost import flops_per_token
    from train.process import set_up
    from train.recipe.schema import Recipe
    from train.tasks.custom import Custom
    from train.trainer import Trainer

    sizes: dict[str, Any] = dict(batch_size=REPLIES, generations=GENERATIONS, max_new_tokens=NEW_TOKENS, steps=STEPS)
    recipe = Recipe(init=MODEL, objective="grpo", dtype="float32", **sizes)
    recipe = recipe.replace(data=records(), optimizer={"learning_rate": RATE})
    set_up(recipe)
    trainer = Trainer(recipe, Custom(reward=reward))
    trainer.prepare(trainer.new_state, trainer.batch(0))
    steps = iter(range(STEPS))

    def step() -> Any:
        return trainer.step(trainer.layout.place(trainer.rollouts(next(steps)).batch))

    tokens = sum(map(len, trainer.rollouts(0).replies))
    flops = tokens * flops_per_token(trainer.config, NEW_TOKENS) * 4 / 3  # each is also sampled
    facts = {"device": jax.devices()[0].device_kind, "tokens": tokens, "flops": flops}
    return Workload(repeated(step, jax.block_until_ready), None, facts)


def trl(folder: str) -> Workload:
    """Its own loop, which waits between steps. Gradient checkpointing, a default that would slow it, is off."""
    import datasets
    import torch
    import transformers
    from trl import GRPOConfig, GRPOTrainer

    from transformer.runtime import usable_cores

    torch.set_num_threads(usable_cores())
    may_step, ended = threading.Semaphore(0), queue.SimpleQueue[BaseException | None]()

    class Turns(transformers.TrainerCallback):
        def on_step_begin(self, *arguments: Any, **more: Any) -> None:
            may_step.acquire()

        def on_step_end(self, *arguments: Any, **more: Any) -> None:
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            ended.put(None)

    settings = GRPOConfig(
        folder,
        per_device_train_batch_size=REPLIES,
        num_generations=GENERATIONS,
        max_completion_length=NEW_TOKENS,
        learning_rate=RATE,
        max_steps=STEPS,
        gradient_checkpointing=False,
        bf16=False,
        model_init_kwargs={"dtype": "float32"},
        use_cpu=not torch.cuda.is_available(),
        report_to="none",
        save_strategy="no",
    )
    trainer = GRPOTrainer(MODEL, reward, settings, datasets.Dataset.from_list(records()), callbacks=[Turns()])

    def train() -> None:
        try:
            trainer.train()
        except BaseException as error:
            ended.put(error)

    def step() -> None:
        may_step.release()
        if error := ended.get():
            raise error

    threading.Thread(target=train, daemon=True).start()
    return Workload(repeated(step))
