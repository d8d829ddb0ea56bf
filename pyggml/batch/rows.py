"""One line of a job's input, and one line of its output.

A result is OpenAI's, with one more field, `pyggml`. A result without that field is of version 1.

    version      2
    request      a digest of the row's url and body
    model        what else decided the answer (`identity.py`); a job adds all but the parts for pictures as it writes
    max_length   the tokens that a sequence could have
    cut_off      null, "max_tokens" or "context"
"""

from __future__ import annotations

import hashlib
import json
import uuid
from typing import Any, NamedTuple

from pyggml.api import ROUTES, ApiError, json_text
from pyggml.api.pictures import MAX_ATTACHED_BYTES, n_attached

VERSION = 2
DIGEST_LENGTH = 16
MAX_ROW_CHARACTERS = 8_000_000  # beside its files in base64
MAX_LINE_CHARACTERS = MAX_ROW_CHARACTERS + MAX_ATTACHED_BYTES
RESULT_START = '{"id": "batch_req_'

Json = dict[str, Any]
CustomId = str | int


def read_row(line: str) -> Json:
    """The line's object, which has a `custom_id`."""
    n_over = len(line) - MAX_ROW_CHARACTERS
    if len(line) > MAX_LINE_CHARACTERS or (n_over > 0 and n_over > n_attached(line.encode(errors="replace"))):
        limits = f"{MAX_ROW_CHARACTERS:,} characters, and {MAX_ATTACHED_BYTES:,} more for files in base64"
        raise ApiError(413, f"the row is over the limit of {limits}")
    try:
        row = json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = f"{error.msg} at column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
        raise ApiError(400, f"the row is not JSON ({reason}); put each request on one line") from None
    if not isinstance(row, dict):
        raise ApiError(400, "the row should be an object with custom_id, url and body")
    if type(row.get("custom_id")) not in (str, int):
        raise ApiError(400, "the row needs a custom_id, which is a string", param="custom_id")
    return row


def request_of(row: Json) -> tuple[str, bytes]:
    """The route and the body, as a server would get them."""
    if str(row.get("method", "POST")).upper() != "POST":
        raise ApiError(405, "method should be POST", param="method")
    url = row.get("url")
    if not isinstance(url, str) or url not in ROUTES:
        raise ApiError(404, f"url should be one of {', '.join(ROUTES)}", param="url")
    body = row.get("body")
    if not isinstance(body, dict):
        raise ApiError(400, "body should be an object", param="body")
    try:
        return url, json.dumps(body, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise ApiError(400, "the body is not UTF-8 text; save the file as UTF-8", param="body") from None


def request_digest(row: Json) -> str:
    """The same however the row is spaced or its fields are ordered. Deeper down, as in a schema, order counts."""
    body = row.get("body")
    if isinstance(body, dict) and isinstance(body.get("messages"), list):
        body = body | {"messages": [_in_order(message) for message in body["messages"]]}
    method = str(row.get("method", "POST")).upper()
    return digest([method, row.get("url"), _in_order(body)])


def digest(value: object) -> str:
    """A short name for JSON data."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:DIGEST_LENGTH]


def _in_order(value: object) -> object:
    return dict(sorted(value.items())) if isinstance(value, dict) else value


def result_row(custom_id: CustomId | None, outcome: Json | ApiError, *, id: str = "", **stamp: object) -> str:
    """A line of the output, without its end. A failure is told in the response, and in `error` as well."""
    id = id or uuid.uuid4().hex
    error = None
    if isinstance(outcome, ApiError):
        status = outcome.status
        body = outcome.body
        details = outcome.body["error"]
        error = {"code": details["code"] or details["type"], "message": details["message"]}
    else:
        status = 200
        body = outcome
    response = {"status_code": status, "request_id": f"req_{id}", "body": body}
    row = {"id": f"batch_req_{id}", "custom_id": custom_id, "response": response, "error": error}
    return json_text(row | {"pyggml": {"version": VERSION, **stamp}}, space=" ")


class Result(NamedTuple):
    """What a job needs to know of a line of the output. What its version does not record is None."""

    key: str  # the custom_id as JSON, or else the result's own id in a list
    status: int
    message: str  # of the error
    request: str | None
    model: dict[str, str] | None
    max_length: int | None
    cut_off: str | None
    # From the body, by which version 1 is checked.
    name: str | None
    kind: str | None
    n_choices: int
    prompt_tokens: int | None
    completion_tokens: int

    @classmethod
    def of(cls, row: Json) -> Result:
        """For anything but a result, it raises a LookupError, TypeError, ValueError or AttributeError."""
        stamp = row.get("pyggml", {})
        error = row["error"] or {}
        body = row["response"]["body"]
        usage = body.get("usage") or {}
        choices = body.get("choices", [])
        is_cut = any(choice["finish_reason"] == "length" for choice in choices)
        return cls(
            key=json.dumps([row["id"]] if row["custom_id"] is None else row["custom_id"]),
            status=int(row["response"]["status_code"]),
            message=str(error.get("message", "")),
            request=stamp.get("request"),
            model=dict(stamp["model"]) if "model" in stamp else None,
            max_length=int(stamp["max_length"]) if "max_length" in stamp else None,
            cut_off=stamp.get("cut_off", "max_tokens" if is_cut else None),
            name=body.get("model"),
            kind=body.get("object"),
            n_choices=len(choices),
            prompt_tokens=usage.get("prompt_tokens"),
            completion_tokens=int(usage.get("completion_tokens", 0)),
        )
