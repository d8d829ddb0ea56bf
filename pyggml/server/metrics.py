"""Account for each request: in Prometheus's metrics, and in one line of the log that has none of its text."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pyggml.api.answers import Answers
from pyggml.runtime import LLM

ANSWERS_KEY = "pyggml.answers"  # where a route leaves its answers in the ASGI scope

_LOG = logging.getLogger("pyggml.server")
# These are logged only for debugging.
_POLLED = ("/health", "/metrics", "/page/markdown", "/page/models", "/page/{name}")
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
_COUNTS = {
    "prompt_tokens": "Tokens of prompts, cached or not.",
    "cached_tokens": "Tokens of prompts that were not evaluated again.",
    "completion_tokens": "Tokens generated.",
    "drafted_tokens": "Tokens that a draft proposed.",
    "accepted_tokens": "Drafted tokens that were kept.",
}


class Metrics:
    """Those of one server. The gauges take no lock, so reading them never waits for a step."""

    def __init__(self, model: object, n_queued: Callable[[], int]) -> None:
        self.registry = registry = CollectorRegistry()
        gauges = {"queued_answers": ("Answers that count towards --max-queue.", n_queued)}
        if isinstance(model, LLM):
            gauges |= {
                "running_answers": ("Answers in the batch.", lambda: model.n_running),
                "waiting_answers": ("Answers that wait for room in it.", lambda: model.n_requests - model.n_running),
                "kv_cache_used_cells": ("Cells in use, stored prefixes included.", lambda: model.context.cache.n_used),
                "kv_cache_cells": ("The size of the cache.", lambda: model.context.n_ctx),
            }
        for name, (about, read) in gauges.items():
            Gauge(f"pyggml_{name}", about, registry=registry).set_function(read)
        self._counts = {name: Counter(f"pyggml_{name}", about, registry=registry) for name, about in _COUNTS.items()}
        self._requests = Counter("pyggml_http_requests", "Requests ended.", ["route", "status"], registry=registry)
        self._seconds = Histogram(
            "pyggml_request_seconds", "Time to the end of a response.", ["route"], registry=registry, buckets=_SECONDS
        )
        self._first_token = Histogram(
            "pyggml_time_to_first_token_seconds",
            "Time to an answer's first piece.",
            registry=registry,
            buckets=_SECONDS,
        )

    def around(self, app: ASGIApp) -> ASGIApp:
        """The application, with each of its requests accounted for."""

        async def accounted(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] != "http":
                return await app(scope, receive, send)
            started = time.monotonic()
            status = 499  # as in nginx: the client left before there was a response

            async def sending(message: Message) -> None:
                nonlocal status
                status = message.get("status", status)
                await send(message)

            try:
                await app(scope, receive, sending)
            finally:
                self._record(scope, status, started)

        return accounted

    def _record(self, scope: Scope, status: int, started: float) -> None:
        route = getattr(scope.get("route"), "path", "other")
        seconds = time.monotonic() - started
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)

        line = f"{scope['method']:.10} {route} {status} {seconds:.2f} s"
        answers = scope.get(ANSWERS_KEY)
        if answers:
            totals = self._record_answers(answers, started)
            line += f", {totals['prompt_tokens']} prompt tokens ({totals['cached_tokens']} cached)"
            line += f", {totals['completion_tokens']} generated"
        level = logging.DEBUG if route in _POLLED else logging.INFO
        _LOG.log(level, "%s", line)

    def _record_answers(self, answers: Answers, started: float) -> dict[str, int]:
        """Gives the request's total for each of `_COUNTS`."""
        completions = list(answers.done.values())
        totals = {}
        for name, counter in self._counts.items():
            totals[name] = sum(getattr(done, name) for done in completions)
            counter.inc(totals[name])
        if answers.first_event_at:
            self._first_token.observe(answers.first_event_at - started)
        return totals
