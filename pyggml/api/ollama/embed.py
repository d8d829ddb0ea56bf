"""Ollama's /api/embed and /api/embeddings, as translations of OpenAI's route."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import ClassVar

import numpy as np
from pydantic import Field

from pyggml.api.asks import MAX_PARTS, Items, Json, Reply, Served, parse
from pyggml.api.models import Header
from pyggml.api.ollama.asks import OllamaAsk
from pyggml.api.openai.embeddings import EmbeddingsAsk, check_embeds

Vectors = Iterator[list[float]]


class _VectorsAsk(OllamaAsk):
    needs_encoder: ClassVar = True

    def check_model(self, name: str, header: Header) -> None:
        super().check_model(name, header)
        check_embeds(name, reranks=header.reranks)


class EmbedAsk(_VectorsAsk):
    """The body of /api/embed, whose vectors always have a length of 1."""

    unused: ClassVar = frozenset(("options", "prompt"))  # Open WebUI sends the texts in `prompt` too

    input: Items[str] = Field([], max_length=MAX_PARTS)
    truncate: bool = True
    dimensions: int = Field(0, ge=0)
    prompt_name: str | None = None

    @classmethod
    def tidied(cls, fields: Json) -> Json:
        match fields:
            case {"input": str(text)}:
                return fields | {"input": [text] if text else []}
        return fields

    def reply(self, served: Served) -> Reply:
        if not self.input:
            return Reply({"model": served.name, "embeddings": []})
        load_duration = self.elapsed()

        def body(vectors: Vectors, n_tokens: int) -> Json:
            return {
                "model": served.name,
                "embeddings": map(_normalized, vectors),
                "total_duration": self.elapsed(),
                "load_duration": load_duration,
                "prompt_eval_count": n_tokens,
            }

        options = {"truncate": self.truncate, "dimensions": self.dimensions or None, "prompt_name": self.prompt_name}
        return _Translation(served, {"input": self.input} | options, body)


class OneEmbeddingAsk(_VectorsAsk):
    """The body of /api/embeddings, whose vector is as the model gives it."""

    unused: ClassVar = frozenset(("options",))

    prompt: str = ""
    truncate: bool = False

    def reply(self, served: Served) -> Reply:
        if not self.prompt:
            return Reply({"embedding": []})
        request = {"input": self.prompt, "truncate": self.truncate}
        return _Translation(served, request, lambda vectors, n_tokens: {"embedding": next(vectors)})


class _Translation(Reply):
    """Asks /v1/embeddings. `body` makes the response from its vectors and its number of tokens."""

    def __init__(self, served: Served, request: Json, body: Callable[[Vectors, int], Json]) -> None:
        self._original = parse(EmbeddingsAsk, request).reply(served)
        self._make_body = body

    def whole(self) -> Json:
        original = self._original.whole()
        vectors = (item["embedding"] for item in original["data"])
        return self._make_body(vectors, original["usage"]["prompt_tokens"])

    def close(self) -> None:
        self._original.close()


def _normalized(values: list[float]) -> list[float]:
    vector = np.array(values, np.float32)
    vector /= max(np.linalg.norm(vector), np.float32(1e-12))
    return list(vector.tolist())
