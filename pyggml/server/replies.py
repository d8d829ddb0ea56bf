"""OpenAI's answer objects, whole or in chunks."""

from __future__ import annotations

import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from pyggml.runtime import Completion
from pyggml.server.job import Piece
from pyggml.server.requests import Ask, ChatAsk
from pyggml.text import Tokenizer

Json = dict[str, Any]

_LEAST_LOGPROB = -9999.0  # JSON has no -inf, and OpenAI writes this


class Reply:
    """The answer to one request, in the form of its route."""

    def __init__(self, ask: Ask, model: str, tokenizer: Tokenizer) -> None:
        self._ask, self._tokenizer, self._is_chat = ask, tokenizer, isinstance(ask, ChatAsk)
        prefix, kind = ("chatcmpl", "chat.completion") if self._is_chat else ("cmpl", "text_completion")
        kind += ".chunk" if self._is_chat and ask.stream else ""
        self._head = {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}
        self._done: dict[int, Completion] = {}
        self._offsets = [0] * ask.n_choices  # of each answer's next token in its text

    async def whole(self, pieces: AsyncIterator[Piece]) -> Json:
        """The one object of an answer that is not streamed."""
        self._done = {piece.choice: piece.done async for piece in pieces if piece.done}
        answers = (Piece(choice, done.text, done.logprobs or [], done) for choice, done in sorted(self._done.items()))
        return self._head | {"choices": [self._choice(answer) for answer in answers], "usage": self._usage()}

    async def chunks(self, pieces: AsyncIterator[Piece]) -> AsyncIterator[Json]:
        """The objects of a streamed answer."""
        started = set()
        async for piece in pieces:
            choice = self._choice(piece)
            if self._is_chat and piece.choice not in started:
                choice["delta"]["role"] = "assistant"
            started.add(piece.choice)
            if piece.done:
                self._done[piece.choice] = piece.done
            yield self._head | {"choices": [choice]}
        if self._ask.stream_options.include_usage:
            yield self._head | {"choices": [], "usage": self._usage()}

    def _choice(self, piece: Piece) -> Json:
        choice: Json = {"index": piece.choice, "finish_reason": piece.done and piece.done.finish_reason}
        choice["logprobs"] = None if self._ask.n_top is None else self._logprobs(piece)
        if not self._is_chat:
            return choice | {"text": piece.text}
        if self._ask.stream:
            return choice | {"delta": {"content": piece.text}}
        return choice | {"message": {"role": "assistant", "content": piece.text}}

    def _logprobs(self, piece: Piece) -> Json:
        chosen = [self._token(entry.id, entry.logprob) for entry in piece.logprobs]
        tops = [[self._token(*pair) for pair in entry.top.items()] for entry in piece.logprobs]
        if self._is_chat:
            return {"content": [token | {"top_logprobs": top} for token, top in zip(chosen, tops, strict=True)]}
        offsets = []
        for token in chosen:
            offsets.append(self._offsets[piece.choice])
            self._offsets[piece.choice] += sum(byte & 0xC0 != 0x80 for byte in token["bytes"])  # characters begun
        return {
            "tokens": [token["token"] for token in chosen],
            "token_logprobs": [token["logprob"] for token in chosen],
            "top_logprobs": [{token["token"]: token["logprob"] for token in top} for top in tops],
            "text_offset": offsets,
        }

    def _token(self, id: int, logprob: float) -> Json:
        piece = self._tokenizer.piece(id)
        logprob = logprob if logprob > _LEAST_LOGPROB else _LEAST_LOGPROB
        return {"token": piece.decode(errors="backslashreplace"), "logprob": logprob, "bytes": list(piece)}

    def _usage(self) -> Json:
        """A prompt counts once, however many answers it has."""
        answers, n = [done for _, done in sorted(self._done.items())], self._ask.n
        prompt, completion = sum(done.prompt_tokens for done in answers[::n]), sum(d.completion_tokens for d in answers)
        cached = sum(min(done.cached_tokens for done in answers[i : i + n]) for i in range(0, len(answers), n))
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
