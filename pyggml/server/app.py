"""The routes and their guards."""

from __future__ import annotations

import contextlib
import functools
import hmac
import signal
import socket
import weakref
from collections.abc import Awaitable, Callable, Iterator, Sequence

import uvicorn
from fastapi import Depends, FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from pyggml.api import ROUTES, ApiError, Ask, Served
from pyggml.api.history import History
from pyggml.api.models import Catalog, model_card, model_list
from pyggml.api.ollama import OllamaAsk
from pyggml.errors import Error
from pyggml.runtime import LLM
from pyggml.runtime.embed.encoder import Encoder
from pyggml.server.bodies import ANY_MODELS_TOKENS, check_body, read_body
from pyggml.server.callers import Callers
from pyggml.server.discovery import discovery_routes
from pyggml.server.exchange import MAX_STALL_SECONDS, Exchange, json_response, refusal_response
from pyggml.server.metrics import Metrics
from pyggml.server.page.answers import PageAsk
from pyggml.server.page.routes import page_routes
from pyggml.server.queue import AnswerQueue
from pyggml.server.registry import Registry

_LAST_WORDS_SECONDS = 2  # that a response has after the server begins to shut down


class Service:
    """One model under a `name`, or those of a `Registry`, behind `app`.

    `cors_origins` and `allowed_hosts` let in callers that `Callers` would refuse.
    """

    def __init__(
        self,
        llm: LLM | Encoder | Registry,
        *,
        name: str = "model",
        api_key: str | None = None,
        max_queue: int = 128,
        separate_reasoning: bool = True,
        cors_origins: Sequence[str] = (),
        allowed_hosts: Sequence[str] = (),
    ) -> None:
        self._models = llm if isinstance(llm, Registry) else Registry.of_one(llm, name)
        self.catalog: Catalog = self._models
        self._api_key = api_key
        self._separate_reasoning = separate_reasoning
        self._history = History()  # of all models, so it outlasts any of them
        self._queue = AnswerQueue(max_queue)
        self._max_length = self._models.find("").max_tokens if self._models.only else None
        self._callers = Callers(cors_origins, allowed_hosts)
        self._closing = False
        self._exchanges = weakref.WeakSet[Exchange]()
        self._metrics = Metrics(self._models, lambda: self._queue.n_answers)

        self.app = FastAPI(openapi_url=None)
        self._add_routes()
        self._add_middleware()

    def _add_routes(self) -> None:
        guard = [Depends(self._authorize)]
        for path, kind in ROUTES.items():
            self.app.post(path, dependencies=guard)(self._handler(kind))
        self.app.api_route("/v1/responses/{id}", methods=["GET", "DELETE"], dependencies=guard)(self._stored)
        self.app.get("/v1/models", dependencies=guard)(self._list_models)
        self.app.get("/v1/models/{name:path}", dependencies=guard)(self._describe_model)
        self.app.get("/tokenizer_info", dependencies=guard)(self._tokenizer_info)
        self.app.get("/metrics", dependencies=guard)(self._report)
        self.app.post("/page/chat", dependencies=guard)(self._handler(PageAsk))
        self.app.include_router(page_routes(self.catalog, guard))
        self.app.include_router(discovery_routes(self.catalog, guard))
        self.app.get("/health")(self._health)
        for error in (ApiError, HTTPException):
            self.app.add_exception_handler(error, _refuse)

    def _add_middleware(self) -> None:
        """A request meets the last of these first."""
        if self._callers.origins:
            self.app.add_middleware(
                CORSMiddleware, allow_origins=self._callers.origins, allow_methods=["*"], allow_headers=["*"]
            )
        self.app.add_middleware(self._screened)
        self.app.add_middleware(self._metrics.around)

    async def close(self) -> None:
        """Refuses new requests, and ends the running ones."""
        self._closing = True
        await run_in_threadpool(self._models.close)
        for exchange in self._exchanges:
            exchange.end_within(_LAST_WORDS_SECONDS)

    def _screened(self, app: ASGIApp) -> ASGIApp:
        """The application, for those who may call it. The others are refused before any of the body is read."""

        async def screened(scope: Scope, receive: Receive, send: Send) -> None:
            answer = app
            if scope["type"] == "http":
                headers = Headers(scope=scope)
                try:
                    self._callers.check_host(headers)
                    if scope["path"] != "/health":  # which does no work, and which a foreign page cannot read
                        self._callers.check_page(headers)
                except ApiError as error:
                    answer = await _refuse(Request(scope), error)
            await answer(scope, receive, send)

        return screened

    async def _authorize(self, request: Request) -> None:
        if self._api_key is None:
            return
        for key in _keys_in(request.headers):
            if key and hmac.compare_digest(key.encode("latin-1"), self._api_key.encode()):
                return
        message = "send the server's key as `Authorization: Bearer KEY` or `x-api-key: KEY`"
        raise ApiError(401, message, code="invalid_api_key")

    async def _health(self) -> Response:
        return json_response({"status": "ok", "requests": self._queue.n_answers, "n_ctx": self._max_length})

    async def _report(self) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    def _list_models(self) -> Response:
        return json_response(model_list([model_card(offer) for offer in self._models.offers()]))

    def _describe_model(self, name: str) -> Response:
        return json_response(model_card(self._models.described(name)))

    def _tokenizer_info(self, model: str = "") -> Response:
        try:
            tokenizer = self._models.tokenizer(model)
            if not tokenizer.available:
                raise ApiError(404, f"{tokenizer.name} has no vocabulary")
            vocabulary = tokenizer.vocabulary
        except Error as error:
            raise ApiError(500, str(error)) from None
        named = {f"{name}_token": vocabulary.tokens[id] for name, id in vocabulary.named.items()}
        return json_response(named | {"chat_template": tokenizer.chat_template})

    def _stored(self, id: str, request: Request) -> Response:
        deletes = request.method == "DELETE"
        response, _ = self._history.get(id, remove=deletes)
        return json_response({"id": id, "object": "response", "deleted": True} if deletes else response)

    def _handler(self, kind: type[Ask]) -> Callable[[Request], Awaitable[Response]]:
        async def handle(request: Request) -> Response:
            body = await read_body(request, self._max_length or ANY_MODELS_TOKENS)
            # For another model the route does not exist, whatever the body.
            if kind.needs_encoder and self._models.only:
                _ = Served(self._models.only, self._models.find("").name).encoder
            if self._closing:
                raise ApiError(503, "the server is shutting down")
            borrow = functools.partial(self._borrowed, body, request.scope["path"])
            exchange = Exchange(kind, body, borrow, self._models.unload, self._queue)
            self._exchanges.add(exchange)
            return exchange

        return handle

    @contextlib.contextmanager
    def _borrowed(self, body: bytes, path: str, ask: Ask, has_left: Callable[[], bool]) -> Iterator[Served]:
        with self._models.lend(ask, has_left) as (name, model):
            served = Served(model, name, self._separate_reasoning, self._history)
            check_body(body, path, served.max_tokens)
            yield served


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
    # The system would hide a client that reads nothing behind megabytes of buffer, and keep its connection for good.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 16)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, MAX_STALL_SECONDS * 1000)
    for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises the signal again after it has shut down
        signal.signal(number, lambda number, frame: None)
    config = uvicorn.Config(service.app, log_level="warning", timeout_graceful_shutdown=5)
    Server(config).run([listener])


def _keys_in(headers: Headers) -> list[str]:
    """Anthropic's clients send the key in one header, and OpenAI's in another."""
    keys = [headers.get("x-api-key", "")]
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        keys.append(bearer.strip())
    return keys


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: see /v1/models, and POST to {', '.join(ROUTES)}")
    path = request.scope["path"]
    kind = OllamaAsk if path.startswith("/api/") else ROUTES.get(path, Ask)
    return refusal_response(kind, error)
