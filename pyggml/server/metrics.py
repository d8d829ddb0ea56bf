"""Account for each request: in Prometheus's metrics, and in one line of the log that has none of its text."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pyggml.api.answers import Answers
from pyggml.errors import Error
from pyggml.runtime import LLM
from pyggml.server.registry import Registry

TALLY_KEY = "pyggml.tally"  # where a route leaves its `Tally` in the ASGI scope

M = TypeVar("M", Counter, Histogram)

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
_GAUGES: dict[str, tuple[str, Callable[[LLM], int]]] = {
    "running_answers": ("Answers in the batch.", lambda llm: llm.n_running),
    "waiting_answers": ("Answers that wait for room in it.", lambda llm: llm.n_requests - llm.n_running),
    "kv_cache_used_cells": ("Cells in use, stored prefixes included.", lambda llm: llm.context.cache.n_used),
    "kv_cache_cells": ("The size of the cache.", lambda llm: llm.context.n_ctx),
}


@dataclass(frozen=True)
class Tally:
    """What a request's answers came to. Unlike them, it does not keep their model in memory."""

    model: str
    totals: dict[str, int]  # for each of `_COUNTS`
    first_event_at: float | None

    @classmethod
    def of(cls, model: str, answers: Answers) -> Tally:
        """Once they have ended."""
        completions = list(answers.done.values())
        totals = {name: sum(getattr(done, name) for done in completions) for name in _COUNTS}
        return cls(model, totals, answers.first_event_at)


class _ModelGauges(Collector):
    """They take no lock, so reading them never waits for a step or a load."""

    def __init__(self, models: Registry, labels: list[str]) -> None:
        self._models = models
        self._labels = labels

    def collect(self) -> Iterator[GaugeMetricFamily]:
        engines = self._models.engines()
        loaded = GaugeMetricFamily("pyggml_model_loaded", "1 for a model in memory.", labels=self._labels)
        for model, engine in engines.items():
            loaded.add_metric([model], engine is not None)
        yield loaded
        for name, (about, read) in _GAUGES.items():
            gauge = GaugeMetricFamily(f"pyggml_{name}", about, labels=self._labels)
            for model, engine in engines.items():
                if isinstance(engine, LLM):
                    with contextlib.suppress(Error):  # it has just been unloaded
                        gauge.add_metric([model], read(engine))
            yield gauge


class Metrics:
    """Those of one server. If it can have several models, what concerns one of them has the label `model`."""

    def __init__(self, models: Registry, n_queued: Callable[[], int]) -> None:
        self.registry = registry = CollectorRegistry()
        self._labels = labels = [] if models.only else ["model"]
        registry.register(_ModelGauges(models, labels))
        queued = Gauge("pyggml_queued_answers", "Answers that count towards --max-queue.", registry=registry)
        queued.set_function(n_queued)
        self._counts = {
            name: Counter(f"pyggml_{name}", about, labels, registry=registry) for name, about in _COUNTS.items()
        }
        self._requests = Counter("pyggml_http_requests", "Requests ended.", ["route", "status"], registry=registry)
        self._seconds = Histogram(
            "pyggml_request_seconds", "Time to the end of a response.", ["route"], registry=registry, buckets=_SECONDS
        )
        self._first_token = Histogram(
            "pyggml_time_to_first_token_seconds",
            "Time to an answer's first piece.",
            labels,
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
        if tally := scope.get(TALLY_KEY):
            self._record_tally(tally, started)
            totals = tally.totals
            line += f", {totals['prompt_tokens']} prompt tokens ({totals['cached_tokens']} cached)"
            line += f", {totals['completion_tokens']} generated"
            if self._labels:
                line += f" by {tally.model}"
        level = logging.DEBUG if route in _POLLED else logging.INFO
        _LOG.log(level, "%s", line)

    def _record_tally(self, tally: Tally, started: float) -> None:
        def of_model(metric: M) -> M:
            return metric.labels(tally.model) if self._labels else metric

        for name, counter in self._counts.items():
            of_model(counter).inc(tally.totals[name])
        if tally.first_event_at:
            of_model(self._first_token).observe(tally.first_event_at - started)
