"""Read a request's body, up to a size that suits the model."""

from __future__ import annotations

from starlette.requests import ClientDisconnect, Request

from pyggml.api import ApiError
from pyggml.api.pictures import MAX_ATTACHED_BYTES, n_attached

MIN_BODY_LIMIT = 1 << 20
BODY_BYTES_PER_TOKEN = 32  # a larger context takes a larger body
ANY_MODELS_TOKENS = 1 << 20  # stands for the context while the body has yet to say which model it is for

_ROUTES_WITH_ATTACHMENTS = (
    "/v1/chat/completions",
    "/v1/responses",
    "/v1/messages",
    "/v1/messages/count_tokens",
    "/tokenize",
    "/api/chat",
    "/api/generate",
    "/page/chat",
)


async def read_body(request: Request, n_tokens: int) -> bytes:
    """The body for a model that takes `n_tokens`, or else a 413."""
    path = request.scope["path"]
    _, total_limit, message = _limits(path, n_tokens)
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
    whole = bytes(body)
    check_body(whole, path, n_tokens)
    return whole


def check_body(body: bytes, path: str, n_tokens: int) -> None:
    """Raises a 413 if it is too large for a model that takes `n_tokens`."""
    limit, total_limit, message = _limits(path, n_tokens)
    if len(body) > total_limit or (len(body) > limit and len(body) - n_attached(body) > limit):
        raise ApiError(413, message)


def _limits(path: str, n_tokens: int) -> tuple[int, int, str]:
    """The most bytes without the files in base64, and with them, and both in words."""
    limit = max(MIN_BODY_LIMIT, BODY_BYTES_PER_TOKEN * n_tokens)
    message = f"the body is over the limit of {limit:,} bytes"
    if path not in _ROUTES_WITH_ATTACHMENTS:
        return limit, limit, message
    return limit, limit + MAX_ATTACHED_BYTES, f"{message}, and {MAX_ATTACHED_BYTES:,} more for files in base64"
