"""Model and load: text in, text out."""

import functools
import inspect
import os
import secrets
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NoReturn

import jax
import numpy as np
from jax.sharding import AxisType, Mesh
from jaxtyping import Float

from transformer.arguments import as_list, as_texts, whole_number
from transformer.config import Config, require_vocabulary_head
from transformer.convert.hf.folder import save_hf
from transformer.convert.hf.generation import follows_folder, notice_unapplied, with_folder_settings
from transformer.convert.sources import open_model
from transformer.devices import chip_of_device
from transformer.docstrings import plain_signature
from transformer.errors import UserError
from transformer.foreign_names import GENERATE, LOAD, USE_FORWARD
from transformer.functional.hooks import Edit, check_edits
from transformer.inference.completions import Completion, Decoder
from transformer.inference.decoding import require_decoder
from transformer.inference.entities import Entity
from transformer.inference.held_weights import HeldWeights
from transformer.inference.labels import Label
from transformer.inference.layout import decoding_config
from transformer.inference.options import TEMPERATURE, Options, checked_options
from transformer.inference.pooling import embed_texts, with_prompt
from transformer.inference.predictions import Predictor, as_texts_or_pairs, require_head
from transformer.inference.replies import plan_replies
from transformer.inference.scoring import Score, score_targets, score_tokens
from transformer.inference.sources import require_own_encoder, target_ids
from transformer.inference.spans import MAX_ANSWER_TOKENS, Answer
from transformer.inspecting.trace import TRACED_REPLY, Trace, make_pair_trace, make_trace
from transformer.parts import Params
from transformer.plurals import counted
from transformer.settings import warn_idle
from transformer.sharding import UserRules, param_shardings
from transformer.storage import stored
from transformer.storage.files import any_path
from transformer.storage.placing import AS_STORED, dtype_of
from transformer.text.joins import encode_joins
from transformer.text.tasks import notice_cut
from transformer.text.tokenizer import Tokenizer, checked_ids, require_tokenizer
from transformer.unknown_names import UnknownNameError, advice_from, advise, explains_attributes, explains_keywords
from transformer.weights.checks import check_model
from transformer.weights.int8 import has_int8
from transformer.weights.spec import count_params, model_spec

Prompt = str | Sequence[int] | Sequence[Mapping[str, str]]  # text, ids, or a conversation's messages


@explains_attributes
@dataclass(eq=False, repr=False)
class Model:
    """A model that takes and returns text: its weights, its `Config` and its tokenizer. `load` and `fit` give one.

    A language model has `generate`, `stream` and `score`. A model with a task head has `classify`, `tag` or `answer`.
    Any model has `embed`, `trace` and `save`.

    Attributes:
        params: The weights, as `forward` takes them.
        config: The `Config`.
        tokenizer: The `Tokenizer`, or None for a model that was saved without one.
        details: What an imported model needs for an export, such as its family and its pooling.

    Example:
        >>> import transformer as tj
        >>> model = tj.load("distilbert/distilgpt2")
        >>> tj.forward(model.params, [model.tokenizer.encode("Hello world")], model.config).logits.shape
        (1, 2, 50257)
    """

    params: Params  # a property, set below
    config: Config
    tokenizer: Tokenizer | None = None
    details: dict[str, Any] = field(default_factory=dict, kw_only=True)
    _weights: HeldWeights = field(init=False)

    def __post_init__(self) -> None:
        if isinstance(self.params.get("blocks"), list | tuple):
            raise UserError("Model takes the stacked weights, not those from unstack_params.")
        check_model(self.params, self.config)

    @explains_keywords(advice_from(GENERATE))
    @plain_signature
    def generate(
        self,
        prompts: str | Sequence[Prompt],
        *,
        max_new_tokens: int | None = None,
        temperature: float = TEMPERATURE,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        beams: int | None = None,
        length_penalty: float | None = None,
        early_stopping: bool | Literal["never"] | None = None,
        repetition_penalty: float | None = None,
        no_repeat_ngram_size: int | None = None,
        min_new_tokens: int | None = None,
        first_tokens: Sequence[int] | None = None,
        last_token: int | None = None,
        folder_settings: bool | None = None,
        seed: int | None = 0,
        stop: str | Sequence[str] | None = None,
        stop_at_eos: bool = True,
        chat: bool | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        enable_thinking: bool | None = None,
        slide: bool = False,
        edits: Iterable[Edit] = (),
    ) -> list[Completion]:
        """Generate a continuation or a reply for each prompt.

        An imported model takes the settings that you leave out from its generation_config.json, and is greedy unless
        that file or you ask for sampling. A language model that was trained here samples at temperature 1.

        Args:
            prompts: A text, or a list of prompts. Each is a text, a list of token ids or a list of chat messages. For
                an encoder-decoder model it is the source.
            max_new_tokens: The most tokens to generate. The default is 128, or what fits the context.
            temperature: 0 is greedy decoding, and anything higher samples. Left out, it follows the model, as above.
            top_k, top_p, min_p: Sample only from the k likeliest tokens, from the likeliest whose probabilities sum
                to p, or from those at least p times as likely as the likeliest.
            beams: The number of beams, for beam search in place of sampling.
            length_penalty, early_stopping: Beam search's settings, as in transformers.
            repetition_penalty: Above 1, tokens that have already appeared become less likely.
            no_repeat_ngram_size: Never repeat a sequence of this many tokens.
            min_new_tokens: Forbid the end token until this many tokens have been generated.
            first_tokens, last_token: Ids to force at the start of the reply, and at its length limit.
            folder_settings: Whether generation_config.json applies. With False, any model samples at temperature 1.
            seed: The random seed. None takes a fresh one.
            stop: A string, or several, before which to stop.
            stop_at_eos: Whether to stop at the tokenizer's end tokens.
            chat: Wrap a text as a user's message in the chat template. The default is true for a run trained on chats.
            tools, enable_thinking: JSON schemas of tools, and a reasoning model's switch. They go to the chat template,
                and so imply `chat`.
            slide: When the context is full, drop its older half and go on.
            edits: `Edit`s that change activations at every step.

        Returns:
            A `Completion` for each prompt, with the new `text`, its `tokens` and a `stop_reason`.

        Example:
            >>> import transformer as tj
            >>> model = tj.load("distilbert/distilgpt2")
            >>> (completion,) = model.generate("The capital of France is", max_new_tokens=5, temperature=0.8)
            >>> len(completion.tokens)
            5
        """
        decoder = self.decoder(
            seed,
            stop,
            stop_at_eos,
            edits,
            folder_settings,
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            beams=beams,
            length_penalty=length_penalty,
            early_stopping=early_stopping,
            repetition_penalty=repetition_penalty,
            no_repeat_ngram_size=no_repeat_ngram_size,
            min_new_tokens=min_new_tokens,
            first_tokens=first_tokens,
            last_token=last_token,
        )
        variables = {"tools": tools, "enable_thinking": enable_thinking}
        rows = [self.encode_prompt(prompt, chat, **variables) for prompt in as_list("prompts", prompts)]
        return decoder.complete(plan_replies(rows, decoder.options, self.config, slide))

    def stream(
        self,
        prompt: Prompt,
        *,
        max_new_tokens: int | None = None,
        chat: bool | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        enable_thinking: bool | None = None,
        slide: bool = False,
        **options: Any,
    ) -> Iterator[str]:
        """Yield the text for one prompt in pieces, as it is generated. It takes the arguments of `generate`.

        No piece splits a character. Beam search knows its text only at the end, so it yields one piece.

        Example:
            >>> import transformer as tj
            >>> model = tj.load("distilbert/distilgpt2")
            >>> text = "".join(model.stream("The capital of France is", max_new_tokens=5))
        """
        known = inspect.signature(self.generate).parameters.keys() - {"prompts"}
        if unknown := sorted(options.keys() - known):
            advice = advise(unknown[0], sorted(known), GENERATE)
            raise UnknownNameError(f"Model.stream has no argument {unknown[0]!r}. {advice}")
        decoder = self.decoder(max_new_tokens=max_new_tokens, **options)
        ids = self.encode_prompt(prompt, chat, tools=tools, enable_thinking=enable_thinking)
        return decoder.stream(*plan_replies([ids], decoder.options, self.config, slide))

    def score(self, contexts: str | Sequence[str], continuations: str | Sequence[str]) -> list[Score]:
        """Return a `Score` for each continuation: its `logprob` after its context, and whether it `is_greedy`.

        Both arguments are a text or a list of texts, and one context may serve all the continuations. For an
        encoder-decoder model the context is the source, and the continuation is a whole target, with its end token.

        Example:
            >>> import transformer as tj
            >>> model = tj.load("distilbert/distilgpt2")
            >>> good, bad = model.score("The cat sat on the", [" floor", " because"])
            >>> good.logprob > bad.logprob
            True
        """
        require_vocabulary_head(self.config, "Scoring")
        require_decoder(self.config, "Scoring")
        require_own_encoder(self.config)
        continuations = as_texts("continuations", continuations)
        contexts = [contexts] * len(continuations) if isinstance(contexts, str) else as_texts("contexts", contexts)
        if len(contexts) != len(continuations):
            raise UserError(f"Give one context for each continuation. Got {len(contexts)} for {len(continuations)}.")
        for text in (*contexts, *continuations):
            self._text.check_characters(text)
        copies = self.replicas()
        if self.config.encoder_layers:
            sources = [self.encode_prompt(text, chat=False) for text in contexts]
            targets = [self._checked(target_ids(self._text, text)) for text in continuations]
            return score_targets(sources, targets, copies, self.config, self.mesh)
        joins = encode_joins(list(zip(contexts, continuations, strict=True)), self._text.encode_batch)
        pairs = [(self._checked(self._context(first)), self._checked(rest)) for first, rest in joins]
        return score_tokens(pairs, copies, self.config, self.mesh)

    def embed(self, texts: str | Sequence[str], *, prompt_name: str | None = None) -> Float[np.ndarray, "N D"]:
        """Return an embedding for each text, as a float32 [texts, width] array.

        A sentence-transformers model pools as its directory says, and any other takes the mean over the tokens. An
        encoder-decoder model pools its encoder's states. `prompt_name` chooses one of a sentence-transformers model's
        prompts, such as "query", in place of its default one.

        Example:
            >>> import transformer as tj
            >>> model = tj.load("sentence-transformers/all-MiniLM-L6-v2")
            >>> model.embed(["A cat naps.", "Stocks fell."]).shape
            (2, 384)
        """
        details = self.details if prompt_name is None else with_prompt(self.details, prompt_name)
        texts = as_texts("texts", texts)
        vectors, cut, empty, limit = embed_texts(texts, self._text, self.config, details, self.replicas(), self.mesh)
        notice_cut(cut, len(texts), limit)
        if empty:
            message = counted(len(empty), "{} texts have no tokens, and get a row of zeros")
            warnings.warn(f"{message}. The first is text {empty[0] + 1} of {len(texts)}.", stacklevel=2)
        return vectors

    def classify(
        self, texts_or_pairs: str | Sequence[str | Sequence[str]], *, max_length: int | None = None
    ) -> list[Label]:
        """Return a `Label` for each text or pair of texts, with its `label`, `probability` and `score`.

        An input over `max_length` tokens, by default the model's limit, is truncated with a warning.

        Example:
            >>> import transformer as tj
            >>> model = tj.load("cross-encoder/ms-marco-MiniLM-L6-v2")
            >>> good, bad = model.classify([("Who naps?", "Cats nap."), ("Who naps?", "Stocks fell.")])
            >>> good.score > bad.score
            True
        """
        require_head(self.config, "classify")
        return self._predictor(max_length).classify(as_texts_or_pairs(texts_or_pairs))

    def tag(self, texts: str | Sequence[str], *, max_length: int | None = None) -> list[list[Entity]]:
        """Return a list of `Entity` for each text, each with its `label`, `text`, `start` and `end`.

        A long text is read in overlapping windows of `max_length` tokens.

        Example:
            >>> import transformer as tj
            >>> model = tj.load("dslim/bert-base-NER")
            >>> [(entity.text, entity.label) for entity in model.tag("Sarah lives in London.")[0]]
            [('Sarah', 'PER'), ('London', 'LOC')]
        """
        require_head(self.config, "tag")
        return self._predictor(max_length).tag(as_texts("texts", texts))

    def answer(
        self,
        questions: str | Sequence[str],
        contexts: str | Sequence[str],
        *,
        max_length: int | None = None,
        max_answer_tokens: int = MAX_ANSWER_TOKENS,
    ) -> list[Answer]:
        """Return an `Answer` for each question: the span of its context that answers it best.

        One context may serve all the questions. A long one is read in overlapping windows of `max_length` tokens, the
        question included. An answer has at most `max_answer_tokens` tokens.

        Example:
            >>> import transformer as tj
            >>> model = tj.load("distilbert/distilbert-base-cased-distilled-squad")
            >>> model.answer("Where does Sarah live?", "Sarah lives in London.")[0].text
            'London'
        """
        require_head(self.config, "answer")
        questions = as_texts("questions", questions)
        contexts = [contexts] * len(questions) if isinstance(contexts, str) else as_texts("contexts", contexts)
        if len(contexts) != len(questions):
            raise UserError(f"Give one context for each question. Got {len(contexts)} for {len(questions)}.")
        longest = whole_number("max_answer_tokens", max_answer_tokens, least=1)
        return self._predictor(max_length).answer(questions, contexts, longest)

    def trace(self, text: str, *, compare: str | None = None, target: str | None = None) -> Trace:
        """Every step of the forward pass on `text`. `compare` is a second text that shares a word with it.

        With an encoder, `text` is the source, and the trace follows the decoder on `target` or on its own greedy reply.
        """
        if not self.config.encoder_layers:
            if target is not None:
                raise UserError("target is the decoder's text in an encoder-decoder model, and this is not one.")
            return make_trace(self.params, self.config, self._text, text, compare)
        if target is None:
            longest = min(TRACED_REPLY, self.config.max_len - 1)
            reply = self.generate([text], temperature=0, beams=1, max_new_tokens=longest)[0]
            return make_pair_trace(self.params, self.config, self._text, text, compare, reply)
        return make_pair_trace(self.params, self.config, self._text, text, compare, target)

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        format: Literal["orbax", "hf"] = "orbax",
        extra_weights: Params | None = None,
    ) -> None:
        """Write the model to a new directory, which `load` reads.

        Args:
            path: A directory that is new or empty.
            format: "orbax" is our own format, which holds any model. "hf" is the one that transformers reads.
            extra_weights: Other weights to keep with it, such as a `Run`'s, for `train.load_extra_weights`.

        Example:
            >>> import transformer as tj
            >>> model = tj.load("distilbert/distilgpt2")
            >>> model.save("my-model", format="hf")
        """
        if format not in ("orbax", "hf"):
            raise UserError(f"format must be 'orbax' or 'hf', got {format!r}.")
        write = save_hf if format == "hf" else stored.save_stored
        params = {name: self.params[name] for name in model_spec(self.config)}
        if extra := self.params.keys() - params.keys():
            raise UserError(f"params holds {sorted(extra)}, which the Config does not describe and load would lose.")
        write(any_path(path), params, self.config, self.tokenizer, self.details, extra_weights)

    def __call__(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise TypeError(f"A Model is not callable. {USE_FORWARD}")

    def __repr__(self) -> str:
        config = self.config
        task = f", head={config.head!r}" if config.has_task_head else ""
        task += ", int8" if has_int8(self._weights.outline) else ""
        kind = "decoder" if config.causal else "encoder"
        return (
            f"Model({'encoder-decoder' if config.encoder_layers else kind}, {count_params(config):,} parameters, "
            f"layers={config.num_layers}, d_model={config.d_model}, vocab_size={config.vocab_size}{task})"
        )

    @property
    def _text(self) -> Tokenizer:
        return require_tokenizer(self.tokenizer)

    @property
    def mesh(self) -> Mesh | None:
        """The mesh that the weights are sharded over, if there is one."""
        return self._weights.mesh

    def replicas(self) -> list[Params]:
        """The weights for `forward` on whole batches: one tree for each CPU device, in one memory, or else just one."""
        return self._weights.for_batches(self.config)

    def _predictor(self, max_length: int | None = None) -> Predictor:
        copies = self.replicas()
        return Predictor(copies, self.config, self._text, self.details, self.mesh, max_length)

    def _checked(self, ids: Iterable[Any]) -> list[int]:
        return checked_ids(ids, self.config.vocab_size or 0)

    def _context(self, ids: list[int]) -> list[int]:
        """The model's opening tokens and `ids`. An empty text starts a new document."""
        opened = self._text.wrapping[0] + ids
        if opened:
            return opened
        for role in ("bos_token", "eos_token"):
            if (start := self._text.role_id(role)) is not None:
                return [start]
        raise UserError(
            "The prompt or context has no token of its own, and this tokenizer has no start token. Give more text."
        )

    def encode_prompt(self, prompt: Prompt, chat: bool | None = None, **variables: Any) -> list[int]:
        """The ids that `generate` reads for a prompt. `variables`, such as `tools`, go to the chat template."""
        given = {name: value for name, value in variables.items() if value is not None}
        if given and chat is False:
            raise UserError(f"{' and '.join(given)} can only go to the chat template. Leave out chat=False.")
        if chat is None:
            chat = bool(given) or (isinstance(prompt, str) and bool(self.details.get("chats")))
        return self._checked(self._prompt_ids(prompt, chat, given))

    def _prompt_ids(self, prompt: Any, chat: bool, variables: Mapping[str, Any]) -> list[int]:
        if isinstance(prompt, str) and not chat:
            if self.config.encoder_layers:
                return self._text.encode(prompt, add_special=True)
            return self._context(self._text.encode(prompt))
        if isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        if hasattr(prompt, "tolist"):
            prompt = prompt.tolist()
        if not isinstance(prompt, Sequence) or isinstance(prompt, bytes) or not prompt:
            raise UserError("Each prompt is a text, a list of ids or a list of messages. Wrap one list as [list].")
        if not any(isinstance(item, Mapping) for item in prompt):
            if chat:
                warnings.warn("chat=True has no effect on a prompt that is a list of ids.", stacklevel=2)
            return list(prompt)
        ids = self._text.encode_chat(prompt, **variables)
        if not ids:
            raise UserError("The model's chat template wrote nothing for these messages. Check their roles.")
        return ids

    def decoder(
        self,
        seed: int | None = 0,
        stop: str | Sequence[str] | None = None,
        stop_at_eos: bool = True,
        edits: Iterable[Edit] = (),
        folder_settings: bool | None = None,
        **settings: Any,
    ) -> Decoder:
        """What `generate` decodes with, for a caller who has many prompts or turns. It takes the same settings."""
        require_vocabulary_head(self.config, "Generation")
        require_decoder(self.config, "Generation")
        require_own_encoder(self.config)
        given = Options(**settings)
        is_default = folder_settings is None
        if folder_settings is None:
            folder_settings = follows_folder(self.details, self.config)
        options = with_folder_settings(given, self.details, self.config) if folder_settings else given
        options = checked_options(options, self.config.vocab_size or 0)
        notice_unapplied(self.details, self.config, given, folder_settings)
        is_seeded = isinstance(seed, int) and seed != 0
        if is_default and is_seeded and options.temperature == 0 and given.temperature != 0 and not options.has_beams:
            warn_idle({"seed": "this model is greedy unless you give a temperature"})
        seed = secrets.randbits(32) if seed is None else whole_number("seed", seed)
        stops = [] if stop is None else as_texts("stop", stop)
        if "" in stops:
            raise UserError("A stop string cannot be empty.")
        if stops and options.has_beams:
            raise UserError(
                "A beam search ends only at end tokens, so it cannot honour stop. Leave out stop, or beams."
            )
        ends = self._text.end_ids if stop_at_eos else []
        params = self._weights.for_decoding(self.config)
        edits = check_edits(edits or (), self.config, self.config.max_len)
        return Decoder(
            params, decoding_config(self.config, self.mesh), self._text, self.mesh, options, seed, stops, ends, edits
        )


def _hold(model: Model, params: Params) -> None:
    model._weights = HeldWeights(params)


# Inside the class, dataclass would take a property for the field's default.
Model.params = property(lambda model: model._weights.stacked(), _hold)  # type: ignore[assignment]


@explains_keywords(advice_from(LOAD))
@plain_signature
def load(
    source: str | os.PathLike[str],
    *,
    dtype: Any = None,
    mesh: Mesh | None = None,
    step: int | str = "latest",
    parts: stored.Parts = (),
    revision: str | None = None,
    rules: UserRules | None = None,
    quantize: Literal["int8"] | None = None,
    ema: bool = False,
) -> Model:
    """Load a `Model`. No code in the model's directory is ever run.

    Args:
        source: A run directory, a saved model, a Hugging Face model directory, a PEFT adapter or a Hub name.
        dtype: "float32" or "bfloat16", for the weights and the computation. By default it is the checkpoint's own on
            an accelerator that has bfloat16, which also stands in for float16, and float32 on any other device.
        mesh: A device mesh to shard the weights over, such as one from `make_mesh`.
        step: Which checkpoint of a run to load: "latest", "best" or a step number.
        parts: The custom `Part`s and the score_mod that the model was built with, if any.
        revision: The branch, tag or commit of a Hub model.
        rules: For a mesh of your own, which of its axes split what, as in `param_shardings`.
        quantize: "int8" quantizes the large weights as they are read. A model that was saved in int8 stays so.
        ema: Load the exponential moving average of the weights, which a run with `ema_decay` keeps.

    Example:
        >>> import transformer as tj
        >>> model = tj.load("distilbert/distilgpt2")
        >>> model.config.num_layers
        6
    """
    if quantize not in (None, "int8"):
        raise UserError(f"quantize must be 'int8' or None, got {quantize!r}.")
    if rules is not None and mesh is None:
        raise UserError("rules says how to split weights over a mesh. Pass mesh too.")
    device = jax.local_devices()[0] if mesh is None else mesh.devices.flat[0]
    if dtype is None and not chip_of_device(device).has_bfloat16:
        dtype = "float32"
    for _ in range(3):
        try:
            config, tokenizer, details, read = open_model(source, step, parts, revision, ema)
            wanted = AS_STORED if dtype is None else config.replace(dtype=dtype).dtype
            params = _read_onto(mesh, rules, functools.partial(read, wanted, int8=quantize is not None), config)
            config = config.replace(dtype=dtype_of(params) if dtype is None else dtype)
            return Model(params, config, tokenizer, details=details)
        except stored.VanishedError as error:  # a live trainer pruned it, so there is a newer one
            vanished = error
    raise vanished


def _read_onto(mesh: Mesh | None, rules: UserRules | None, read: Callable[..., Params], config: Config) -> Params:
    """With rules, weights are read spread over the mesh's devices, so that none must hold them all, and then moved."""
    if mesh is None or rules is None:
        return read(mesh)
    shardings = param_shardings(config, mesh, rules)
    spread = Mesh(mesh.devices.reshape(-1), ("fsdp",), axis_types=(AxisType.Auto,))
    with jax.set_mesh(spread):
        params = read(spread)
    if has_int8(params):
        raise UserError("int8 weights are split only over a mesh from make_mesh. Leave out rules, or quantize.")
    return jax.device_put(params, shardings)
