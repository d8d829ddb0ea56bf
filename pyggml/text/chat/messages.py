"""Check a conversation, and put it in the form that its template understands."""

from __future__ import annotations

import contextlib
import hashlib
import json
import re
import secrets
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from pyggml.text.chat import order, pictures
from pyggml.text.chat.call_study import GENERIC, Calls
from pyggml.text.chat.chat_format import ChatFormat
from pyggml.text.chat.thoughts import with_thought
from pyggml.text.chat.turn_study import INSTRUCTING, Turns
from pyggml.text.tools.definitions import CALL_ID, Json, ToolCall
from pyggml.text.tools.typed import as_plain

Message = Mapping[str, Any]

_PARTS = ("text", "image", "image_url", "input_image", "input_audio", "audio_url", "video_url", "file")


def checked(messages: Sequence[Message], gallery: pictures.Gallery) -> list[Json]:
    """Copies in which content is one string, a call's arguments are a dictionary, and a result has its tool's name.

    Pictures go to the `gallery`, and leave marks in the content.
    """
    if isinstance(messages, str | Mapping) or not messages:
        raise ValueError('messages should be a list like [{"role": "user", "content": "Hello"}]')
    result = []
    names: dict[str, str] = {}  # of the tools that were called, by the call's id
    for given in messages:
        if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
            raise ValueError(f'a message should be like {{"role": "user", "content": "Hello"}}, not {given!r:.80}')
        message = {key: value for key, value in given.items() if value is not None}
        calls = message.pop("tool_calls", [])
        if not isinstance(calls, list | tuple):
            raise ValueError(f"a message's tool_calls should be a list, not {calls!r:.40}")
        if calls:
            message["tool_calls"] = [_call(call) for call in calls]
            names |= {call["id"]: call["function"]["name"] for call in message["tool_calls"]}
        if message["role"] == "tool":
            id = message.setdefault("tool_call_id", "")
            if not isinstance(id, str):
                raise ValueError("a message's tool_call_id should be a string")
            if id in names:
                message.setdefault("name", names[id])
        result.append(message | {"content": _content(message, gallery)})
    return result


def adapted(messages: Sequence[Json], turns: Turns) -> list[Json]:
    """The messages with roles, calls and results that the template can take."""
    has_tool_use = any(message["role"] == "tool" or "tool_calls" in message for message in messages)
    result = order.with_ordered_results(messages)
    if turns.shows_question:
        result = order.with_shown_roles(result, turns)
    if has_tool_use:
        result = with_native_calls(result, turns) if turns.format.calls.is_native else with_generic_calls(result)
    return order.with_alternating_roles(result, turns) if turns.shows_question else result


def with_thoughts(messages: Sequence[Json], format: ChatFormat) -> list[Json]:
    """Each thought where the template looks for it, whichever of the usual fields it came in."""
    result = []
    for message in messages:
        thought = next(filter(None, map(message.get, order.THOUGHT_FIELDS)), None)
        if isinstance(thought, str) and message["role"] == "assistant" and (field := format.thoughts.field):
            if "tool_calls" in message and not format.calls.takes_thought_with_text:
                message = message | {"content": ""}
            message = with_thought(message, thought, field)
        result.append(message)
    return result


def with_native_calls(messages: Sequence[Json], turns: Turns) -> list[Json]:
    """Calls and results within what the template can take. The results are in the order of the calls."""
    calls = turns.format.calls
    result: list[Json] = []
    later: deque[Json] = deque()  # where a turn has room for one call, each further one waits for its result
    for message in messages:
        follows_result = result and result[-1]["role"] == "tool"
        if message["role"] == "tool":
            if follows_result and later:
                result.append({"role": "assistant", "content": "", "tool_calls": [later.popleft()]})
            id = message["tool_call_id"]
            message = message | {"tool_call_id": _short(id) if calls.needs_short_ids else id}
        elif "tool_calls" in message:
            made = [_native(call, calls) for call in message["tool_calls"]]
            n_now = 1 if calls.syntaxes[0].separator is None else len(made)
            later = deque(made[n_now:])
            message = message | {"tool_calls": made[:n_now]}
        elif follows_result and message["role"] != "assistant":
            is_turn_open = bool(turns.opener_before_words)  # such a template has the results in the model's turn
            if is_turn_open or not calls.takes_user_after_result:
                result.append({"role": "assistant", "content": " "})  # an empty one is refused too
        result.append(message)
    return result


def rendered(messages: Sequence[Json], variables: dict[str, Any], turns: Turns) -> str:
    """The text. Words that came with a call stand before it, as the model wrote them.

    Where the template would put them after the result and end the turn there, it gets the call alone, with a mark on
    its name. The words are then put in at that mark.
    """
    messages = with_thoughts(messages, turns.format)
    wordy = [index for index, message in enumerate(messages) if "tool_calls" in message and message["content"]]
    if not wordy or not (opener := turns.opener_before_words):
        return turns.format.render(messages, variables)
    mark = secrets.token_hex(8)
    marked = list(messages)
    for index in wordy:
        first, *others = messages[index]["tool_calls"]
        function = first["function"] | {"name": f"{mark}{index}_{first['function']['name']}"}
        marked[index] = messages[index] | {"content": "", "tool_calls": [first | {"function": function}, *others]}

    def with_words(found: re.Match[str]) -> str:
        return f"{messages[int(found[2])]['content']}{opener}" if found[1] else ""

    return re.sub(rf"({re.escape(opener)})?{mark}(\d+)_", with_words, turns.format.render(marked, variables))


def with_generic_calls(messages: Sequence[Json]) -> list[Json]:
    """Calls as the assistant's text and results as the user's, for a template that knows neither."""
    result: list[Json] = []
    joined: list[list[str]] = []  # the parts of each one's content
    after_result = False
    for message in messages:
        role = message["role"]
        parts = [message["content"]]
        for call in message.get("tool_calls", ()):
            name = call["function"]["name"]
            arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
            parts.append(GENERIC.head + name + GENERIC.middle + arguments + GENERIC.close)
        if role == "tool":
            parts = [f"<tool_response>\n{message['content']}\n</tool_response>"]
            message = {"role": "user"}
        if after_result and message["role"] == "user":  # many templates want the roles to alternate
            joined[-1] += parts
        else:
            result.append({key: value for key, value in message.items() if key != "tool_calls"})
            joined.append(parts)
        after_result = role == "tool"
    return [
        message | {"content": "\n".join(filter(None, parts))} for message, parts in zip(result, joined, strict=True)
    ]


def with_tool_list(messages: Sequence[Json], specs: Sequence[Json], example: str, format: ChatFormat) -> list[Json]:
    """The tools in the system prompt, for a template that does not list them."""
    listed = "\n".join(json.dumps(spec["function"], ensure_ascii=False) for spec in specs)
    text = f"You can call these functions:\n{listed}\n\nTo call one, answer like this:\n{example}"
    first, *rest = messages
    if first["role"] in INSTRUCTING:
        return [first | {"content": f"{first['content']}\n\n{text}"}, *rest]
    if format.takes_system:
        return [{"role": "system", "content": text}, *messages]
    return [first | {"content": f"{text}\n\n{first['content']}"}, *rest]


def _content(message: Json, gallery: pictures.Gallery) -> str:
    """OpenAI's clients may give a list of parts, and a program may give what its tool returned."""
    may_be_missing = message["role"] in ("assistant", "tool")
    content = message.get("content", "" if may_be_missing else None)
    if message["role"] == "tool" and not isinstance(content, str) and not _is_parts(content):
        return json.dumps(content, ensure_ascii=False, default=as_plain)
    if isinstance(content, list):
        content = "".join(_text_of(part, message["role"], gallery) for part in content)
    if not isinstance(content, str):
        raise ValueError(f"a message's content should be a string, not {content!r:.40}")
    return content


def _text_of(part: Any, role: str, gallery: pictures.Gallery) -> str:
    kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
    if kind in pictures.PARTS:
        return gallery.mark(part, role)
    if kind != "text" or not isinstance(text := part.get("text"), str):
        raise ValueError(
            f'content of type {kind!r:.40} is not supported; give {{"type": "text", "text": ...}} '
            'or {"type": "image", "image": ...}'
        )
    return text


def _is_parts(content: object) -> bool:
    if not content or not isinstance(content, list):
        return False
    return all(isinstance(part, Mapping) and part.get("type") in _PARTS for part in content)


def _call(call: Any) -> Json:
    call = call.as_openai if isinstance(call, ToolCall) else call
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(name := function.get("name"), str):
        raise ValueError(f"each of tool_calls should have a function with a name and arguments, not {call!r:.80}")
    arguments = _arguments(function.get("arguments"))
    return {"id": str(call.get("id") or ""), "type": "function", "function": {"name": name, "arguments": arguments}}


def _arguments(given: Any) -> Mapping[str, Any]:
    """What is no JSON object is shown as one argument. A past call stays in the history, so it cannot be refused."""
    value = given
    if isinstance(given, str):
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(given.strip() or "{}")
    if isinstance(value, Mapping):
        return value
    if not value:
        return {}
    return {"invalid_arguments": given if isinstance(given, str) else json.dumps(given, default=str)}


def _native(call: Json, calls: Calls) -> Json:
    if calls.arguments_as_text:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        call = call | {"function": call["function"] | {"arguments": arguments}}
    return call | {"id": _short(call["id"])} if calls.needs_short_ids else call


def _short(id: str) -> str:
    return id if re.fullmatch(CALL_ID, id) else hashlib.sha256(id.encode(errors="replace")).hexdigest()[:9]
