"""The models of a server."""

from __future__ import annotations

from datetime import UTC, datetime

from pyggml.api import Served
from pyggml.api.models import Header, Offer
from pyggml.runtime import LLM


class Registry:
    """The one model, under any name."""

    def __init__(self, served: Served) -> None:
        self._served = served
        self._started = datetime.now(UTC)

    def offers(self) -> list[Offer]:
        """All models."""
        return [self.find("")]

    def find(self, name: str) -> Offer:
        """The model that a request with this name gets."""
        served = self._served
        paths = served.model.model.paths if isinstance(served.model, LLM) else ()
        n_bytes = sum(path.stat().st_size for path in paths)
        return Offer(served.name, n_bytes, self._started, True, None, served.max_tokens, self._header)

    def _header(self) -> Header:
        model = self._served.model
        template = model.tokenizer.chat_template
        length = self._served.max_tokens
        if isinstance(model, LLM):
            return Header(model.model.metadata, template, length, True, False, False, model.model.sees)
        return Header(model.metadata, template, length, False, not model.is_reranker, model.is_reranker, False)
