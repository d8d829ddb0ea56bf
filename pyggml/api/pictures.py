"""Pictures in a request. However it was spelled, each becomes an `image_url` part, which can only hold its own data."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

Json = dict[str, Any]
Piece = str | Json  # a text, or a picture's part
Content = str | list[Json]

KINDS = ("image", "image_url", "input_image", "computer_screenshot")

# Files in base64 have a limit of their own, since their bytes say nothing of the room that they take in the context.
MAX_ATTACHED_BYTES = 64 << 20
_BASE64 = rb'"(?:data:[^",]{0,100},)?[\w+/=\\-]{%d,}+"'
_IN_FIELD = rb'"(?:data|url|image|image_url|file_data)"\s{0,9}:\s{0,9}' + _BASE64 % 1024
_IN_LIST = rb'"images"\s{0,9}:\s{0,9}\[(?:[\s,]{0,99}' + _BASE64 % 1 + rb")++"  # Ollama's
_ATTACHMENT = re.compile(_IN_FIELD + b"|" + _IN_LIST)
_KIND = re.compile(rf'"type": "(?:{"|".join(KINDS)})"|"images": \["'.encode())


def picture_part(given: Json, unseen: str | None = None) -> Json:
    """The part for `LLM.encode`, which refuses all but a data: URL. A model that cannot see reads `unseen` instead."""
    match given:
        case {"source": {"type": "base64", "data": str(data)}} | {"data": str(data)}:
            url = data if data.startswith("data:") else f"data:;base64,{data}"
        case {"image_url": {"url": str(url)}} | {"image_url": str(url)} | {"source": {"url": str(url)}}:
            pass
        case {"image": str(url)} | {"url": str(url)}:
            pass
        case _:
            url = ""
    return {"type": "image_url", "image_url": {"url": url}, "unseen": unseen}


def joined(pieces: Sequence[Piece], separator: str) -> Content:
    """A message's content, which is a string unless it has pictures. The separator goes between texts and notes."""
    if all(isinstance(piece, str) for piece in pieces):
        return separator.join(map(str, pieces))
    parts = []
    is_text = [isinstance(piece, str) for piece in pieces]
    for index, piece in enumerate(pieces):
        before = separator if index else ""
        after = separator if any(is_text[index + 1 : index + 2]) else ""
        if isinstance(piece, str):
            parts.append({"type": "text", "text": piece + after})
        elif piece["unseen"]:
            parts.append(piece | {"unseen": before + piece["unseen"] + after})
        else:
            parts.append(piece)
    return parts


def n_attached(body: bytes | bytearray) -> int:
    """How many bytes of this JSON are files in base64."""
    return sum(match.end() - match.start() for match in _ATTACHMENT.finditer(body))


def has_pictures(body: bytes) -> bool:
    """Whether a request, as `json.dumps` writes it, has a picture's part."""
    return _KIND.search(body) is not None
