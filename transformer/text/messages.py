"""Messages and tools in any of OpenAI's forms, as chat templates expect them. Training and generation share this."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from transformer.errors import UserError

Message = dict[str, Any]
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # templates read one of the first two
EXAMPLE = "as in {'role': 'user', 'content': 'Hello'}"


def standard_message(given: Any, where: str) -> Message:
    """With a text as its content, and with each tool call's arguments parsed, which templates would encode twice."""
    if not isinstance(given, Mapping):
        raise UserError(f"{where} is a {type(given).__name__}. A message must be a dict, {EXAMPLE}.")
    message = {key: value for key, value in given.items() if value is not None}
    if not isinstance(message.get("role"), str):
        raise UserError(f"{where} has no 'role' string, {EXAMPLE}.")
    if message["role"] == "function":
        message["role"] = "tool"
    calls = message.pop("tool_calls", None)
    if call := message.pop("function_call", None):
        calls = [{"type": "function", "function": call}]
    if calls:
        calls = _parsed(calls, f"{where} has tool_calls")
        message["tool_calls"] = [_tool_call(call, where) for call in (calls if isinstance(calls, list) else [calls])]
    elif "content" not in message and "refusal" not in message:
        raise UserError(f"{where} has no 'content', {EXAMPLE}. It has: {', '.join(map(str, message))}.")
    message["content"] = _text(message.get("content", message.get("refusal", "")), where)
    if reasoning := [message[key] for key in REASONING_KEYS if key in message]:
        return {"thinking": reasoning[0], **message, "reasoning_content": reasoning[0]}
    return message


def _text(content: Any, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise UserError(f"{where} has {content!r:.40} as its 'content', which is not a string. Put it in quotes.")
    parts = [part.get("text", part.get("refusal")) if isinstance(part, Mapping) else part for part in content]
    for part, text in zip(content, parts, strict=True):
        if not isinstance(text, str):
            raise UserError(f"{where} has a part that is not text: {part!r:.60}. This model reads only text.")
    return "".join(map(str, parts))


def _parsed(value: Any, what: str) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value.strip() or "{}")
    except (RecursionError, ValueError) as error:
        raise UserError(f"{what} that are not valid JSON ({error}). They begin {value[:40]!r}.") from None


def _tool_call(call: Any, where: str) -> Any:
    if not isinstance(call, Mapping):
        raise UserError(f"{where} has a tool call that is a {type(call).__name__}. A tool call must be a dict.")
    if isinstance(call.get("function"), Mapping):
        return {**call, "function": _tool_call(call["function"], where)}
    if "arguments" in call:
        return {**call, "arguments": _parsed(call["arguments"], f"{where} has a tool call with arguments")}
    return call


def standard_tools(tools: Any, where: str = "tools") -> list[Any]:
    """JSON schemas of functions. A bare one, as in OpenAI's older `functions`, is wrapped as a tool."""
    tools = _parsed(tools, f"{where} holds tools")
    tools = [tools] if isinstance(tools, Mapping) else tools
    if not isinstance(tools, Sequence) or not all(isinstance(tool, Mapping) for tool in tools):
        raise UserError(f"{where} must be a list of JSON schemas, as in [{{'type': 'function', 'function': {{...}}}}].")
    return [tool if "type" in tool else {"type": "function", "function": tool} for tool in tools]
