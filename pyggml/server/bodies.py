"""Read a request's body, up to a size that suits the model."""

from __future__ import annotations

from starlette.requests import ClientDisconnect, Request

from pyggml.api import ApiError
from pyggml.api.pictures import MAX_ATTACHED_BYTES, n_attached

MIN_BODY_LIMIT = 1 << 20
BODY_BYTES_PER_TOKEN = 32  # a larger context takes a larger body

_ROUTES_WITH_ATTACHMENTS = (
    "/v1/chat/completions",
    "/v1/responses",
    "/v1/messages",
    "/v1/messages/count_tokens",
    "/tokenize",
    "/page/chat",
)


async def read_body(request: Request, n_tokens: int) -> bytes:
    """The body for a model that takes `n_tokens`, or else a 413."""
    limit = max(MIN_BODY_LIMIT, BODY_BYTES_PER_TOKEN * n_tokens)
    total_limit = limit
    message = f"the body is over the limit of {limit:,} bytes"
    if request.scope["path"] in _ROUTES_WITH_ATTACHMENTS:
        total_limit += MAX_ATTACHED_BYTES
        message += f", and {MAX_ATTACHED_BYTES:,} more for files in base64"

    if int(request.headers.get("content-length", 0)) > total_limit:
        raise ApiError(413, message)
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > total_limit:
                raise ApiError(413, message)
    except ClientDisconnect:
        raise ApiError(400, "the body was cut off") from None
    if len(body) > limit and len(body) - n_attached(body) > limit:
        raise ApiError(413, message)
    return bytes(body)
