"""Carry one request's streams from the LLM, whose calls block, to the event loop."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import AsyncIterator
from dataclasses import dataclass

from starlette.concurrency import run_in_threadpool

from pyggml.runtime import LLM, Completion, Stream, TokenLogprob
from pyggml.server.requests import ApiError, Ask


@dataclass
class Piece:
    """More of one answer. The last piece has `done`."""

    choice: int
    text: str
    logprobs: list[TokenLogprob]
    done: Completion | None = None


class Job:
    """A thread reads each stream. Whichever one is waiting runs the LLM's next step, for all requests at once."""

    def __init__(self, llm: LLM, ask: Ask) -> None:
        self._llm, self._ask = llm, ask
        self._streams: list[Stream] = []
        self._loop = asyncio.get_running_loop()
        self._pieces: asyncio.Queue[Piece | Exception] = asyncio.Queue()

    async def start(self) -> None:
        """Encodes the prompts and queues them. Whatever is wrong with the request is raised here."""
        await run_in_threadpool(self._start)

    async def pieces(self) -> AsyncIterator[Piece]:
        """The pieces of all answers, as they come."""
        running = len(self._streams)
        while running:
            if isinstance(piece := await self._pieces.get(), Exception):
                raise piece
            running -= piece.done is not None
            yield piece
            await asyncio.sleep(0)  # a backlog of pieces must not keep the loop from other requests

    async def close(self) -> None:
        """Ends the answers that are still running, which frees their cells."""
        if running := [stream for stream in self._streams if stream.completion is None]:
            await asyncio.gather(*(run_in_threadpool(stream.close) for stream in running))

    def _start(self) -> None:
        ask = self._ask
        for prompt in ask.prompts(self._llm.tokenizer):
            for choice in range(ask.n):
                self._streams.append(self._llm.stream(prompt, **ask.options(choice)))
        for choice, stream in enumerate(self._streams):
            threading.Thread(target=self._read, args=(choice, stream), daemon=True).start()

    def _read(self, choice: int, stream: Stream) -> None:
        given = 0
        try:
            for text in stream:
                logprobs = stream.logprobs[given:]
                given += len(logprobs)
                self._put(Piece(choice, text, logprobs))
            if stream.completion is None or stream.completion.finish_reason == "cancelled":
                raise ApiError(503, "the server is shutting down")  # or else the client has left, and hears nothing
            self._put(Piece(choice, "", stream.logprobs[given:], stream.completion))
        except Exception as error:
            self._put(error)

    def _put(self, item: Piece | Exception) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._pieces.put_nowait, item)
