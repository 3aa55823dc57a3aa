"""A cache that outlives its reply, so that the next prompt is read only from where it differs."""

import jax
from jax.sharding import Mesh

from transformer.config import Config
from transformer.inference.decoding import State
from transformer.inference.programs import initial_state, resumed_state
from transformer.text.joins import shared_length


class KeptCache:
    def __init__(self) -> None:
        self.prompt: list[int] = []
        self.state: State | None = None  # the latest of the reply to `prompt`

    @property
    def capacity(self) -> int:
        return 0 if self.state is None else self.state.cache.capacity

    def start(self, prompt: list[int], config: Config, size: int, mesh: Mesh | None) -> State:
        """The state to answer `prompt` from. `size` is at least `capacity`."""
        state, earlier = self.state, self.prompt
        self.state, self.prompt = None, prompt
        if state is None or state.tokens.is_deleted():  # a step took its memory, and was interrupted
            return initial_state(config, 1, size, mesh)
        written, length = jax.device_get((state.tokens, state.cache.length))
        held = [*earlier, *written[0].tolist()][: length[0]]
        # The prompt's last token is always read, since its hidden state gives the first logits.
        shared = shared_length(held, prompt[:-1])
        if not jax.device_get(state.cache.can_truncate(shared)).all():
            del state  # the next cache must not need room beside this one
            return initial_state(config, 1, size, mesh)
        return resumed_state(config, state.cache, shared, size, mesh)
