"""Loops and branches inside a decoding program.

A GPU decides neither by itself: for each test, the host waits for the device and then launches what comes next.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from transformer.devices import chip_of

GPU_STEPS = 4  # between two tests of a loop; a batch that has ended runs on for up to 3 tokens
State = TypeVar("State")


def host_decides(platform: str) -> bool:
    return platform == "gpu"


def steps_per_test(platform: str) -> int:
    return GPU_STEPS if host_decides(platform) else 1


def repeat_while(goes_on: Callable[[State], Array], step: Callable[[State], State], state: State) -> State:
    """`jax.lax.while_loop`, for a `step` that does no harm if it runs a few times too often."""
    steps = steps_per_test(chip_of(jax.tree.leaves(state)[0]).platform)
    if steps == 1:
        return jax.lax.while_loop(goes_on, step, state)
    return jax.lax.while_loop(goes_on, lambda state: jax.lax.fori_loop(0, steps, lambda _, x: step(x), state), state)


def either(test: Bool[Array, ""], if_true: Callable[[], State], if_false: Callable[[], State]) -> State:
    """`jax.lax.cond`. A GPU computes both sides."""
    if not host_decides(chip_of(test).platform):
        return jax.lax.cond(test, if_true, if_false)
    return jax.tree.map(lambda a, b: jnp.where(test, a, b), if_true(), if_false())
