"""Group relative policy optimisation (GRPO; Shao et al., 2024), with DAPO's mean over tokens (Yu et al., 2025).

Each step samples a group of replies for each prompt, and moves towards those whose reward is above their group's mean.
"""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from train.data.read import Source
from train.data.rollouts import Rollouts
from train.data.tally import tally
from train.evaluate import Request
from train.recipe.schema import Recipe
from train.tasks.base import Measured, plus_auxiliary
from train.tasks.chunked_logits import map_logits
from train.tasks.examples import Example
from train.tasks.on_policy import OnPolicyTask, ScoreRollouts, length_metrics, sample_of
from train.tasks.rewards import Reward, RewardFunction
from transformer.config import Config
from transformer.errors import UserError
from transformer.functional.head_loss import token_losses
from transformer.inference.completions import Completion
from transformer.model import Model
from transformer.parts import Params

EPSILON = 1e-4  # keeps an advantage finite in a group whose rewards are all equal
FLAT_STEPS = 5  # in a row with no signal, after which the user is told


class Grpo(OnPolicyTask):
    best_by = "reward"

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self.needs_reference = recipe.kl_penalty > 0
        self._flat_steps = 0

    def take_reward(self, reward: RewardFunction | None) -> None:
        if reward is None:
            raise UserError(
                "The grpo objective needs a reward. Pass --reward FILE.py, a file that defines "
                "reward(prompts, completions, **fields), or in Python fit(recipe, reward=...). "
                "A run directory never holds code, so pass it again to resume."
            )
        self.reward = Reward(reward)

    def check(self, config: Config) -> None:
        super().check(config)
        if self.generations < 2:
            raise UserError("GRPO compares the replies to one prompt with each other. Set --generations to 2 or more.")

    def survey(self, examples: Any) -> int:
        self.reward.take_fields(examples)
        return len(examples)

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"kl_penalty": self.recipe.kl_penalty}

    def stand_in(self, prefix: int, width: int) -> Rollouts:
        return dataclasses.replace(super().stand_in(prefix, width), advantages=np.ones(1))

    def with_rewards(self, rollouts: Rollouts, examples: Sequence[Example], replies: Sequence[Completion]) -> Rollouts:
        rewards = self.reward(examples, replies)
        groups = rewards.reshape(-1, self.generations)
        metrics = {
            "reward": rewards.mean(),
            "reward_std": rewards.std(ddof=1),
            "no_signal": (np.ptp(groups, axis=1) == 0).mean(),
        }
        self._note_signal(groups)
        widest = int(np.ptp(groups, axis=1).argmax())
        order = widest * self.generations + np.argsort(-groups[widest], kind="stable")
        samples = [sample_of(examples[i], replies[i]) | {"reward": float(rewards[i])} for i in order[[0, -1]]]
        return dataclasses.replace(
            rollouts, advantages=advantages_of(groups).ravel(), metrics={**metrics, **rollouts.metrics}, samples=samples
        )

    def _note_signal(self, groups: Float[np.ndarray, "groups G"]) -> None:
        self._flat_steps = 0 if np.ptp(groups, axis=1).any() else self._flat_steps + 1
        if self._flat_steps == FLAT_STEPS:
            warnings.warn(
                f"For {FLAT_STEPS} steps, all the replies to a prompt have had the same reward, so the reward has "
                "taught nothing. Either the task is solved, or no reply succeeds: read the run's sample replies.",
                stacklevel=1,
            )

    def loss(self, params: Params, batch: Any, config: Config, key: PRNGKeyArray | None) -> Measured:
        """Each batch makes one update, so PPO's ratio is 1 and is never clipped. Only its gradient is left."""
        logprobs, entropy, auxiliary = self._logprobs(params, batch, config, key)
        ratio = jnp.exp(logprobs - jax.lax.stop_gradient(logprobs))
        losses, metrics = -ratio * batch["advantages"][:, None], {"entropy": self.token_mean(entropy, batch)}
        if self.needs_reference:
            gap = self._logprobs(params["reference"], batch, config, None)[0] - logprobs
            kl = ratio * (jnp.exp(gap) - gap - 1)  # with the ratio, its gradient too is an unbiased estimate
            losses += self.recipe.kl_penalty * kl
            metrics["kl"] = self.token_mean(kl, batch)
        return plus_auxiliary(self.token_mean(losses, batch), metrics, auxiliary)

    def _logprobs(
        self, params: Params, batch: Any, config: Config, key: PRNGKeyArray | None
    ) -> tuple[Float[Array, "B N"], Float[Array, "B N"], dict[str, Array]]:
        """Each reply token's log-probability and entropy, at the temperature that it was drawn with."""

        def of_chunk(targets: Int[Array, "B C"], logits: Float[Array, "B C V"]) -> tuple[Array, Array]:
            logits /= self.recipe.temperature
            log_p = jax.nn.log_softmax(jax.lax.stop_gradient(logits))
            return -token_losses(logits, targets), -(jnp.exp(log_p) * log_p).sum(-1)

        hidden, auxiliary = self.reply_states(params, batch, config, key, in_groups=True)
        logprobs, entropy = map_logits(of_chunk, batch["targets"], [(params, hidden, config)])
        return logprobs, entropy, auxiliary

    def score_replies(
        self, policy: Model, examples: Sequence[Example], loss_of: ScoreRollouts | None = None
    ) -> dict[str, float]:
        """The training loss says nothing of how good a policy is, so here the "loss" is the negative reward."""
        replies = self.sample(policy, examples, seed=0)
        reward = float(self.reward(examples, replies).mean())
        return {"loss": 0.0 - reward, "reward": reward, **length_metrics(replies)}

    def evaluate(self, model: Model, source: Source, request: Request) -> dict[str, Any]:
        self.bind(model, request.window)
        with tally() as note:
            examples = list(self.with_targets(self.examples(source, note), source.name, 0, note))
        self.survey(examples)
        return self.score_replies(model, examples) | {"records": len(examples)}


def advantages_of(rewards: Float[np.ndarray, "groups G"]) -> Float[np.ndarray, "groups G"]:
    """How many of its group's sample standard deviations each reward lies above the group's mean."""
    return (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, ddof=1, keepdims=True) + EPSILON)
