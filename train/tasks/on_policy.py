"""What the tasks share in which a model trains on its own replies: prompts, sampling, and the pass over the replies."""

import abc
import dataclasses
import json
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from train.data import chats
from train.data.chats import Chat
from train.data.conll import as_sentences
from train.data.documents import prompt_fields, read_prompts
from train.data.read import Table
from train.data.rollouts import PromptDataset, Rollouts, reply_width
from train.data.tally import Note
from train.data.windows import scramble
from train.initial_model import InitialModel
from train.recipe.schema import Recipe
from train.stored_run import StoredRun
from train.tasks.base import mixes_rows
from train.tasks.examples import Encoded, Example, RecordTask
from transformer.config import Config, require_vocabulary_head
from transformer.errors import UserError
from transformer.functional.cache import require_causal
from transformer.functional.forward import forward
from transformer.functional.new_cache import init_cache
from transformer.inference.completions import Completion
from transformer.model import Model
from transformer.parts import Params
from transformer.sharding import splitting
from transformer.text.tokenizer import has_template

LONGEST_SHARED = 256  # tokens of replies that read a shared prompt; longer ones gain more from flash attention
ScoreRollouts = Callable[[Rollouts], dict[str, float]]  # the task's loss and metrics, computed on the devices


class OnPolicyTask(RecordTask):
    """An example's text is its prompt, its label that prompt as the record has it, and its target the prompt's ids."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        assert recipe.generations is not None and recipe.max_new_tokens is not None  # `with_task_defaults` set them
        self.generations, self.max_new_tokens = recipe.generations, recipe.max_new_tokens

    @abc.abstractmethod
    def score_replies(self, policy: Model, examples: Sequence[Example], loss_of: ScoreRollouts) -> dict[str, float]:
        """The "loss" and the metrics of one reply to each of these prompts."""

    def with_rewards(self, rollouts: Rollouts, examples: Sequence[Example], replies: Sequence[Completion]) -> Rollouts:
        """What the host adds to a step's rollouts before they train."""
        return rollouts

    def check(self, config: Config) -> None:
        super().check(config)
        what = f"The {self.recipe.objective} objective"
        require_vocabulary_head(config, what)
        require_causal(config, what)
        if self.recipe.batch_size % self.generations:
            raise UserError(
                f"batch_size counts replies, so generations={self.generations} must divide "
                f"batch_size={self.recipe.batch_size}."
            )

    def open(self, initial: InitialModel, stored: StoredRun) -> tuple[PromptDataset, InitialModel]:  # type: ignore[override]
        self.bind(initial, initial.limit)  # how a record is read depends on the tokenizer's chat template
        prompts, initial = super().open(initial, stored)
        stand_in = self.stand_in(prompts.widths[-1], self.max_new_tokens)
        self.data = PromptDataset(prompts, self.generations, stand_in)
        return self.data, initial

    def stand_in(self, prefix: int, width: int) -> Rollouts:
        """One made-up reply, which gives a batch its shapes before there are weights to sample with."""
        return Rollouts([[0]], [[0] * width], (prefix, width))

    def examples_in_batch(self) -> int:
        return self.recipe.batch_size // self.generations

    def read(self, table: Table, note: Note, labelled: bool) -> Iterator[Example]:
        field = prompt_fields(as_sentences(table))[0]
        for record, prompt in read_prompts([table], has_template(self.tokenizer)):
            if isinstance(prompt, str) and not prompt.strip():
                note("Skipped {} records with no prompt", record.where)
            elif isinstance(prompt, Chat) and chats.is_chat(record, field):
                yield Example(record, (prompt,), prompt.messages)
            else:
                yield Example(record, (prompt,), chats.prompt_text(record, field))

    def adapt(self, examples: Sequence[Example], initial: InitialModel, stored: StoredRun) -> InitialModel:
        self.forms = {"in the chat template" if _is_chat(each) else "as plain text" for each in examples}
        return initial.trained_on_chats() if any(map(_is_chat, examples)) else initial

    def target(self, example: Example, note: Note) -> Int[np.ndarray, " T"] | None:
        """A prompt is never cut, since the model would then answer another question than the one that is scored."""
        (prompt,) = example.texts
        try:
            if isinstance(prompt, Chat):
                ids = self.tokenizer.encode_chat(prompt.messages, **prompt.variables)
            else:
                ids = self.tokenizer.wrapping[0] + self.tokenizer.encode(prompt)
        except UserError as error:
            raise UserError(f"{example.where}: {error}") from None
        if not 0 < len(ids) <= self._context - self.max_new_tokens:
            note(f"Skipped {{}} records: {self._too_long}", example.where)
            return None
        return np.array(ids, np.int32)

    @property
    def _context(self) -> int:
        return self.limit or self.config.max_len

    @property
    def _too_long(self) -> str:
        return f"the prompt and max_new_tokens={self.max_new_tokens} do not fit in a context of {self._context} tokens"

    def why_skipped(self) -> str:
        return f"{self._too_long}. Lower --max-new-tokens"

    def split_keys(self, examples: Sequence[Example]) -> tuple[list[str], list[str], Sequence[Hashable]]:
        prompts = [json.dumps(each.texts[0].messages if _is_chat(each) else each.texts[0]) for each in examples]
        return prompts, prompts, [0] * len(examples)

    def content(self, example: Example) -> Any:
        """Not the other fields, so that a run which one of them has stopped can go on once it is fixed."""
        return example.target

    def encode(self, examples: Sequence[Example], limit: int | None, note: Note) -> list[Encoded]:
        return [Encoded(example, [{"tokens": example.target}]) for example in examples]

    def fit_to(
        self, training: Sequence[Encoded], val: Sequence[Encoded], initial: InitialModel, stored: StoredRun
    ) -> InitialModel:
        return initial.fitted(self.longest((*training, *val)))

    def longest(self, prompts: Iterable[Encoded]) -> int:
        """The most tokens that a prompt and its reply may have."""
        return self.max_new_tokens + max(len(each.example.target) for each in prompts)

    def remark(self) -> str:
        return f"read {' or '.join(sorted(self.forms))}"

    def settings(self) -> dict[str, Any]:
        return {name: getattr(self.recipe, name) for name in ("generations", "max_new_tokens", "temperature")}

    def sample(self, policy: Model, examples: Sequence[Example], seed: int) -> list[Completion]:
        """From the whole distribution, which is what the loss assumes. No setting of a model directory narrows it."""
        settings: dict[str, Any] = {"max_new_tokens": self.max_new_tokens, "temperature": self.recipe.temperature}
        prompts = [example.target.tolist() for example in examples]
        return policy.generate(prompts, seed=seed, folder_settings=False, **settings)

    def rollouts(self, policy: Model, step: int) -> Rollouts:
        """A pure function of the weights, the seed and the step, so a run resumes to the same bits."""
        numbers = self.data.chosen(self.recipe.seed, self.recipe.batch_size, step)
        examples = [self.owners[number].example for number in np.repeat(numbers, self.generations)]
        replies = self.sample(policy, examples, int(scramble(self.recipe.seed, np.array([step]))[0]) % 2**32)
        rollouts = self.rollouts_of(examples, replies, self.data.width(numbers))
        samples = [sample_of(examples[0], replies[0])]
        return self.with_rewards(dataclasses.replace(rollouts, samples=samples), examples, replies)

    def rollouts_of(self, examples: Sequence[Example], replies: Sequence[Completion], prefix: int) -> Rollouts:
        ids = [reply.tokens for reply in replies]
        widths = prefix, reply_width(max(map(len, ids)), self.max_new_tokens)
        return Rollouts([example.target for example in examples], ids, widths, metrics=length_metrics(replies))

    def score_held_out(self, policy: Model, limit: int | None, loss_of: ScoreRollouts) -> dict[str, float]:
        examples = [self.owners[number].example for number in self.data.prompts.val[:limit]]
        return self.score_replies(policy, examples, loss_of) if examples else {}

    def count(self, batch: Any) -> Float[Array, ""]:
        return (jnp.asarray(batch["targets"]) >= 0).sum().astype(jnp.float32)

    def token_mean(self, values: Float[Array, "B N"], batch: Any) -> Float[Array, ""]:
        return jnp.where(batch["targets"] >= 0, values, 0).sum() / jnp.maximum(self.count(batch), 1)

    def reply_states(
        self, params: Params, batch: Any, config: Config, key: PRNGKeyArray | None, in_groups: bool
    ) -> tuple[Float[Array, "B N D"], dict[str, Array]]:
        """The hidden states that predict the replies, and the losses that the model's parts add.

        `in_groups` says that the batch is a step's own, in which the replies to one prompt stand together.
        """
        tokens, mask, width = batch["tokens"], batch["mask"], batch["targets"].shape[1]
        group = self._rows_with_one_prompt(batch, config) if in_groups else 1
        if group == 1:
            out = forward(params, tokens, config, mask=mask, logits=None, dropout_key=key)
            return out.hidden[:, -width:], out.losses
        # Each prompt is read once, into a KV cache that its replies share. The gradient flows back through that.
        config = config.replace(attention="auto")
        cache: Any = init_cache(config, len(tokens) // group, tokens.shape[1], rings=False)
        prompts = np.s_[::group, :-width]
        cache = forward(params, tokens[prompts], config, mask=mask[prompts], cache=cache, logits=None).cache
        cache = jax.tree.map(lambda x: jnp.repeat(x, group, axis=0), cache)
        return forward(params, tokens[:, -width:], config, mask=mask[:, -width:], cache=cache, logits=None).hidden, {}

    def _rows_with_one_prompt(self, batch: Any, config: Config) -> int:
        """How many rows at a time may share one pass over their prompt. A micro-batch or a device may cut a group."""
        (rows, length), width = batch["tokens"].shape, batch["targets"].shape[1]
        drops = any((config.dropout, config.attention_dropout, config.mlp_dropout))
        pays = width <= min(LONGEST_SHARED, 2 * (length - width))
        if drops or mixes_rows(config) or self.recipe.mesh.sequence > 1 or not pays:
            return 1
        on_device = rows // splitting(jnp.asarray(batch["tokens"]), "batch", rows)[1]
        return math.gcd(self.generations, self.recipe.batch_size // self.recipe.micro_batches, on_device)


def _is_chat(example: Example) -> bool:
    return isinstance(example.texts[0], Chat)


def length_metrics(replies: Iterable[Completion]) -> dict[str, float]:
    lengths, are_cut = zip(*((len(reply.tokens), reply.stop_reason == "length") for reply in replies), strict=True)
    return {"reply_length": float(np.mean(lengths)), "truncated": float(np.mean(are_cut))}


def sample_of(example: Example, reply: Completion) -> dict[str, Any]:
    return {"prompt": example.label, "reply": reply.text}
