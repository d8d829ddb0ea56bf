"""One request's work, which is done in a thread of its own. The event loop only carries bytes."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Callable, Iterator

from starlette.concurrency import run_in_threadpool
from starlette.types import Message, Send

from pyggml.api import ApiError, Ask, Reply, Served, as_api_error, json_text, parse

MAX_STALL_SECONDS = 30  # that a client may leave a response unread

_JSON = [(b"content-type", b"application/json")]
_EVENTS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class Job:
    """Parses, runs and writes out. While it waits for tokens, its thread may run the model's steps for all requests.

    `admit` is told how many answers the request has, and may refuse it.
    """

    def __init__(self, kind: type[Ask], body: bytes, served: Served, admit: Callable[[int], None]) -> None:
        self.reply: Reply | None = None
        self._loop = asyncio.get_running_loop()
        self._messages: asyncio.Queue[Message] = asyncio.Queue()
        self._finished, self._abandoned = asyncio.Event(), False
        threading.Thread(target=self._work, args=(kind, body, served, admit), daemon=True).start()

    async def deliver(self, send: Send) -> None:
        """Sends the response, unless the client stops reading."""
        with contextlib.suppress(TimeoutError):
            while True:
                message = await self._messages.get()
                async with asyncio.timeout(MAX_STALL_SECONDS):
                    await send(message)
                if "body" in message and not message["more_body"]:
                    return
                await asyncio.sleep(0)  # a backlog must not keep the loop from other requests

    async def close(self) -> None:
        """Ends the answers that are still running, and waits for the thread."""
        self._abandoned = True
        if self.reply and not self._finished.is_set():
            await run_in_threadpool(self.reply.close)
        await self._finished.wait()

    def _work(self, kind: type[Ask], body: bytes, served: Served, admit: Callable[[int], None]) -> None:
        last: list[Message]
        try:
            ask = parse(kind, body)
            admit(ask.n_choices)
            self.reply = reply = ask.reply(served)
            if self._abandoned:
                raise ApiError(400, "the client has left")
            if ask.is_streamed:
                self._put([_start(200, _EVENTS)])
                for event in _events(kind, reply):
                    self._put([_body(event, more=True)])
                last = [_body("")]
            else:
                last = _whole(200, json_text(reply.whole()))
        except Exception as error:
            refusal = as_api_error(error)
            last = _whole(refusal.status, json_text(kind.error_body(refusal)))
        if self.reply:
            self.reply.close()
        self._put(last, is_last=True)

    def _put(self, messages: list[Message], *, is_last: bool = False) -> None:
        def put() -> None:
            for message in messages:
                self._messages.put_nowait(message)
            if is_last:
                self._finished.set()

        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(put)


def _events(kind: type[Ask], reply: Reply) -> Iterator[str]:
    def event(chunk: dict[str, object]) -> str:
        name = f"event: {chunk.get('type', 'error')}\n" if kind.names_events else ""
        return f"{name}data: {json_text(chunk)}\n\n"

    try:
        yield from map(event, reply.chunks())
    except Exception as error:  # the status has been sent, so clients look for an error in the stream
        yield event(kind.error_body(as_api_error(error)))
    else:
        if not kind.names_events:
            yield "data: [DONE]\n\n"


def _whole(status: int, text: str) -> list[Message]:
    return [_start(status, [*_JSON, (b"content-length", b"%d" % len(text))]), _body(text)]  # the JSON is ASCII


def _start(status: int, headers: list[tuple[bytes, bytes]]) -> Message:
    return {"type": "http.response.start", "status": status, "headers": list(headers)}


def _body(text: str, *, more: bool = False) -> Message:
    return {"type": "http.response.body", "body": text.encode(), "more_body": more}
