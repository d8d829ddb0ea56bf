"""OpenAI's /v1/embeddings, and /v1/rerank as llama-server and Jina have it."""

from __future__ import annotations

import base64
import time
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import AliasChoices, Field, StrictInt

from pyggml.api.asks import MAX_PARTS, Ask, Items, Json, Reply, Served
from pyggml.api.encoding import one_at_a_time
from pyggml.api.errors import ApiError
from pyggml.api.models import Header
from pyggml.runtime.embed.encoder import Encoder
from pyggml.runtime.forward.run import Floats
from pyggml.text.tokens.lengths import CHUNK


class EmbeddingsAsk(Ask):
    """The body of /v1/embeddings."""

    needs_encoder: ClassVar = True
    harmless: ClassVar = {
        "add_special_tokens": (True,),
        "embd_normalize": (2,),
        "normalize": (True,),
        "output_dtype": ("float",),
        "truncate_prompt_tokens": (),
        "truncation_direction": ("right", "Right"),
    }

    input: Items[str] | Items[Items[StrictInt]] = Field(min_length=1, max_length=MAX_PARTS)
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1, validation_alias=AliasChoices("dimensions", "output_dimension"))
    truncate: bool = False
    prompt_name: str | None = None

    @classmethod
    def tidied(cls, fields: Json) -> Json:
        match fields:
            case {"input": str() | [int(), *_]}:
                return fields | {"input": [fields["input"]]}
        return fields

    def check_model(self, name: str, header: Header) -> None:
        super().check_model(name, header)
        check_embeds(name, reranks=header.reranks)

    def reply(self, served: Served) -> Reply:
        encoder = served.encoder
        check_embeds(served.name, reranks=encoder.is_reranker)
        if self.dimensions and self.dimensions > encoder.n_embd:
            raise ApiError(400, f"dimensions should be {encoder.n_embd} at most", param="dimensions")

        def body(vectors: Floats) -> Json:
            data = (
                {"object": "embedding", "index": i, "embedding": self._written(row)} for i, row in enumerate(vectors)
            )
            return {"object": "list", "model": served.name, "data": data}

        return _Encoding(encoder, self.input, body, truncate=self.truncate, prompt_name=self.prompt_name)

    def _written(self, vector: Floats) -> str | list[float]:
        if self.dimensions and self.dimensions < len(vector):
            vector = vector[: self.dimensions]
            vector = vector / max(np.linalg.norm(vector), np.float32(1e-12))
        if self.encoding_format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return list(vector.tolist())


class RerankAsk(Ask):
    """The body of /v1/rerank."""

    needs_encoder: ClassVar = True
    harmless: ClassVar = {"max_tokens_per_doc": (), "truncate_prompt_tokens": ()}

    query: str
    documents: Items[str] = Field(min_length=1, max_length=MAX_PARTS)
    top_n: int | None = Field(None, ge=1, validation_alias=AliasChoices("top_n", "top_k"))
    return_documents: bool = False
    truncate: bool = False

    @classmethod
    def tidied(cls, fields: Json) -> Json:
        given = fields.get("documents")
        if not isinstance(given, list):
            return fields
        return fields | {"documents": [item.get("text") if isinstance(item, dict) else item for item in given]}

    def check_model(self, name: str, header: Header) -> None:
        super().check_model(name, header)
        _check_ranks(name, reranks=header.reranks)

    def reply(self, served: Served) -> Reply:
        _check_ranks(served.name, reranks=served.encoder.is_reranker)

        def body(logits: Floats) -> Json:
            if logits.shape[1] != 1:
                raise ApiError(400, f"{served.name} has {logits.shape[1]} labels, and so no one score to rank by")
            scores = logits[:, 0]
            best_first = np.argsort(-scores, kind="stable").tolist()
            results = [self._result(index, float(scores[index])) for index in best_first[: self.top_n]]
            return {"object": "list", "model": served.name, "results": results}

        return _Encoding(served.encoder, self.documents, body, query=self.query, truncate=self.truncate)

    def _result(self, index: int, score: float) -> Json:
        result: Json = {"index": index, "relevance_score": score}
        if self.return_documents:
            result["document"] = {"text": self.documents[index]}
        return result


def check_embeds(name: str, *, reranks: bool) -> None:
    """Refuses an encoder that only ranks."""
    if reranks:
        raise ApiError(400, f"{name} is a cross-encoder, which gives no embeddings; use /v1/rerank")


def _check_ranks(name: str, *, reranks: bool) -> None:
    if not reranks:
        raise ApiError(400, f"{name} is not a cross-encoder; use /v1/embeddings")


class _Encoding(Reply):
    """Runs the encoder when the body is asked for. `body` makes that from the rows of results."""

    def __init__(self, encoder: Encoder, texts: Sequence[Any], body: Callable[[Floats], Json], **options: Any) -> None:
        self._encoder = encoder
        self._make_body = body
        self._closed = False
        query = options.get("query", "")
        n_characters = sum(len(query) + len(text) for text in texts)
        is_short = n_characters <= 4 * CHUNK

        def tokenize() -> Any:
            return encoder.tokenize(texts, **options)

        self._tokens = tokenize() if is_short else one_at_a_time(tokenize)

    def whole(self) -> Json:
        n_tokens = sum(len(text.ids) for text in self._tokens)
        rows = self._encoder.run(self._tokens, self._between_batches)
        if not np.isfinite(rows).all():
            raise ApiError(500, "the model gave values that are not finite")
        return self._make_body(rows) | {"usage": {"prompt_tokens": n_tokens, "total_tokens": n_tokens}}

    def close(self) -> None:
        self._closed = True

    def _between_batches(self, n_texts: int) -> None:
        if self._closed:
            raise ApiError(400, "the client has left")
        time.sleep(1e-4)  # a lock is not fair, so this lets another request have its turn
