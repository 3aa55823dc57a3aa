"""Our models in EleutherAI's lm-evaluation-harness. `python -m train.harness` is its command, with one more back end.

Texts are tokenised, and cut to the context, as the harness's `hf` back end does it, so that the figures compare.
"""

import itertools
import math
import os
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from train.terminal import progress, say
from transformer import runtime
from transformer.arguments import whole_number
from transformer.errors import UserError, suggest
from transformer.inference.batching import bucket
from transformer.inference.decoding import require_decoder
from transformer.inference.scoring import score_targets, score_tokens
from transformer.inference.sources import require_own_encoder
from transformer.model import Model, load
from transformer.text.chat import default_template, render_chat
from transformer.text.tokenizer import checked_ids, require_tokenizer

try:
    from lm_eval import utils
    from lm_eval.api.instance import Instance
    from lm_eval.api.model import TemplateLM
    from lm_eval.api.registry import register_model
    from lm_eval.models import MODEL_MAPPING  # noqa: F401  # its own back ends register only while none has
    from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}. Install the extra: pip install 'transformer-jax[harness]'.") from None

__all__ = ["HarnessModel"]

Pair = tuple[list[int], list[int]]  # a context's ids, and its continuation's
REQUESTS = 1024  # between reports of progress
USUAL_NEW_TOKENS = 256
# A task's generation settings, under the names that `Model.generate` has for them.
SETTINGS = {
    "max_gen_toks": "max_new_tokens",
    "num_beams": "beams",
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p", "length_penalty", "early_stopping")},
    **{name: name for name in ("repetition_penalty", "no_repeat_ngram_size", "min_new_tokens")},
}


def _chunks(lengths: list[int]) -> Iterator[list[int]]:
    """Each length bucket's indices, in equal parts. A few stragglers would need a smaller program of their own."""
    order = sorted(range(len(lengths)), key=lengths.__getitem__)
    for _, members in itertools.groupby(order, lambda index: bucket(lengths[index])):
        indices = list(members)
        yield from (part.tolist() for part in np.array_split(indices, math.ceil(len(indices) / REQUESTS)))


@register_model("transformer-jax")
class HarnessModel(TemplateLM):
    """`pretrained` is a Model, or what `load` takes. Batches and devices are chosen here, whatever the harness says."""

    def __init__(
        self,
        pretrained: Model | str | os.PathLike[str],
        *,
        dtype: str | None = None,
        step: int | str = "latest",
        revision: str | None = None,
        max_length: int | None = None,
        add_bos_token: bool | None = None,
        seed: int = 0,
        batch_size: int | str | None = None,
        max_batch_size: int | None = None,
        device: str | None = None,
    ) -> None:
        super().__init__()
        if isinstance(pretrained, Model):
            if (dtype, step, revision) != (None, "latest", None):
                raise UserError("dtype, step and revision say how to load a model, and this one is loaded already.")
            self.model, self._name = pretrained, "model"
        else:
            self.model, self._name = load(pretrained, dtype=dtype, step=step, revision=revision), str(pretrained)
        config = self.model.config
        require_decoder(config, "The harness")
        require_own_encoder(config)
        self.backend = "seq2seq" if config.encoder_layers else "causal"
        self.max_length = config.max_len if max_length is None else whole_number("max_length", max_length, least=1)
        if self.max_length > config.max_len:
            raise UserError(f"max_length is {max_length}, and the model's context holds {config.max_len}.")
        self._text, self._add_special, self._seed = require_tokenizer(self.model.tokenizer), add_bos_token, seed

    @property
    def eot_token_id(self) -> int | None:
        return self._text.role_id("eos_token")

    @property
    def prefix_token_id(self) -> int:
        """What a text with no context follows."""
        for role in ("bos_token", "eos_token"):
            if (token := self._text.role_id(role)) is not None:
                return token
        raise UserError("This task scores a text with no context, and the model's tokenizer has no start token.")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **kwargs: Any) -> list[int]:
        """Special tokens are parsed, since a chat reaches us as the text that its template wrote."""
        if add_special_tokens is None:
            start = self._text.role("bos_token")
            is_opened = start is not None and string.startswith(start)
            add_special_tokens = not is_opened and self._add_special is not False
        ids = self._text.encode(string, add_special=add_special_tokens, parse_special=True)
        return checked_ids(ids, self.model.config.vocab_size or 0)

    def _fitted(self, context: list[int], continuation: list[int]) -> Pair:
        """A long context loses its beginning."""
        if len(continuation) > self.max_length:
            raise UserError(f"A continuation has {len(continuation)} tokens, and the context holds {self.max_length}.")
        room = self.max_length if self.backend == "seq2seq" else self.max_length + 1 - max(1, len(continuation))
        return context[-room:] or [self.prefix_token_id], continuation

    def _note_cut(self, count: int) -> None:
        if count:
            warnings.warn(f"{count:,} contexts lose their beginning, to fit in {self.max_length} tokens.", stacklevel=3)

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], **kwargs: Any
    ) -> list[tuple[float, bool]]:
        model = self.model
        pairs = [self._fitted(context, continuation) for _, context, continuation in requests]
        self._note_cut(sum(len(pair[0]) < len(request[1]) for pair, request in zip(pairs, requests, strict=True)))
        copies = model.replicas()
        is_causal = self.backend == "causal"
        lengths = [len(context) + (len(continuation) - 1) * is_causal for context, continuation in pairs]
        results: dict[int, tuple[float, bool]] = {}
        with progress("Scoring", len(pairs)) as update:
            for indices in _chunks(lengths):
                part = [pairs[index] for index in indices]
                if is_causal:
                    scores = score_tokens(part, copies, model.config, model.mesh)
                else:
                    sources, targets = map(list, zip(*part, strict=True))
                    scores = score_targets(sources, targets, copies, model.config, model.mesh)
                for index, score in zip(indices, scores, strict=True):
                    results[index] = score.logprob, score.is_greedy
                    if (key := requests[index][0]) is not None:
                        self.cache_hook.add_partial("loglikelihood", key, results[index])
                update(len(results))
        return [results[index] for index in range(len(pairs))]

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        """Each whole text's log-probability, in windows that score every token once."""
        windows: list[list[Any]] = []
        for request in requests:
            ids = self.tok_encode(request.args[0])
            rolling = utils.get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, context_len=1)
            windows.append([(None, *utils.make_disjoint_window(window)) for window in rolling])
        scores = iter(self._loglikelihood_tokens(list(itertools.chain(*windows))))
        totals = [sum(logprob for logprob, _ in itertools.islice(scores, len(own))) for own in windows]
        for request, total in zip(requests, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
        return totals

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        alike: dict[str, list[int]] = {}
        for index, request in enumerate(requests):
            alike.setdefault(repr(request.args[1]), []).append(index)
        texts: dict[int, str] = {}
        with progress("Generating", len(requests)) as update:
            for group in alike.values():
                for first in range(0, len(group), REQUESTS):
                    indices = group[first : first + REQUESTS]
                    prompts = [requests[index].args[0] for index in indices]
                    replies = self._generate(prompts, requests[group[0]].args[1])
                    for index, text in zip(indices, replies, strict=True):
                        texts[index] = text
                        self.cache_hook.add_partial("generate_until", requests[index].args, text)
                    update(len(texts))
        return [texts[index] for index in range(len(requests))]

    def _generate(self, prompts: list[str], asked: Mapping[str, Any]) -> list[str]:
        given = dict(normalize_gen_kwargs(dict(asked), USUAL_NEW_TOKENS))
        stops = [stop for stop in given.pop("until") if stop]
        if given.pop("do_sample"):
            given.setdefault("temperature", 1.0)
        else:
            given = {name: value for name, value in given.items() if name not in ("top_k", "top_p", "min_p")}
            given["temperature"] = 0
        if unknown := sorted(given.keys() - SETTINGS.keys()):
            raise UserError(f"The generation setting {unknown[0]!r} is not supported. {suggest(unknown[0], SETTINGS)}")
        options = {SETTINGS[name]: value for name, value in given.items()}
        room = self.max_length if self.backend == "seq2seq" else self.max_length - options["max_new_tokens"]
        if room < 1:
            raise UserError(f"max_gen_toks leaves no room for a prompt in {self.max_length} tokens. Lower it.")
        rows = [self.tok_encode(prompt) or [self.prefix_token_id] for prompt in prompts]
        self._note_cut(sum(len(row) > room for row in rows))
        self._seed += 1  # a task may ask for several samples of one prompt
        options |= {"folder_settings": True, "seed": self._seed}
        if not self.model.decoder(**options).options.has_beams:  # a search cannot stop early, so its text is cut
            options["stop"] = stops
        completions = self.model.generate([row[-room:] for row in rows], **options)
        texts = [self._text.backend.decode(each.tokens, skip_special_tokens=True) for each in completions]
        return [postprocess_generated_text(text, stops, None) for text in texts]

    @property
    def tokenizer_name(self) -> str:
        """The harness caches a task's rendered chats under this name."""
        return f"{os.path.basename(self._name)}-{utils.hash_string(self.chat_template())[:16]}"

    def chat_template(self, chat_template: bool | str = True) -> str:
        if isinstance(chat_template, str) and chat_template != "default":
            raise UserError("Only the model's default chat template is used. Give --apply_chat_template no name.")
        return default_template(self._text.settings)

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """Without `add_generation_prompt`, the last message is left open for the model to go on with."""
        named = self._text._named_tokens()
        text = render_chat(chat_history, self._text.settings, named, str, add_generation_prompt, variables={})
        if add_generation_prompt:
            return text
        content = chat_history[-1]["content"].lstrip()
        start = text.rfind(content.rstrip())
        if start < 0:
            raise UserError("The model's chat template changes the last message, so the model cannot continue it.")
        is_whole = text.startswith(content, start)  # some templates trim it
        return text[:start] + (content if is_whole else content.rstrip())


def main() -> int:
    from lm_eval.__main__ import cli_evaluate

    runtime.set_cpu_devices()
    runtime.use_compilation_cache()
    try:
        cli_evaluate()
    except UserError as error:
        say(f"error: {error}")
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
