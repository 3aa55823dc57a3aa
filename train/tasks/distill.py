"""On-policy distillation (Agarwal et al., 2024): the student samples, and learns the teacher's distribution there.

The loss is the reverse KL divergence, KL(student || teacher), over the whole vocabulary at each token of a reply.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, PRNGKeyArray

from train import base_model
from train.initial_model import InitialModel
from train.stored_run import StoredRun
from train.tasks.base import Measured, plus_auxiliary
from train.tasks.chunked_logits import map_logits
from train.tasks.examples import Encoded, Example
from train.tasks.on_policy import OnPolicyTask, ScoreRollouts
from transformer.config import Config, all_code, require_vocabulary_head
from transformer.convert.sources import open_model
from transformer.errors import UserError
from transformer.functional.cache import require_causal
from transformer.model import Model
from transformer.parts import Params
from transformer.storage.placing import cast, targets
from transformer.storage.stored import Opened
from transformer.text.tokenizer import Tokenizer, require_tokenizer
from transformer.weights.spec import model_spec
from transformer.weights.typed import as_arrays


class Distill(OnPolicyTask):
    @functools.cached_property
    def _teacher(self) -> Opened:
        if self.recipe.teacher is None:
            raise UserError("The distill objective learns from a teacher. Name one with --teacher MODEL.")
        return open_model(self.recipe.teacher, parts=all_code(self.recipe.model))

    def _teacher_config(self, student: Config) -> Config:
        """It computes as the student does."""
        return self._teacher[0].replace(dtype=student.dtype, attention="auto")

    def check(self, config: Config) -> None:
        super().check(config)
        teacher = self._teacher_config(config)
        require_vocabulary_head(teacher, "A teacher")
        require_causal(teacher, "A teacher")
        if teacher.has_source or not teacher.has_head:
            raise UserError(f"A teacher must be a decoder with a language model head. {self.recipe.teacher} is not.")

    def adapt(self, examples: Sequence[Example], initial: InitialModel, stored: StoredRun) -> InitialModel:
        self._require_same_vocabulary(require_tokenizer(initial.tokenizer))
        return super().adapt(examples, initial, stored)

    def _require_same_vocabulary(self, tokenizer: Tokenizer) -> None:
        recipe, teachers = self.recipe, self._teacher[1]
        if teachers is None:
            raise UserError(
                f"{recipe.teacher} has no tokenizer, so its vocabulary cannot be checked. Save it with one."
            )
        ours, theirs = tokenizer.backend.get_vocab(), teachers.backend.get_vocab()
        if ours != theirs:
            shared = len(ours.items() & theirs.items())
            raise UserError(
                f"The teacher {recipe.teacher} has another vocabulary than the student {recipe.init}: they have "
                f"{len(theirs):,} and {len(ours):,} tokens, of which {shared:,} have the same id in both. "
                "Distillation compares them token by token, so choose a teacher of the same family."
            )

    def fit_to(
        self, training: Sequence[Encoded], val: Sequence[Encoded], initial: InitialModel, stored: StoredRun
    ) -> InitialModel:
        longest = self.longest((*training, *val))
        if longest > (context := self._teacher[0].max_len):
            raise UserError(
                f"A prompt and its reply may take {longest} tokens, and the teacher's context holds {context}. "
                f"Lower --max-new-tokens, or skip the longer prompts with --model.max-len {context}."
            )
        return super().fit_to(training, val, initial, stored)

    def settings(self) -> dict[str, Any]:
        """A teacher on the disk is known by its weights, so it may be moved."""
        teacher = str(self.recipe.teacher)
        return super().settings() | {"teacher": base_model.fingerprint(teacher) or teacher}

    def frozen_weights(self, config: Config, mesh: Mesh) -> Params:
        return {"teacher": targets(model_spec(self._teacher[0]), config.dtype, mesh)}

    def frozen_values(self, config: Config, mesh: Mesh) -> Params:
        shardings = jax.tree.map(lambda x: x.sharding, self.frozen_weights(config, mesh))
        weights = as_arrays(self._teacher[3](config.dtype, mesh))  # int8 weights widen to float32
        return jax.device_put({"teacher": cast(weights, config.dtype)}, shardings)

    def loss(self, params: Params, batch: Any, config: Config, key: PRNGKeyArray | None) -> Measured:
        return plus_auxiliary(*self._divergence(params, batch, config, key, in_groups=True))

    def val_loss(self, params: Params, batch: Any, config: Config) -> Measured:
        return self._divergence(params, batch, config, None, in_groups=False)[:2]

    def _divergence(
        self, params: Params, batch: Any, config: Config, key: PRNGKeyArray | None, in_groups: bool
    ) -> tuple[Float[Array, ""], dict[str, Array], dict[str, Array]]:
        teacher, teacher_config = params["teacher"], self._teacher_config(config)
        # Models of one family may pad their tables to different sizes. No token lies in the padding.
        size = min(config.vocab_size or 0, teacher_config.vocab_size or 0)

        def of_chunk(_: Int[Array, "B C"], *logits: Float[Array, "B C _"]) -> tuple[Array, Array]:
            ours, theirs = (jax.nn.log_softmax(each[..., :size] / self.recipe.temperature) for each in logits)
            return (jnp.exp(ours) * (ours - theirs)).sum(-1), -(jnp.exp(ours) * ours).sum(-1)

        hidden, auxiliary = self.reply_states(params, batch, config, key, in_groups)
        taught, _ = self.reply_states(teacher, batch, teacher_config, None, in_groups)
        heads = [(params, hidden, config), (teacher, taught, teacher_config)]
        divergence, entropy = map_logits(of_chunk, batch["targets"], heads)
        return self.token_mean(divergence, batch), {"entropy": self.token_mean(entropy, batch)}, auxiliary

    def score_replies(self, policy: Model, examples: Sequence[Example], loss_of: ScoreRollouts) -> dict[str, float]:
        replies = self.sample(policy, examples, seed=0)
        rollouts = self.rollouts_of(examples, replies, max(len(example.target) for example in examples))
        return {**loss_of(rollouts), **rollouts.metrics}
