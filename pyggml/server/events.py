"""A reply as server-sent events or JSON lines, with keep-alives for the minutes in which the model says nothing.

A comment line would not do. Parsers drop it, and the idle timers of Codex and others count only the events that they
get. So each API's keep-alive is an event of its own that adds nothing to the answer.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable
from typing import ClassVar

from pyggml.api import Ask, Reply, as_api_error, json_text
from pyggml.api.anthropic import MessagesAsk
from pyggml.api.asks import Json
from pyggml.api.llama_server.infill import InfillAsk, InfillReply
from pyggml.api.ollama import GenerateAsk, OllamaChatAsk
from pyggml.api.ollama.answering import AnsweringReply
from pyggml.api.openai.chat import ChatAsk
from pyggml.api.openai.choices import ChoicesReply
from pyggml.api.openai.completions import TextAsk
from pyggml.api.openai.responses import ResponsesAsk
from pyggml.server.page.answers import PageAsk, PageReply


class EventWriter:
    """One thread calls `write_all`, and is busy with the model most of the time. Another calls `keep_alive`."""

    media_type: ClassVar[str] = "text/event-stream"
    farewell: ClassVar[bytes] = b""  # follows the last event of a stream that has not failed

    def __init__(self, ask: Ask, reply: Reply, write: Callable[[bytes], None]) -> None:
        self._ask = ask
        self._reply = reply
        self._write = write
        self._first: Json | None = None  # the first event that was written
        self._has_ended = False
        self._lock = threading.Lock()

    def write_all(self) -> None:
        """Lasts until the reply has ended."""
        try:
            for chunk in self._reply.chunks():
                with self._lock:
                    self._write_event(self._fitted(chunk))
        except Exception as error:  # the status has been sent, so clients look for an error in the stream
            self._end(self._event(self._ask.error_body(as_api_error(error))))
        else:
            self._end(self.farewell)

    def keep_alive(self) -> None:
        """Never waits: if the other thread is writing an event, none is needed."""
        if not self._lock.acquire(blocking=False):
            return
        try:
            if not self._has_ended and (chunk := self._idle_chunk()):
                self._write_event(chunk)
        finally:
            self._lock.release()

    def _idle_chunk(self) -> Json | None:
        """The keep-alive, if the stream can take one now."""
        raise NotImplementedError

    def _fitted(self, chunk: Json) -> Json:
        """The reply's chunk, as it has to be after the keep-alives so far."""
        return chunk

    def _write_event(self, chunk: Json) -> None:
        self._first = self._first or chunk
        self._write(self._event(chunk))

    def _event(self, chunk: Json) -> bytes:
        name = f"event: {chunk.get('type', 'error')}\n" if self._ask.names_events else ""
        return f"{name}data: {json_text(chunk)}\n\n".encode()

    def _end(self, last_words: bytes) -> None:
        with self._lock:
            self._has_ended = True
            self._write(last_words)


class MessagesWriter(EventWriter):
    """Anthropic has an event for the purpose."""

    def _idle_chunk(self) -> Json | None:
        return {"type": "ping"} if self._first else None

    def _fitted(self, chunk: Json) -> Json:
        self._has_ended = chunk["type"] == "message_stop"
        return chunk


class ResponsesWriter(EventWriter):
    """Says again that the response is in progress. All events are numbered here, so that there are no gaps."""

    def __init__(self, ask: Ask, reply: Reply, write: Callable[[bytes], None]) -> None:
        super().__init__(ask, reply, write)
        self._numbers = itertools.count()
        self._output: list[Json] = []  # the items that are whole

    def _idle_chunk(self) -> Json | None:
        if not self._first:
            return None
        response = self._first["response"] | {"output": self._output}
        return self._fitted({"type": "response.in_progress", "response": response})

    def _fitted(self, chunk: Json) -> Json:
        if chunk["type"] == "response.output_item.done":
            self._output.append(chunk["item"])
        elif chunk["type"] in ("response.completed", "response.incomplete", "response.failed"):
            self._has_ended = True
        return chunk | {"sequence_number": next(self._numbers)}


class TextWriter(EventWriter):
    """Adds nothing to the first choice that has not ended. A chunk without choices would trip many clients."""

    farewell: ClassVar = b"data: [DONE]\n\n"

    _reply: ChoicesReply

    def _idle_chunk(self) -> Json | None:
        done = self._reply.answers.done
        index = next((index for index in range(self._ask.n_choices) if index not in done), None)
        if index is None:
            return None
        choice = {"index": index, "finish_reason": None, "logprobs": None} | self._nothing(index)
        return self._reply.head | {"choices": [choice]}

    def _nothing(self, index: int) -> Json:
        return {"text": ""}


class ChatWriter(TextWriter):
    """A choice's role has to be in its first delta, and in no other: clients join what comes twice."""

    def __init__(self, ask: Ask, reply: Reply, write: Callable[[bytes], None]) -> None:
        super().__init__(ask, reply, write)
        self._started: set[int] = set()  # the choices that have had a delta

    def _nothing(self, index: int) -> Json:
        return {"delta": self._with_role_once(index, {})}

    def _fitted(self, chunk: Json) -> Json:
        choices = [
            choice | {"delta": self._with_role_once(choice["index"], choice["delta"])} for choice in chunk["choices"]
        ]
        return chunk | {"choices": iter(choices)}

    def _with_role_once(self, index: int, delta: Json) -> Json:
        if index in self._started:
            return {name: value for name, value in delta.items() if name != "role"}
        self._started.add(index)
        return {"role": "assistant"} | delta


class PageWriter(EventWriter):
    """The chat page is told how far its prompt has got."""

    _reply: PageReply

    def _idle_chunk(self) -> Json | None:
        return self._reply.progress() if self._first else None


class InfillWriter(EventWriter):
    """Adds no text."""

    _reply: InfillReply

    def _idle_chunk(self) -> Json | None:
        return None if self._reply.answers.done else self._reply.chunk()


class OllamaWriter(EventWriter):
    """One object on each line. The clients parse every line, so an empty one is no keep-alive."""

    media_type: ClassVar = "application/x-ndjson"

    def _idle_chunk(self) -> Json | None:
        return self._reply.chunk() if isinstance(self._reply, AnsweringReply) else None

    def _fitted(self, chunk: Json) -> Json:
        self._has_ended = chunk["done"]
        return chunk

    def _event(self, chunk: Json) -> bytes:
        return f"{json_text(chunk)}\n".encode()


WRITERS: dict[type[Ask], type[EventWriter]] = {
    ChatAsk: ChatWriter,
    TextAsk: TextWriter,
    ResponsesAsk: ResponsesWriter,
    MessagesAsk: MessagesWriter,
    InfillAsk: InfillWriter,
    OllamaChatAsk: OllamaWriter,
    GenerateAsk: OllamaWriter,
    PageAsk: PageWriter,
}
