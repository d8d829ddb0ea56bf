"""One line of a job's input, and one line of its output."""

from __future__ import annotations

import json
import uuid
from typing import Any

from pyggml.api import ROUTES, ApiError, json_text

MAX_ROW_CHARACTERS = 8_000_000
RESULT_START = '{"id": "batch_req_'

Json = dict[str, Any]
CustomId = str | int


def read_row(line: str) -> Json:
    """The line's object, which has a `custom_id`."""
    if len(line) > MAX_ROW_CHARACTERS:
        raise ApiError(413, f"the row is over the limit of {MAX_ROW_CHARACTERS:,} characters")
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
    if not isinstance(url := row.get("url"), str) or url not in ROUTES:
        raise ApiError(404, f"url should be one of {', '.join(ROUTES)}", param="url")
    if not isinstance(body := row.get("body"), dict):
        raise ApiError(400, "body should be an object", param="body")
    try:
        return url, json.dumps(body, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise ApiError(400, "the body is not UTF-8 text; save the file as UTF-8", param="body") from None


def result_row(custom_id: CustomId | None, outcome: Json | ApiError, id: str = "") -> str:
    """A line of the output, without its end. A failure is told in the response, and in `error` as well."""
    id, error = id or uuid.uuid4().hex, None
    if isinstance(outcome, ApiError):
        status, body, details = outcome.status, outcome.body, outcome.body["error"]
        error = {"code": details["code"] or details["type"], "message": details["message"]}
    else:
        status, body = 200, outcome
    response = {"status_code": status, "request_id": f"req_{id}", "body": body}
    return json_text({"id": f"batch_req_{id}", "custom_id": custom_id, "response": response, "error": error})
