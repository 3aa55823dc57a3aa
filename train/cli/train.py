"""Train a model from scratch, fine-tune a pretrained one, or resume a run."""

import argparse
import contextlib
import errno
import itertools
import shlex
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from train.cli import options
from train.cli.help import Parser
from train.recipe.parts import read_reward
from train.recipe.reading import find_recipe
from train.recipe.schema import Recipe
from train.terminal import say, show
from transformer.errors import UserError

if TYPE_CHECKING:
    from train.run.result import Run
    from train.trainer import Trainer
    from transformer.model import Model
    from transformer.text.tokenizer import Tokenizer


def arguments(parser: Parser) -> None:
    options.add_recipe(parser)
    add = parser.add_argument_group("multi-host training").add_argument
    flags = [
        add("--distributed", action="store_true", help="join the Cloud TPU or Slurm job that this process runs in"),
        add("--coordinator", metavar="HOST:PORT", help="the address of process 0, to join the processes by hand"),
        add("--num-processes", type=int, metavar="N", help="with --coordinator, the number of processes"),
        add("--process-id", type=int, metavar="I", help="with --coordinator, this process's number, from 0"),
    ]
    parser.show_only_in_full(flags)


def run(args: argparse.Namespace) -> int:
    try:
        recipe, part_names = options.recipe(args)
    except UserError as error:
        if not _is_one_of_several(args):
            raise
        # The other hosts may have a sound recipe, and would wait five minutes for this one.
        say(f"{error} Joining the other processes, to end them too.")
        with _joined(args):
            raise
    file = find_recipe(options.recipe_name(args))
    if recipe.out is None:
        in_run = file.name == "recipe.toml" and file.with_name("run.json").exists()
        recipe = recipe.replace(out=file.parent if in_run else Path("runs", file.stem))
    import jax

    from train.process import set_up
    from transformer.storage.files import any_path

    any_path(recipe.out or "")  # a wrong bucket is refused before waiting for the other processes
    set_up(recipe)
    with _joined(args):
        recipe = options.with_parts(args, recipe, part_names)
        result = _train(recipe, args.reward)
    if jax.process_index() == 0:
        _conclude(recipe, result, args.parts, sample=jax.process_count() == 1)
    return 128 + result.interrupted if result.interrupted else 0


def _is_one_of_several(args: argparse.Namespace) -> bool:
    return args.distributed or (args.coordinator, args.num_processes, args.process_id) != (None, None, None)


def _joined(args: argparse.Namespace) -> contextlib.AbstractContextManager[None]:
    from train.devices.failures import ending_together
    from transformer.runtime import join_processes

    if _is_one_of_several(args):
        say("Waiting for all processes to join.")
        join_processes(args.coordinator, args.num_processes, args.process_id)
    return ending_together()


def _train(recipe: Recipe, reward_file: str | None) -> "Run":
    import jax

    from train.loop import run_recipe
    from train.tasks.custom import Custom

    try:
        return run_recipe(recipe, Custom(reward=read_reward(reward_file)), on_ready=_rehearse_sample)
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        is_connection = any(word in str(error) for word in ("Gloo", "NCCL", "UNAVAILABLE"))
        if not is_connection or not jax.distributed.is_initialized():
            raise
        lost = f"The connection to another process was lost ({str(error)[:200]}). If that failed, its error is above."
        raise OSError(errno.EIO, lost) from error


def _conclude(recipe: Recipe, result: "Run", parts: list[str], sample: bool) -> None:
    model, out = result.model, shlex.quote(str(recipe.out))
    if result.interrupted:
        say(f"Stopped at step {result.step}. Run the same command again to resume.")
        return
    if result.val_loss is not None:
        scores = [f"; {name} {value:.4f}" for name, value in result.val_metrics.items() if value is not None]
        show(f"Validation loss over the whole set: {result.val_loss:.4f}{''.join(scores)}")
    if model.tokenizer is None:
        say(f"Saved in {out}. Next, in Python: transformer.load({str(recipe.out)!r})")
        return
    if model.config.has_task_head:
        command = f"predict {out} --data FILE"
    elif recipe.objective == "contrastive":
        command = f"embed {out} --data FILE --out vectors.npy"
    else:
        command = _try_out(recipe, model, model.tokenizer, sample)
    command += "".join(f" --parts {shlex.quote(path)}" for path in parts)
    launched = Path(sys.argv[0])
    is_on_path = shutil.which("transformer") or launched.name != "transformer"
    program = "transformer" if is_on_path else shlex.quote(str(launched))
    say(f"Saved in {out}. Next:\n  {program} {command}")


def _try_out(recipe: Recipe, model: "Model", tokenizer: "Tokenizer", sample: bool) -> str:
    """Show a sample of a language model, and return the command that gives more."""
    out = shlex.quote(str(recipe.out))
    model.config = model.config.replace(attention="auto")  # a fused kernel chosen for training serves no cache
    asked = _first_prompt(recipe, model)
    prompt = _readable(tokenizer, *asked, "The", "the", "a")
    if model.config.encoder_layers:
        if sample:
            _show_pair(model, prompt)
        return f"generate {out} --prompt {shlex.quote(prompt)}"
    if not model.config.causal:
        return f"trace {out} {shlex.quote(prompt)}"
    if model.details.get("chats"):
        if sample:
            _show_reply(model, _readable(tokenizer, *asked, "Hello!"))
        return f"chat {out}"
    if sample:
        opening = _readable(tokenizer, *asked, "The" if recipe.init else "\n", " ")
        text = _sample(model, opening, 64 if recipe.init else 400, recipe.seed)
        show(f"\nSample:\n{(opening + text).strip()}\n")
    if tokenizer.settings.get("chat_template"):
        return f"chat {out}"
    return f"generate {out} --prompt {shlex.quote(prompt)} --max-new-tokens 300 --slide"


def _first_prompt(recipe: Recipe, model: "Model") -> list[str]:
    """A short one from the data, if it has any. It is only a suggestion."""
    from train.data.corpus import Corpus
    from train.data.pairs import PairCorpus
    from train.data.read import Reading
    from transformer.text.tokenizer import has_template

    with contextlib.suppress(UserError, OSError):
        kind = PairCorpus if model.config.encoder_layers else Corpus
        corpus = kind(recipe.val_data or recipe.data, Reading.of(recipe))
        for first in itertools.islice(corpus.documents(has_template(model.tokenizer)), 1):
            messages = [] if first.chat is None else first.chat.messages
            prompts = [first.prompt, *(message["content"] for message in messages if message["role"] == "user")]
            return [prompt for prompt in prompts if prompt and len(prompt) <= 200][:1]
    return []


def _sample(model: "Model", opening: str | list[int], count: int, seed: int) -> str:
    return model.generate([opening], max_new_tokens=count, temperature=0.8, top_k=40, seed=seed, slide=True)[0].text


def _rehearse_sample(trainer: "Trainer") -> None:
    """Compiling the closing sample is a tenth of a very small run, so an idle core does it meanwhile."""
    import jax

    from transformer.runtime import TINY_MODEL
    from transformer.weights.spec import count_params

    config, is_new = trainer.config, trainer.recipe.init is None
    writes = config.causal and config.has_head and not config.encoder_layers and trainer.initial.tokenizer is not None
    if trainer.has_idle_cores and is_new and writes and count_params(config) < TINY_MODEL:
        copy = jax.tree.map(lambda x: jax.device_put(jax.device_get(x).copy(), x.sharding), trainer.weights()[0])
        pool = ThreadPoolExecutor(1)
        pool.submit(_sample, trainer.model(copy), [0], config.max_len + 1, 0)  # the real one reports any fault
        pool.shutdown(wait=False)


def _show_pair(model: "Model", source: str) -> None:
    with contextlib.suppress(UserError):  # the source may be too long, and the run has ended well all the same
        (completion,) = model.generate(source, max_new_tokens=min(64, model.config.max_len - 1), temperature=0)
        show(f"\nSample:\nSource: {source}\nOutput: {completion.text}\n")


def _show_reply(model: "Model", question: str) -> None:
    with contextlib.suppress(UserError):  # it may not fit the context
        (reply,) = model.generate(question, chat=True, temperature=0)
        show(f"\nSample:\n> {question}\n{reply.text}\n")


def _readable(tokenizer: "Tokenizer", *prompts: str) -> str:
    """The first prompt that a tokenizer can read. A character tokenizer knows only its corpus."""
    for prompt in prompts:
        with contextlib.suppress(UserError):
            if tokenizer.encode(prompt):
                return prompt
    return tokenizer.decode([0])
