"""One request and its response. The work is done in a thread of its own, and the event loop only carries bytes."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect
from starlette.responses import Response, StreamingResponse
from starlette.types import Message, Receive, Scope, Send

from pyggml.api import ApiError, Ask, Reply, Served, as_api_error, json_text, parse
from pyggml.api.asks import Json
from pyggml.api.models import Offer
from pyggml.api.ollama import AnsweringAsk, OllamaAsk
from pyggml.runtime import Stream
from pyggml.server.events import WRITERS, EventWriter
from pyggml.server.metrics import TALLY_KEY, Tally
from pyggml.server.progress import ProgressLog
from pyggml.server.queue import AnswerQueue

MAX_STALL_SECONDS = 30  # that a client may leave a response unread
KEEP_ALIVE_SECONDS = 5  # between keep-alives in a stream that is silent
PROGRESS_SECONDS = 10  # between the log's lines about a prompt
PATIENCE_SECONDS = 45  # before a whole response starts without its answer; proxies often give up after 60

_LOG = logging.getLogger("pyggml.server")

# Lends the model that a request names. While it has to wait for it, it keeps asking whether the client has left.
Borrow = Callable[[Ask, Callable[[], bool]], AbstractContextManager[Served]]
# Unloads the model that a request names unless it is in use, and tells how things stand then.
Unload = Callable[[Ask], Offer]


class Exchange(Response):
    """Parses, runs and writes out. While it waits for tokens, its thread may run the model's steps for all requests.

    That is why the thread never waits for the client, and is not one of Starlette's pool, which has only a few.
    """

    def __init__(self, kind: type[Ask], body: bytes, borrow: Borrow, unload: Unload, queue: AnswerQueue) -> None:
        super().__init__()
        self._kind = kind
        self._request_body = body
        self._borrow = borrow
        self._unload = unload
        self._queue = queue
        self._reply: Reply | None = None
        self._tally: Tally | None = None
        self._is_streamed = False
        self._is_in_order = False  # as far as can be told: it has a reply, or waits for its model
        self._stream_has_begun = False
        self._came_at = time.monotonic()
        self._writer: EventWriter | None = None
        self._has_written = False  # since the last look for silence
        self._is_abandoned = False
        self._deadline: asyncio.Timeout | None = None

        # What the thread hands to the loop.
        self._loop = asyncio.get_running_loop()
        self._response: asyncio.Future[Response] = self._loop.create_future()
        self._events: asyncio.Queue[bytes | None] = asyncio.Queue()  # None ends a stream
        self._finished = asyncio.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Lasts until the response is sent, or the client has left or stopped reading."""
        self._queue.hold(self, 1)
        try:
            threading.Thread(target=self._work, daemon=True).start()
            try:
                await self._deliver(scope, receive, send)
            finally:
                await self._end_work()
                scope[TALLY_KEY] = self._tally
        finally:
            self._queue.release(self)

    def end_within(self, seconds: float) -> None:
        """Drops whatever is not sent by then."""
        if self._deadline:
            self._deadline.reschedule(self._loop.time() + seconds)

    async def _deliver(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_unless_stalled(message: Message) -> None:
            async with asyncio.timeout(MAX_STALL_SECONDS):
                await send(message)

        chores = [asyncio.create_task(self._keep_stream_alive()), asyncio.create_task(self._log_progress(scope))]
        try:
            async with asyncio.timeout(None) as self._deadline:
                await self._respond(scope, receive, send_unless_stalled)
        except* (TimeoutError, ClientDisconnect):
            pass  # there is nobody to tell
        finally:
            self._deadline = None
            for chore in chores:
                chore.cancel()

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        while not await self._is_ready_within(PATIENCE_SECONDS, receive):
            if self._is_in_order and not self._is_streamed:
                await self._respond_late(receive, send)
                return
        await self._response.result()(scope, receive, send)

    async def _respond_late(self, receive: Receive, send: Send) -> None:
        """Sends the status now, and white space, which JSON allows, until the body is there.

        It has no newline, since Ollama's Go client parses each line.
        """
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"application/json")]})
        while not await self._is_ready_within(KEEP_ALIVE_SECONDS, receive):
            await send({"type": "http.response.body", "body": b" ", "more_body": True})
        response = self._response.result()
        has_failed = response.status_code != 200
        if has_failed:  # the body is left unfinished, so that no client takes the error for an answer
            _LOG.warning("a response failed with %d after its status was sent, and is cut off", response.status_code)
        await send({"type": "http.response.body", "body": response.body, "more_body": has_failed})

    async def _is_ready_within(self, seconds: float, receive: Receive) -> bool:
        """Starlette notices a client that leaves during a stream. This notices one that leaves before the response."""
        departure = asyncio.create_task(_departure(receive))
        either: list[asyncio.Future[Any]] = [self._response, departure]
        try:
            done, _ = await asyncio.wait(either, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        finally:
            departure.cancel()
        if done and not self._response.done():
            raise ClientDisconnect
        return self._response.done()

    async def _keep_stream_alive(self) -> None:
        """The thread cannot do this: one step of the model may take longer than a client waits."""
        while True:
            self._has_written = False
            await asyncio.sleep(self._kind.keep_alive_seconds or KEEP_ALIVE_SECONDS)
            if not self._has_written:
                self._keep_alive()

    def _keep_alive(self) -> None:
        if writer := self._writer:
            writer.keep_alive()
        elif self._stream_has_begun and not self._tally:
            # There is no reply to make an event of, so this is what parsers skip.
            has_events = WRITERS[self._kind].media_type == "text/event-stream"
            self._events.put_nowait(b": waiting for the model\n\n" if has_events else b" ")

    async def _log_progress(self, scope: Scope) -> None:
        log = ProgressLog(scope["route"].path)
        while True:
            await asyncio.sleep(PROGRESS_SECONDS)
            log.report(self._streams())

    def _streams(self) -> list[Stream]:
        reply = self._reply
        return reply.answers.streams if reply and reply.answers else []

    async def _end_work(self) -> None:
        """Ends the answers that are still running, and waits for the thread."""
        self._is_abandoned = True
        if self._reply:
            await run_in_threadpool(self._close_reply)
        await self._finished.wait()

    def _close_reply(self) -> None:
        if reply := self._reply:
            reply.close()

    # The rest runs in the thread.

    def _work(self) -> None:
        try:
            whole = self._answer()
        except Exception as error:
            whole = refusal_response(self._kind, error)
        if whole:
            self._in_loop(self._response.set_result, whole)
        else:
            self._in_loop(self._events.put_nowait, None)
        self._in_loop(self._finished.set)

    def _answer(self) -> Response | None:
        """The whole response, or None once it has been streamed."""
        ask = parse(self._kind, self._request_body)
        if not (isinstance(ask, OllamaAsk) and ask.unloads):
            return self._answer_on_loan(ask)
        if isinstance(ask, AnsweringAsk) and ask.is_empty:  # so nothing is loaded for it
            offer = self._unload(ask)
            return json_response(ask.notice(offer.name, is_loaded=offer.is_loaded).whole())
        whole = self._answer_on_loan(ask)
        with contextlib.suppress(ApiError):  # the model may be off the list by now
            self._unload(ask)
        return whole

    def _answer_on_loan(self, ask: Ask) -> Response | None:
        self._is_streamed = ask.is_streamed
        self._queue.hold(self, ask.n_choices)
        try:
            with self._borrow(ask, self._has_left_while_waiting) as served:
                try:
                    return self._answer_with(ask, served)
                finally:
                    self._let_go(served.name)
                    del served  # another model may be waiting for its memory
        except Exception as error:
            if not self._stream_has_begun:
                raise
            WRITERS[self._kind](ask, _Failure(error), self._write).write_all()
            return None

    def _answer_with(self, ask: Ask, served: Served) -> Response | None:
        self._reply = ask.reply(served)
        self._is_in_order = True
        if self._is_abandoned:
            raise ApiError(400, "the client has left")
        if not ask.is_streamed:
            return json_response(self._reply.whole())
        self._writer = WRITERS[self._kind](ask, self._reply, self._write)
        self._begin_stream()
        self._writer.write_all()
        return None

    def _has_left_while_waiting(self) -> bool:
        """A long wait for the model starts the response, so that it can be kept alive."""
        if time.monotonic() - self._came_at > PATIENCE_SECONDS - KEEP_ALIVE_SECONDS:
            self._is_in_order = True
            if self._is_streamed:
                self._begin_stream()
        return self._is_abandoned

    def _begin_stream(self) -> None:
        if self._stream_has_begun:
            return
        headers = {"cache-control": "no-cache", "x-accel-buffering": "no"}  # or nginx holds the keep-alives back
        media_type = WRITERS[self._kind].media_type
        stream = StreamingResponse(_until_none(self._events), headers=headers, media_type=media_type)
        self._in_loop(self._response.set_result, stream)
        self._stream_has_begun = True

    def _let_go(self, model: str) -> None:
        """Ends the answers, and drops all that refers to the model. The response may take long to be read."""
        reply = self._reply
        if reply:
            reply.close()
        if reply and reply.answers:
            self._tally = Tally.of(model, reply.answers)
        self._reply = None
        self._writer = None

    def _write(self, event: bytes) -> None:
        """The loop calls this too, so that its keep-alives stay in order with the thread's events."""
        self._has_written = True
        if event:
            self._in_loop(self._events.put_nowait, event)

    def _in_loop(self, function: Callable[..., object], *arguments: object) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(function, *arguments)


class _Failure(Reply):
    """Stands in for a reply that could not be made, in a stream that has begun."""

    def __init__(self, error: Exception) -> None:
        self._refusal = as_api_error(error)

    def chunks(self) -> Iterator[Json]:
        raise self._refusal


def json_response(body: Json, status: int = 200) -> Response:
    """Unlike Starlette's JSONResponse, it lets other threads run while a long body is written."""
    return Response(json_text(body), status, media_type="application/json")


def refusal_response(kind: type[Ask], error: Exception) -> Response:
    """The error in the form of the route's API."""
    refusal = as_api_error(error)
    return json_response(kind.error_body(refusal), refusal.status)


async def _departure(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _until_none(events: asyncio.Queue[bytes | None]) -> AsyncIterator[bytes]:
    while event := await events.get():
        yield event
        await asyncio.sleep(0)  # a backlog must not keep the loop from other requests
