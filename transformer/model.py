"""Model and load: text in, text out."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Float

from transformer.batching import map_sequences, replicas, tuned
from transformer.config import Config
from transformer.decoding.loop import decoding_params
from transformer.decoding.sampling import check_sampling
from transformer.decoding.text import Completion, Decoder, Reply, plan_replies
from transformer.errors import UserError
from transformer.formats import stored
from transformer.formats.files import local_path
from transformer.formats.hf import hub
from transformer.formats.hf.folder import open_hf, save_hf
from transformer.formats.tokenizer import Tokenizer
from transformer.functional.cache import require_causal
from transformer.functional.checks import check_range
from transformer.functional.hooks import Edit, check_edits
from transformer.params import check_params, count_params, model_spec
from transformer.parts import Params
from transformer.pooling import pool, pooling_inputs
from transformer.scoring import Score, score_tokens

if TYPE_CHECKING:
    from transformer.tracing.trace import Trace

Prompt = str | Sequence[int] | Sequence[Mapping[str, str]]  # text, ids, or a conversation's messages


@dataclass(eq=False, repr=False)
class Model:
    """Weights, their Config and a tokenizer. `details` holds an import's family and pooling."""

    params: Params
    config: Config
    tokenizer: Tokenizer | None = None
    details: dict[str, Any] = field(default_factory=dict, kw_only=True)
    _forms: dict[str, Any] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        if isinstance(self.params.get("blocks"), list | tuple):
            raise UserError("Model takes the stacked weights, not those from unstack_params.")
        check_params(self.params, model_spec(self.config))

    def generate(
        self,
        prompts: str | Sequence[Prompt],
        *,
        max_new_tokens: int | None = None,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
        stop: str | Sequence[str] | None = None,
        stop_at_eos: bool = True,
        chat: bool = False,
        slide: bool = False,
        edits: Iterable[Edit] = (),
    ) -> list[Completion]:
        """Continue each prompt: a text, a list of ids, or a list of chat messages.

        Temperature 0 is greedy. `max_new_tokens` defaults to 128, or to what fits. `chat` wraps a text as
        a user's message. With `slide`, a full context drops its older half instead of raising.
        """
        decoder = self._decoder(temperature, top_k, top_p, seed, stop, stop_at_eos, edits)
        return decoder.complete(
            self._replies([prompts] if isinstance(prompts, str) else prompts, max_new_tokens, chat, slide)
        )

    def stream(
        self,
        prompt: Prompt,
        *,
        max_new_tokens: int | None = None,
        chat: bool = False,
        slide: bool = False,
        **options: Any,
    ) -> Iterator[str]:
        """`generate`'s text for one prompt, in pieces as it is written. No piece splits a character."""
        return self._decoder(**options).stream(*self._replies([prompt], max_new_tokens, chat, slide))

    def score(self, contexts: str | Sequence[str], continuations: str | Sequence[str]) -> list[Score]:
        """The log-probability of each continuation after its context. One context may serve them all."""
        self._require_decoder("Scoring")
        continuations = [continuations] if isinstance(continuations, str) else continuations
        contexts = [contexts] * len(continuations) if isinstance(contexts, str) else contexts
        if len(contexts) != len(continuations):
            raise UserError(f"There are {len(contexts)} contexts and {len(continuations)} continuations. Pair them.")
        pairs = [self._split(context, rest) for context, rest in zip(contexts, continuations, strict=True)]
        return score_tokens(pairs, self._form("replicas", replicas, self.config, self._mesh), self.config, self._mesh)

    def embed(self, texts: str | Sequence[str]) -> Float[np.ndarray, "N D"]:
        """One vector per text: pooled as a sentence-transformers folder declares, or else the tokens' mean."""
        pooling = self.details.get("pooling", {"mode": "mean", "normalize": False})
        rows = pooling_inputs([texts] if isinstance(texts, str) else texts, self._text, self.config, pooling)
        pooled = tuned(pool, "config", "mode", "normalize")
        vectors = map_sequences(
            lambda params, tokens, _: pooled(params, tokens, self.config, pooling["mode"], pooling["normalize"]),
            [self._checked(row) for row in rows],
            self._form("replicas", replicas, self.config, self._mesh),
            self._mesh,
        )
        return np.array(vectors, np.float32).reshape(len(rows), self.config.d_model)

    def trace(self, text: str, *, compare: str | None = None) -> "Trace":
        """Every step of the forward pass on `text`. `compare` is a second text that shares a word with it."""
        from transformer.tracing.trace import make_trace

        return make_trace(self.params, self.config, self._text, text, compare)

    def save(self, path: str | os.PathLike[str], *, format: Literal["orbax", "hf"] = "orbax") -> None:
        """Write a new folder that `load` reads. transformers reads the "hf" format too."""
        if format not in ("orbax", "hf"):
            raise UserError(f"format must be 'orbax' or 'hf', got {format!r}.")
        write = save_hf if format == "hf" else stored.save_stored
        params = {name: self.params[name] for name in model_spec(self.config)}
        if extra := self.params.keys() - params.keys():
            raise UserError(f"params holds {sorted(extra)}, which the Config does not describe and load would lose.")
        write(local_path(path), params, self.config, self.tokenizer, self.details)

    def __repr__(self) -> str:
        config = self.config
        return (
            f"Model({'decoder' if config.causal else 'encoder'}, {count_params(config):,} parameters, "
            f"layers={config.num_layers}, d_model={config.d_model}, vocab_size={config.vocab_size})"
        )

    @property
    def _text(self) -> Tokenizer:
        if self.tokenizer is None:
            raise UserError("This model has no tokenizer (tokenizer.json), so it cannot read text. Use forward.")
        return self.tokenizer

    @property
    def _mesh(self) -> Mesh | None:
        sharding = getattr(jax.tree.leaves(self.params)[0], "sharding", None)
        return sharding.mesh if isinstance(sharding, NamedSharding) and sharding.num_devices > 1 else None  # type: ignore[return-value]

    def _form(self, name: str, make: Callable[..., Any], *args: Any) -> Any:
        """Another form of the weights, made once, and again if any of them is replaced."""
        leaves = jax.tree.leaves(self.params)
        sources, _ = self._forms.get(name, ([], None))
        if len(sources) != len(leaves) or any(
            a is not b or isinstance(a, np.ndarray) for a, b in zip(sources, leaves, strict=True)
        ):
            self._forms[name] = leaves, make(self.params, *args)
        return self._forms[name][1]

    def _require_decoder(self, what: str) -> None:
        require_causal(self.config, what)
        if not self.config.has_head:
            raise UserError(f"{what} needs logits, and this model has no head.")

    def _checked(self, ids: Sequence[Any]) -> list[int]:
        check_range("Token id", np.array(ids, int), self.config.vocab_size or 0)
        return [int(i) for i in ids]

    def _context(self, ids: list[int]) -> list[int]:
        """The model's opening tokens and `ids`. An empty text starts a new document."""
        opening = [i for i in (self._text.role_id("bos_token"), self._text.role_id("eos_token")) if i is not None]
        ids = self._text.wrapping[0] + ids or opening[:1]
        if not ids:
            raise UserError("The text is empty, and this tokenizer has no start token. Give at least one character.")
        return ids

    def _split(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """As lm-evaluation-harness does, a context's trailing space belongs to the continuation."""
        head = context.rstrip() if continuation and context.strip() else context
        first, whole = self._text.encode(head), self._text.encode(context + continuation)
        if whole[: len(first)] == first and (plain := self._text.encode(context)) == whole[: len(plain)]:
            first = plain  # the tokens already part at the boundary
        rest = (
            whole[len(first) :]
            if whole[: len(first)] == first
            else self._text.encode(context[len(head) :] + continuation)
        )
        return self._checked(self._context(first)), self._checked(rest)

    def _replies(self, prompts: Iterable[Any], max_new_tokens: int | None, chat: bool, slide: bool) -> list[Reply]:
        def ids(prompt: Any) -> list[int]:
            if isinstance(prompt, str):
                return ids([{"role": "user", "content": prompt}]) if chat else self._context(self._text.encode(prompt))
            if isinstance(prompt, Mapping) or not hasattr(prompt, "__len__") or len(prompt) == 0:
                raise UserError("Each prompt is a text, a list of ids or a list of messages. Wrap one list as [list].")
            return self._text.encode_chat(prompt) if isinstance(prompt[0], Mapping) else prompt

        return plan_replies([self._checked(ids(p)) for p in prompts], max_new_tokens, self.config.max_len, slide)

    def _decoder(
        self,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
        stop: str | Sequence[str] | None = None,
        stop_at_eos: bool = True,
        edits: Iterable[Edit] = (),
    ) -> Decoder:
        self._require_decoder("Generation")
        check_sampling(temperature, top_k, top_p)
        stops = [stop] if isinstance(stop, str) else list(stop or ())
        if "" in stops:
            raise UserError("A stop string cannot be empty.")
        ends, sampling = self._text.end_ids if stop_at_eos else [], (temperature, top_k or 0, top_p or 1)
        params = self._form("decoding", decoding_params, self.config, self._mesh)
        edits = check_edits(edits, self.config, self.config.max_len)
        return Decoder(params, self.config, self._text, self._mesh, sampling, seed, stops, ends, edits)


def open_model(source: str | os.PathLike[str], step: int | str = "latest", parts: stored.Parts = ()) -> stored.Opened:
    """Check a model and read all but its weights."""
    path = local_path(source)
    if not path.exists():
        path = hub.download(str(source), hub.SETTINGS_FILES + hub.TOKENIZER_FILES + hub.WEIGHT_FILES)
    if stored.is_stored(path):
        return stored.open_stored(path, step, parts)
    if not (path / "config.json").is_file():
        raise UserError(f"{source} is not a run folder, a saved model or a Hugging Face folder with config.json.")
    if step != "latest":
        raise UserError(f"{source} is one pretrained model, so it has no step {step!r}. Only run folders have steps.")
    return open_hf(path)


def load(
    source: str | os.PathLike[str],
    *,
    dtype: Any = None,
    mesh: Mesh | None = None,
    step: int | str = "latest",
    parts: stored.Parts = (),
) -> Model:
    """A model from a run folder, a saved model, a Hugging Face folder or a Hub name.

    `dtype` sets weights and compute; None means float32. `step` is "latest", "best" or a number.
    `parts` supplies the Parts and the score_mod that the model was built with.
    """
    for _ in range(3):
        try:
            config, tokenizer, details, read = open_model(source, step, parts)
            config = config.replace(dtype="float32" if dtype is None else dtype)
            return Model(read(config.dtype, mesh), config, tokenizer, details=details)
        except stored.VanishedError as error:  # a live trainer pruned it, so there is a newer one
            vanished = error
    raise vanished
