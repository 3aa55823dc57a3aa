"""Chat templates, rendered as transformers renders them, in Jinja's sandbox."""

import datetime
import functools
import json
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from transformer.errors import UserError
from transformer.text.messages import standard_message, standard_tools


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


def default_template(settings: Mapping[str, Any], has_tools: bool = False) -> str:
    template = settings.get("chat_template")
    if not template:
        raise UserError("This model has no chat template. Use an instruction-tuned model, or a plain prompt.")
    if isinstance(template, str):
        return template
    named = template if isinstance(template, Mapping) else {entry["name"]: entry["template"] for entry in template}
    if has_tools and "tool_use" in named:
        return named["tool_use"]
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


def render_chat(
    messages: Sequence[Mapping[str, Any]],
    settings: Mapping[str, Any],
    named_tokens: Mapping[str, str],
    escape: Callable[[str], str],
    opens_reply: bool,
    variables: Mapping[str, Any],
) -> str:
    """The conversation, and with `opens_reply` the assistant's header. `escape` is applied to each text in it.

    `variables` are the template's further ones, such as `tools` and `enable_thinking`.
    """
    given = {name: value for name, value in variables.items() if value is not None}
    if tools := standard_tools(given.pop("tools", [])):
        given["tools"] = tools
    template = default_template(settings, bool(tools))
    for name in given:
        if name not in template:
            warnings.warn(f"The model's chat template has no place for {name!r}, which it leaves out.", stacklevel=1)
    checked = []
    for number, original in enumerate(messages, 1):
        message = _plain(standard_message(original, f"Message {number}"), escape, f"Message {number}")
        if message["role"] == "developer" and "developer" not in template:  # OpenAI's newer name for it
            message["role"] = "system"
        checked.append(message)
    known = {"tools": None, "documents": None, **named_tokens, **_plain(given, escape, "A template's variable")}
    try:
        return _compile(template).render(known | {"messages": checked, "add_generation_prompt": opens_reply})
    except Exception as error:  # a template can fail in any way that Python can
        raise UserError(f"The model's chat template failed: {error}") from None
