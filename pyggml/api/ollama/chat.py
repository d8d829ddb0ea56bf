"""Ollama's /api/chat."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar, Literal

from pydantic import Field

from pyggml.api.asks import Items, Json, Served
from pyggml.api.fields import Fields
from pyggml.api.ollama.answering import AnsweringAsk
from pyggml.api.openai.content import content_of
from pyggml.api.openai.toolbox import Toolbox
from pyggml.api.truncation import truncated
from pyggml.runtime.engine.prompts import Encoded


class Function(Fields):
    """What a past call called."""

    where: ClassVar = "messages.tool_calls.function"
    unused: ClassVar = frozenset(("index",))

    name: str
    arguments: Any = None


class Call(Fields):
    """A past call. Most clients send no id."""

    where: ClassVar = "messages.tool_calls"
    unused: ClassVar = frozenset(("index", "type"))

    id: str = ""
    function: Function


class Message(Fields):
    """An item of `messages`."""

    where: ClassVar = "messages"

    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    thinking: str = ""
    images: Items[str] = Field([])
    tool_calls: Items[Call] = Field(default=[])
    tool_name: str = ""
    tool_call_id: str = ""

    @classmethod
    def tidied(cls, fields: Json) -> Json:
        match fields:
            case {"role": str(role)}:
                return fields | {"role": role.lower()}
        return fields

    def for_template(self) -> Json:
        """The message without its calls. Its pictures come before its text."""
        message: Json = {"role": self.role, "content": self.content}
        if self.images:
            parts = [{"type": "image", "data": data} for data in self.images]
            parts.append({"type": "text", "text": self.content})
            message["content"] = content_of(parts, self.role, "images", "")
        if self.thinking:
            message["reasoning_content"] = self.thinking
        if self.tool_name:
            message["name"] = self.tool_name
        return message


class OllamaChatAsk(AnsweringAsk):
    """The body. A last message of the assistant's is the start of the answer."""

    messages: Items[Message] = Field([])
    tools: Items[Json] = Field([])

    @property
    def is_empty(self) -> bool:
        if len(self.messages) == 1 and self.messages[0].role == "assistant":  # only the start of an answer
            return not self.messages[0].content
        return not self.messages

    def encoded(self, served: Served) -> Encoded:
        llm = served.llm
        messages = _conversation(self.messages)
        if self.system and self.messages[0].role != "system":  # Open WebUI sends it here too
            messages.insert(0, {"role": "system", "content": self.system})
        last = self.messages[-1]
        is_begun = last.role == "assistant" and not last.tool_calls
        if is_begun and not last.content:
            messages.pop()
        options = self.chat_options(served)
        options["tools"] = Toolbox(self.tools).specs
        options["continue_final_message"] = is_begun and bool(last.content)

        def encode(kept: list[Json]) -> Encoded:
            return llm.encode(kept, **options)

        return truncated(llm, messages, encode, self.answer_limit) if self.may_truncate(llm) else encode(messages)

    def said(self, text: str = "", thought: str | None = None, calls: Sequence[Json] = ()) -> Json:
        message: Json = {"role": "assistant", "content": text}
        if thought:
            message["thinking"] = thought
        if calls:
            message["tool_calls"] = list(calls)
        return {"message": message}


def _conversation(given: Sequence[Message]) -> list[Json]:
    """The messages, with ids that tie each result to its call."""
    messages = []
    open_calls = _OpenCalls([])
    for index, message in enumerate(given):
        written = message.for_template()
        if message.tool_calls:
            calls = [
                {"id": call.id or f"call_{index}_{number}", "function": call.function.model_dump()}
                for number, call in enumerate(message.tool_calls)
            ]
            written["tool_calls"] = calls
            open_calls = _OpenCalls(calls)
        elif message.role == "tool":
            written["tool_call_id"] = open_calls.answered_by(message)
        messages.append(written)
    return messages


class _OpenCalls:
    """Those of one message that have no result yet."""

    def __init__(self, calls: Sequence[Json]) -> None:
        self._ids = {call["id"] for call in calls}
        self._by_tool: dict[str, list[str]] = {}  # the ids, with the first at the end; "" stands for any tool
        for call in reversed(calls):
            for name in ("", call["function"]["name"]):
                self._by_tool.setdefault(name, []).append(call["id"])

    def answered_by(self, result: Message) -> str:
        """The id that the result gives, or else that of the first open call of its tool."""
        id = result.tool_call_id
        waiting = self._by_tool.get(result.tool_name) or self._by_tool.get("", [])
        while id not in self._ids and waiting:
            id = waiting.pop()
        self._ids.discard(id)
        return id
