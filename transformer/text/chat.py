"""Chat templates, rendered as transformers renders them, in Jinja's sandbox."""

import datetime
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from transformer.errors import UserError

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # templates read one of the first two


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for a trainer. It prints what it holds."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: int | None = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter would escape HTML and sort the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> None:
    raise jinja2.TemplateError(message)


@functools.lru_cache(8)
def _compile(template: str) -> jinja2.Template:
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals["raise_exception"] = _refuse
    sandbox.globals["strftime_now"] = lambda layout: datetime.datetime.now().strftime(layout)
    return sandbox.from_string(template)


def default_template(settings: Mapping[str, Any]) -> str:
    template = settings.get("chat_template")
    if not template:
        raise UserError("This model has no chat template. Use an instruction-tuned model, or a plain prompt.")
    if isinstance(template, str):
        return template
    named = template if isinstance(template, Mapping) else {entry["name"]: entry["template"] for entry in template}
    if "default" not in named:
        raise UserError(f"This model has no chat template named 'default', only: {', '.join(named)}.")
    return named["default"]


def _plain(value: Any, escape: Callable[[str], str], where: str) -> Any:
    """A copy that holds only JSON's types, so that a template can call no method of the caller's objects."""
    if isinstance(value, str):
        return escape(value)
    if isinstance(value, Mapping):
        return {_plain(key, escape, where): _plain(item, escape, where) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, escape, where) for item in value]
    if value is None or isinstance(value, int | float):
        return value
    raise UserError(f"{where} holds a {type(value).__name__}. Use texts, numbers, lists and dicts.")


def _message(given: Any, escape: Callable[[str], str], where: str) -> dict[str, Any]:
    example = "as in {'role': 'user', 'content': 'Hello'}"
    if not isinstance(given, Mapping):
        raise UserError(f"{where} is a {type(given).__name__}. Each is a dict, {example}.")
    message = {key: value for key, value in _plain(given, escape, where).items() if value is not None}
    if not isinstance(message.get("role"), str):
        raise UserError(f"{where} has no 'role' that is a text, {example}.")
    if "content" not in message and "tool_calls" not in message:
        raise UserError(f"{where} has no 'content', {example}. It has: {', '.join(map(str, message))}.")
    if not isinstance(message.get("content", ""), str | list):
        raise UserError(f"{where} has a {type(message['content']).__name__} as its 'content'. Give a text.")
    reasoning = [message[key] for key in REASONING_KEYS if key in message]
    if reasoning:
        return {"thinking": reasoning[0], **message, "reasoning_content": reasoning[0]}
    return message


def render_chat(
    messages: Sequence[Mapping[str, Any]],
    settings: Mapping[str, Any],
    named_tokens: Mapping[str, str],
    escape: Callable[[str], str],
    opens_reply: bool = True,
) -> str:
    """The conversation, and with `opens_reply` the assistant's header. `escape` is applied to each text in it."""
    checked = [_message(message, escape, f"Message {number}") for number, message in enumerate(messages, 1)]
    template = default_template(settings)
    variables = {"messages": checked, "tools": None, "documents": None, "add_generation_prompt": opens_reply}
    try:
        text = _compile(template).render({**named_tokens, **variables})
    except Exception as error:  # a template can fail in any way that Python can
        raise UserError(f"The model's chat template failed: {error}") from None
    for number, message in enumerate(checked, 1):
        content = message.get("content")
        if content and isinstance(content, list) and str(content) in text:  # printed as Python prints a list
            raise UserError(
                f"Message {number} has a list of parts as its 'content'. This model's template takes a text."
            )
    return text
