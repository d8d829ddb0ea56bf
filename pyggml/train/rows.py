"""A row of training data, in any of the forms that people save, as a chat or a text."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from pyggml.text.chat.order import THOUGHT_FIELDS
from pyggml.text.chat.prompt import template_variables
from pyggml.text.tools.definitions import Json

_EXAMPLE = '{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]}'
_NO_PICTURES = "it has a picture, and only text can be trained"
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "function": "tool",
    "ipython": "tool",
    "observation": "tool",
}
_PICTURE_PARTS = ("image", "image_url", "input_image")
_TEXT_PARTS = ("text", "input_text", "output_text")


class Chat(NamedTuple):
    """A conversation in OpenAI's form, with what else its template gets."""

    messages: list[Json]
    tools: list[Json]
    variables: Json


def read_row(given: Any) -> Chat | str:
    """The chat or the text in a row of JSON data. A ValueError says what is wrong with it."""
    if isinstance(given, list) and given and isinstance(given[0], dict) and "role" in given[0]:
        given = {"messages": given}
    if not isinstance(given, dict):
        raise ValueError(f'it should be an object like {_EXAMPLE} or {{"text": "..."}}')
    row = _present(given)
    if row.get("images") or row.get("image"):
        raise ValueError(_NO_PICTURES)
    messages = _messages_in(row)
    if messages is None:
        return _text_in(row)

    tools = _tools(row.get("tools") or row.get("functions") or [])
    messages = [_message(message, tools) for message in messages]
    if row.get("system") and messages[0]["role"] != "system":
        messages.insert(0, _message({"role": "system", "content": row["system"]}, tools))
    variables = _parsed(row.get("chat_template_kwargs") or {}, dict, "chat_template_kwargs")
    return Chat(messages, tools, template_variables(_present(variables), row.get("reasoning_effort")))


def _present(fields: Json) -> Json:
    """Tables give each row the fields of all the others, as nulls."""
    return {key: value for key, value in fields.items() if value is not None}


def _parsed(value: Any, kind: type, name: str) -> Any:
    """Tables also keep what has no fixed shape as a string of JSON."""
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except ValueError:
            raise ValueError(f"{name} is a string that is not JSON") from None
    if not isinstance(value, kind):
        raise ValueError(f"{name} should be {'a list' if kind is list else 'an object'}")
    return value


def _text_in(row: Json) -> str:
    if "text" not in row:
        fields = ", ".join(f"{key!r:.20}" for key in list(row)[:6]) or "no fields"
        raise ValueError(f'it has {fields}, but neither "messages" nor "text"; write it like {_EXAMPLE}')
    if not isinstance(row["text"], str):
        raise ValueError("its text should be a string")
    if not row["text"].strip():
        raise ValueError("its text is empty")
    return row["text"]


def _messages_in(row: Json) -> list[Any] | None:
    """OpenAI's messages, ShareGPT's conversations, Alpaca's instruction, or a prompt and its completion."""
    for name in ("messages", "conversations", "conversation"):
        if row.get(name):
            return _parsed(row[name], list, name) or None
    if "instruction" in row and "output" in row:
        parts = [_as_text(row.get(name, "")) for name in ("instruction", "input")]
        question = "\n\n".join(filter(None, parts))
        pairs = [*_parsed(row.get("history") or [], list, "history"), [question, row["output"]]]
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
            raise ValueError("history should be a list of pairs, each a question and its answer")
        return [message for asked, answer in pairs for message in _as("user", asked) + _as("assistant", answer)]
    if "prompt" in row and "completion" in row:
        prompt = [
            message | {"weight": 0} if isinstance(message, dict) else message for message in _as("user", row["prompt"])
        ]
        return prompt + _as("assistant", row["completion"]) or None
    if "messages" in row and "text" not in row:
        raise ValueError("it has no messages")
    return None


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _as(role: str, given: Any) -> list[Any]:
    return given if isinstance(given, list) else [{"role": role, "content": given}]


def _message(given: Any, tools: list[Json]) -> Json:
    if not isinstance(given, dict):
        raise ValueError('each message should be an object like {"role": "user", "content": "Hi"}')
    message = _present(given)
    if "from" in message and "role" not in message:  # ShareGPT's
        message["role"] = message.pop("from")
        message["content"] = message.pop("value", None)
    role = str(message.get("role", "")).strip().lower()
    if role == "function_call":
        message["function_call"] = _parsed(message.pop("content", None), dict, "a function_call's value")
        role = "assistant"
    if role not in _ROLES:
        raise ValueError(f"a message has the role {role!r:.40}; use system, user, assistant or tool")
    message["role"] = _ROLES[role]
    if message.get("images"):
        raise ValueError(_NO_PICTURES)
    if isinstance(message.get("content"), list):
        message |= _from_parts(message["content"], is_result=message["role"] == "tool")
    if message["role"] != "assistant":
        message.pop("weight", None)
        return message

    if message.get("weight", 1) not in (0, 1):
        raise ValueError("a message's weight should be 0 or 1")
    calls = _parsed(message.pop("tool_calls", None) or [], list, "tool_calls")
    if "function_call" in message:
        calls = [*calls, message.pop("function_call")]
    is_counted = message.get("weight", 1) == 1
    if calls:
        message["tool_calls"] = [_call(call, tools, is_counted) for call in calls]
    elif is_counted and not any(str(message.get(field) or "").strip() for field in ("content", *THOUGHT_FIELDS)):
        raise ValueError('an answer is empty; write it, or give its message "weight": 0')
    return message


def _from_parts(parts: list[Any], *, is_result: bool) -> Json:
    """The fields of a message whose content is a list. A tool may also have returned a list of its own."""
    texts = []
    thoughts = []
    for part in parts:
        fields = _present(part) if isinstance(part, dict) else {}
        kind = fields.get("type", "text" if list(fields) == ["text"] else None)
        if kind in _PICTURE_PARTS:
            raise ValueError(_NO_PICTURES)
        if kind in _TEXT_PARTS and isinstance(fields.get("text"), str):
            texts.append(fields["text"])
        elif kind == "thinking" and isinstance(thought := fields.get("thinking", fields.get("text")), str):
            thoughts.append(thought)
        elif is_result:
            return {}
        else:
            raise ValueError(f'content of type {kind!r:.40} cannot be trained; give {{"type": "text", "text": ...}}')
    if thoughts:
        return {"content": "".join(texts), "reasoning_content": "".join(thoughts)}
    return {"content": "".join(texts)} if parts or not is_result else {}


def _call(given: Any, tools: list[Json], is_counted: bool) -> Any:
    """A chat takes any arguments in its history, but a model must not learn ones that cannot be read."""
    if not isinstance(given, dict):
        return given
    call = _present(given)
    function = call.get("function", call)
    if not isinstance(function, dict):
        return call
    arguments = function.get("arguments") or {}
    if isinstance(arguments, dict):
        arguments = _without_padding(arguments, _parameters(tools, function.get("name")))
    elif is_counted:
        arguments = _parsed(arguments, dict, "a call's `arguments`")
    return {"id": call.get("id"), "function": {"name": function.get("name"), "arguments": arguments}}


def _parameters(tools: list[Json], name: object) -> Json:
    for tool in tools:
        match tool.get("function", tool):
            case {"name": found, "parameters": {"properties": dict(properties)}} if found == name:
                return properties
    return {}


def _without_padding(arguments: Json, parameters: Json) -> Json:
    """A null is an argument only where its parameter allows one. Any other was put in by a table."""
    kept = {}
    for name, value in arguments.items():
        if _allows_null(parameters.get(name)):
            kept[name] = value
        elif value is not None:
            kept[name] = _without_nulls(value)
    return kept


def _allows_null(schema: Any) -> bool:
    text = json.dumps(schema)
    return '"null"' in text or '"nullable": true' in text


def _without_nulls(value: Any) -> Any:
    """At any depth, but for the default of a parameter that may be null."""
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: _without_nulls(item)
        for key, item in value.items()
        if item is not None or (key == "default" and _allows_null(value))
    }


def _tools(given: Any) -> list[Json]:
    tools = _parsed(given, list, "tools") if isinstance(given, str) else _without_nulls(_parsed(given, list, "tools"))
    return [_tool(tool) for tool in tools]


def _tool(given: Any) -> Json:
    tool: Json = _parsed(given, dict, "each of the tools")
    function = tool.get("function", tool)
    if isinstance(function, dict) and isinstance(function.get("parameters"), str):
        function["parameters"] = _parsed(function["parameters"], dict, "a tool's `parameters`")
    return tool
