"""What every request to Ollama's routes has."""

from __future__ import annotations

import re
import time

from pydantic import PrivateAttr

from pyggml.api.asks import Ask, Json
from pyggml.api.errors import ApiError

_NO_TIME = re.compile(r"[+-]?(?:[0.]++(?:ns|us|µs|ms|s|m|h)?+)++")  # as Go writes durations: 0, 0s, 0h0m


class OllamaAsk(Ask):
    """A body. It is parsed before its model is loaded, so the durations count from then."""

    keep_alive: float | str = -1

    _received: float = PrivateAttr(default_factory=time.monotonic)

    @property
    def unloads(self) -> bool:
        """Any other duration changes nothing, since a model stays until its memory is needed."""
        if isinstance(self.keep_alive, str):
            return _NO_TIME.fullmatch(self.keep_alive) is not None
        return self.keep_alive == 0

    def elapsed(self) -> int:
        """The nanoseconds since the request came."""
        return nanoseconds(time.monotonic() - self._received)

    @classmethod
    def error_body(cls, error: ApiError) -> Json:
        return {"error": str(error)}


def nanoseconds(seconds: float) -> int:
    """Never 0, since clients divide by it."""
    return max(1, round(seconds * 1e9))
