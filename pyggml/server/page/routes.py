"""The page's files, which anyone may read, and the two routes that it needs beside /page/chat."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request
from starlette.concurrency import run_in_threadpool
from starlette.responses import JSONResponse, Response

from pyggml.api import ApiError, Ask, parse
from pyggml.api.models import Catalog, Offer
from pyggml.server.bodies import read_body
from pyggml.server.page.markdown import render

_STATIC = Path(__file__).parent / "static"
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self' data:",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",
    "trusted-types markdown",
)
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "x-content-type-options": "nosniff",
    "x-frame-options": "DENY",
    "x-dns-prefetch-control": "off",  # or a browser looks up the hosts of a model's links
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",  # so that an upgrade never mixes old files with new ones
}


class MarkdownAsk(Ask):
    """The body of /page/markdown."""

    text: str
    is_whole: bool = True


def page_routes(catalog: Catalog, guard: Sequence[Any]) -> APIRouter:
    """`guard` has the dependencies that check the key."""
    files = {path.name: path for path in _STATIC.iterdir() if path.suffix in _MEDIA_TYPES}
    router = APIRouter()

    @router.get("/page/models", dependencies=guard)
    def models() -> Response:
        offers = filter(_generates, catalog.offers())
        return _json([{"name": offer.name, "is_loaded": offer.is_loaded} for offer in offers])

    @router.post("/page/markdown", dependencies=guard)
    async def markdown(request: Request) -> Response:
        ask = parse(MarkdownAsk, await read_body(request, 0))
        rendered = await run_in_threadpool(render, ask.text, is_whole=ask.is_whole)
        return _json(rendered._asdict())

    @router.get("/page/{name}")
    def file(name: str) -> Response:
        if name not in files:
            raise ApiError(404, "the page has no such file")
        path = files[name]
        return Response(path.read_bytes(), headers=_HEADERS, media_type=_MEDIA_TYPES[path.suffix])

    @router.api_route("/", methods=["GET", "HEAD"])
    def index() -> Response:
        return file("index.html")

    return router


def _generates(offer: Offer) -> bool:
    try:
        return offer.header.generates
    except ApiError:  # its file is damaged
        return False


def _json(body: object) -> Response:
    return JSONResponse(body, headers=_HEADERS)
