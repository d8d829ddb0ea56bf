"""The routes by which clients of Ollama and of llama-server learn what there is. None loads or changes a model."""

from __future__ import annotations

from collections.abc import Sequence

from fastapi import APIRouter, Request
from fastapi.params import Depends
from starlette.concurrency import run_in_threadpool
from starlette.responses import Response

from pyggml.api import ApiError, parse
from pyggml.api.llama_server.props import props
from pyggml.api.models import Catalog
from pyggml.api.ollama import listing
from pyggml.server.bodies import read_body
from pyggml.server.exchange import json_response

# What Ollama lets a request do to its store, and how it is done here.
_CHANGES = {
    "/api/pull": ("download a model", "run `pyggml pull` on its machine"),
    "/api/delete": ("delete a model", "run `pyggml rm` on its machine"),
    "/api/create": ("create a model", "use `pyggml convert`, or serve a model with --lora or --chat-template"),
    "/api/copy": ("copy a model", "give the model another name with --alias"),
    "/api/push": ("upload a model", "use Ollama itself"),
    "/api/blobs/{digest}": ("store a file", "name the file to `pyggml serve`"),
}


def discovery_routes(catalog: Catalog, guard: Sequence[Depends]) -> APIRouter:
    """The catalog may read files, so it is asked in threads."""
    router = APIRouter(dependencies=guard)

    @router.api_route("/api/version", methods=["GET", "HEAD"])
    def version() -> Response:
        return json_response({"version": listing.VERSION})

    @router.api_route("/api/tags", methods=["GET", "HEAD"])
    def tags() -> Response:
        return json_response(listing.tags(catalog))

    @router.get("/api/ps")
    def running() -> Response:
        return json_response(listing.running(catalog))

    @router.post("/api/show")
    async def show(request: Request) -> Response:
        body = await read_body(request, 0)
        return await run_in_threadpool(lambda: json_response(listing.shown(catalog, parse(listing.ShowAsk, body))))

    @router.get("/props")
    def properties(model: str = "") -> Response:
        return json_response(props(catalog.find(model)))

    for path in _CHANGES:
        router.api_route(path, methods=["POST", "DELETE"])(_refuse_change)
    return router


async def _refuse_change(request: Request) -> Response:
    change, way_out = _CHANGES[request.scope["route"].path]
    raise ApiError(403, f"a request cannot make this server {change}; {way_out}")
