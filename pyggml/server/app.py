"""The routes and their guards."""

from __future__ import annotations

import asyncio
import hmac
import json
import logging
import signal
import socket
import time
from collections.abc import AsyncIterator, Callable

import uvicorn
from fastapi import APIRouter, Depends, FastAPI, Request
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response, StreamingResponse

from pyggml.errors import ContextFullError, Error
from pyggml.runtime import LLM
from pyggml.server.job import Job
from pyggml.server.replies import Json, Reply
from pyggml.server.requests import ApiError, Ask, ChatAsk, TextAsk, parse

MIN_BODY_LIMIT = 1 << 20
BODY_BYTES_PER_CELL = 32  # a larger context takes a larger body


class Service:
    """One model behind `app`. Its state is touched only on the event loop."""

    def __init__(self, llm: LLM, *, name: str, api_key: str | None = None, max_queue: int = 128) -> None:
        self.llm, self.name, self._api_key, self._max_queue = llm, name, api_key, max_queue
        self._max_body = max(MIN_BODY_LIMIT, BODY_BYTES_PER_CELL * llm.context.n_ctx)
        self._card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "pyggml"}
        self._n_answers = 0  # running or waiting
        self._closing = False
        self._watchers: set[asyncio.Task[None]] = set()

        v1 = APIRouter(prefix="/v1", dependencies=[Depends(self._authorize)])
        v1.post("/chat/completions")(self._chat)
        v1.post("/completions")(self._complete)
        v1.get("/models")(self._models)
        v1.get("/models/{name:path}")(self._model)
        self.app = FastAPI(openapi_url=None)
        self.app.include_router(v1)
        self.app.get("/health")(self._health)
        for kind in (ApiError, HTTPException):
            self.app.add_exception_handler(kind, _refuse)

    async def close(self) -> None:
        """Refuses new requests, and ends the running ones."""
        self._closing = True
        await run_in_threadpool(self.llm.close)

    async def _authorize(self, request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if self._api_key is not None and not (
            hmac.compare_digest(key.strip().encode("latin-1"), self._api_key.encode()) and scheme.lower() == "bearer"
        ):
            raise ApiError(401, "send the server's key as `Authorization: Bearer KEY`", code="invalid_api_key")

    async def _health(self) -> Response:
        return _json({"status": "ok", "requests": self._n_answers, "n_ctx": self.llm.context.n_ctx})

    async def _models(self) -> Response:
        return _json({"object": "list", "data": [self._card]})

    async def _model(self, name: str) -> Response:
        if name != self.name:
            raise ApiError(404, f"the only model here is {self.name}", code="model_not_found")
        return _json(self._card)

    async def _chat(self, request: Request) -> Response:
        return await self._answer(request, parse(ChatAsk, await self._body(request)))

    async def _complete(self, request: Request) -> Response:
        return await self._answer(request, parse(TextAsk, await self._body(request)))

    async def _body(self, request: Request) -> bytes:
        too_large = ApiError(413, f"the body is over the limit of {self._max_body:,} bytes")
        if int(request.headers.get("content-length", 0)) > self._max_body:
            raise too_large
        body = bytearray()
        try:
            async for chunk in request.stream():
                body += chunk
                if len(body) > self._max_body:
                    raise too_large
        except ClientDisconnect:
            raise ApiError(400, "the body was cut off") from None
        return bytes(body)

    async def _answer(self, request: Request, ask: Ask) -> Response:
        if self._closing:
            raise ApiError(503, "the server is shutting down")
        if self._n_answers + ask.n_choices > self._max_queue:
            raise ApiError(429, f"the queue is limited to {self._max_queue} answers; try again soon", code="queue_full")
        self._n_answers += ask.n_choices
        job, reply = Job(self.llm, ask), Reply(ask, self.name, self.llm.tokenizer)
        try:
            try:
                await job.start()
            finally:
                watcher = asyncio.create_task(self._close_at_end(request, job, ask.n_choices))
                self._watchers.add(watcher)
                watcher.add_done_callback(self._watchers.discard)
            if not ask.stream:
                return _json(await reply.whole(job.pieces()))
        except Exception as error:
            raise _as_api_error(error) from error
        events = _events(reply.chunks(job.pieces()))
        return StreamingResponse(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})

    async def _close_at_end(self, request: Request, job: Job, n_answers: int) -> None:
        """ASGI reports a disconnect both when the client leaves and when the response has been sent."""
        try:
            while (await request.receive())["type"] != "http.disconnect":
                pass
            await job.close()
        finally:
            self._n_answers -= n_answers


def run_server(service: Service, listener: socket.socket, ready: Callable[[], None]) -> None:
    """Serves until SIGINT or SIGTERM. Answers that are still running then end with an error that says so."""

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            await super().startup(sockets)
            ready()

        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            await service.close()
            await super().shutdown(sockets)

    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # a token is sent as soon as it is made
    for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises the signal again after it has shut down
        signal.signal(number, lambda number, frame: None)
    Server(uvicorn.Config(service.app, log_level="warning", timeout_graceful_shutdown=5)).run([listener])


async def _events(chunks: AsyncIterator[Json]) -> AsyncIterator[str]:
    try:
        async for chunk in chunks:
            yield f"data: {json.dumps(chunk)}\n\n"
    except Exception as error:  # the status has been sent, so OpenAI's clients look for an error in the stream
        yield f"data: {json.dumps(_as_api_error(error).body)}\n\n"
    else:
        yield "data: [DONE]\n\n"


def _as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, f"{error.detail}: see /v1/chat/completions, /v1/completions and /v1/models")
    if isinstance(error, ContextFullError):
        return ApiError(400, str(error), code="context_length_exceeded")
    if isinstance(error, Error | ValueError | TypeError):
        return ApiError(400, str(error))
    logging.getLogger("pyggml").error("a request failed", exc_info=error)
    return ApiError(500, "the request failed; the server's log has the cause")


async def _refuse(request: Request, error: Exception) -> Response:
    refusal = _as_api_error(error)
    return _json(refusal.body, refusal.status)


def _json(body: Json, status: int = 200) -> Response:
    return Response(json.dumps(body), status, media_type="application/json")
