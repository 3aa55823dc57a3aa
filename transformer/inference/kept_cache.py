"""Prefix caching: a KV cache that outlives its prompts, so that the next ones are read only from where they differ."""

import numpy as np
from jax.sharding import Mesh

from transformer.config import Config
from transformer.functional.hooks import Edit
from transformer.inference import programs
from transformer.inference.batching import pad_right, shapes_of
from transformer.inference.decoding import Past
from transformer.parts import Params
from transformer.text.joins import shared_length


class KeptCache:
    def __init__(self) -> None:
        self.texts: list[list[int]] = []  # each row of `past` holds the start of its text, or begins with it
        self.past: Past | None = None

    @property
    def capacity(self) -> int:
        return 0 if self.past is None else self.past.cache.capacity

    def read(
        self,
        params: Params,
        prompts: list[list[int]],
        size: int,
        edits: tuple[Edit, ...],
        config: Config,
        mesh: Mesh | None,
    ) -> Past:
        """Prefill a prompt in each row. Their number stays the same, and `size` is at least `capacity`."""
        past, self.past = self.past, None
        if past is None or past.hidden.is_deleted():  # a step took its memory, and was interrupted
            past, self.texts = programs.initial_past(config, len(prompts), size, mesh), [[] for _ in prompts]
        elif past.cache.capacity != size:
            past = programs.resized(past, list(range(len(prompts))), size, config, mesh)
        # A prompt's last token is always read, since its hidden state gives the first logits.
        shared = [shared_length(text, prompt[:-1]) for text, prompt in zip(self.texts, prompts, strict=True)]
        arguments = *pad_right(prompts, size), np.array(shared, np.int32), edits
        past = programs.compiled_prefill(config, mesh, shapes_of(arguments))(params, past, *arguments)
        self.keep(prompts, past)
        return past

    def keep(self, texts: list[list[int]], past: Past | None) -> None:
        self.past = None  # so that an interrupt never leaves it beside other texts
        self.texts, self.past = texts, past
