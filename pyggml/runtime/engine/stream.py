"""An answer that is under way, as its caller sees it. A thread waits by taking turns, a coroutine by `driver.py`."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Self, TypeVar

from pyggml.runtime.engine.completion import Completion, PromptProgress
from pyggml.runtime.engine.driver import Driver, finished
from pyggml.runtime.engine.sampling import TokenLogprob
from pyggml.runtime.engine.strategy import Strategy
from pyggml.runtime.engine.submission import Submission
from pyggml.text.chat.answer import Piece, Text

Event = Piece | Completion

T = TypeVar("T")


class Stream:
    """The pieces of an answer as they come, for `for` or `async for`.

    Leaving a `with` or `async with` block, Ctrl-C or dropping the stream closes it.
    So does leaving an `async for` loop, or cancelling its task.
    """

    def __init__(self, driver: Driver, strategy: Strategy | Callable[[], Strategy]) -> None:
        """A function that makes the strategy is called in another thread. What it raises goes to the reader."""
        self._driver = driver
        self._closed = False
        self._n_reported = 0  # the prompt's tokens that `on_progress` knows of
        self._submission = Submission(driver, strategy)

    @property
    def _strategy(self) -> Strategy | None:
        return self._submission.strategy

    @property
    def completion(self) -> Completion | None:
        """The whole answer, once it has ended or the stream was closed."""
        outcome = self._strategy.request.outcome if self._strategy else None
        return outcome if isinstance(outcome, Completion) else None

    @property
    def logprobs(self) -> list[TokenLogprob]:
        """With the `logprobs` option, an entry for each token so far."""
        return self._strategy.request.logprobs if self._strategy else []

    @property
    def prompt_logprobs(self) -> list[TokenLogprob] | None:
        """With that option, an entry for each token of the prompt but the first. It is whole before any text comes."""
        return self._strategy.request.prompt_logprobs if self._strategy else None

    @property
    def prompt_progress(self) -> PromptProgress | None:
        """None until the prompt is encoded, and once the answer has begun. Any thread may ask, without waiting."""
        strategy = self._strategy
        if strategy is None or strategy.request.is_answering or strategy.request.outcome is not None:
            return None
        request = strategy.request
        return PromptProgress(_n_evaluated(strategy), request.n_prompt, is_waiting=not request.has_started)

    @property
    def is_ready(self) -> bool:
        """Whether the next event is there without waiting."""
        return self._strategy.request.has_news() if self._strategy else self._submission.was_refused

    def events(self) -> Events:
        """Each `Text`, `Reasoning` and `ToolCall` as it comes, and last the `Completion`. For `for` or `async for`."""
        return Events(self)

    def close(self) -> None:
        """Stops the answer, from any thread. Its cells become a stored prefix, which others may reuse or evict."""
        self._closed = True
        self._submission.cancel()

    async def aclose(self) -> None:
        """As `close`, without blocking the event loop while the current step ends."""
        self._close_soon()
        with contextlib.suppress(Exception):  # a refused prompt leaves nothing to stop
            request = (await self._submission.awaited()).request
            if request.outcome is None:
                await finished(self._driver.run_until(lambda: request.outcome is not None))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        while piece := self._next_piece():
            if isinstance(piece, Text):
                return piece.text
        raise StopIteration

    def __aiter__(self) -> AsyncIterator[str]:
        return self._closing_after(self.__anext__)

    async def __anext__(self) -> str:
        while piece := await self._awaited_piece():
            if isinstance(piece, Text):
                return piece.text
        raise StopAsyncIteration

    def __enter__(self) -> Self:
        self._submission.wait()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        try:
            await self._submission.awaited()
        except BaseException:
            self._close_soon()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def __del__(self) -> None:
        if hasattr(self, "_submission"):  # unless making it was interrupted
            self._submission.cancel_soon(drives=False)

    def _next_piece(self) -> Piece | None:
        try:
            strategy = self._submission.wait()
            while True:
                self._driver.scheduler.wait(strategy, functools.partial(_has_news, strategy, self._n_reported))
                is_ready = strategy.request.has_news()  # asked first, so that the last report comes before any text
                self._report_progress(strategy)
                if is_ready:
                    break
        except BaseException:
            self.close()
            raise
        return self._take_piece(strategy)

    async def _awaited_piece(self) -> Piece | None:
        try:
            strategy = await self._submission.awaited()
            while True:
                has_news = functools.partial(_has_news, strategy, self._n_reported)
                if not has_news():
                    await finished(self._driver.run_until(has_news))
                is_ready = strategy.request.has_news()
                if inspect.isawaitable(reported := self._report_progress(strategy)):
                    await reported
                if is_ready:
                    break
        except BaseException:
            self._close_soon()
            raise
        return self._take_piece(strategy)

    def _take_piece(self, strategy: Strategy) -> Piece | None:
        request = strategy.request
        if request.pieces and not self._closed:
            return request.pieces.popleft()
        if isinstance(request.outcome, Exception) and not self._closed:
            self._closed = True
            raise request.outcome
        return None

    def _report_progress(self, strategy: Strategy) -> object:
        """The reader calls `on_progress` itself, so that it runs in the caller's own thread and outside any step."""
        request = strategy.request
        if request.on_progress is None or (n_done := _n_evaluated(strategy)) <= self._n_reported:
            return None
        self._n_reported = n_done
        return request.on_progress(PromptProgress(n_done, request.n_prompt, is_waiting=False))

    async def _closing_after(self, get_next: Callable[[], Awaitable[T]]) -> AsyncIterator[T]:
        """A generator, because the event loop closes one that `async for` has left."""
        try:
            with contextlib.suppress(StopAsyncIteration):
                while True:
                    yield await get_next()
        finally:
            self._close_soon()

    def _close_soon(self) -> None:
        self._closed = True
        self._submission.cancel_soon(drives=True)


class Events:
    """A stream's pieces of every kind, and last its `Completion`."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._has_ended = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        if event := self._stream._next_piece() or self._last_event():
            return event
        raise StopIteration

    def __aiter__(self) -> AsyncIterator[Event]:
        return self._stream._closing_after(self.__anext__)

    async def __anext__(self) -> Event:
        if event := await self._stream._awaited_piece() or self._last_event():
            return event
        raise StopAsyncIteration

    def _last_event(self) -> Completion | None:
        completion = None if self._has_ended else self._stream.completion
        self._has_ended = True
        return completion


def _has_news(strategy: Strategy, n_reported: int) -> bool:
    request = strategy.request
    return request.has_news() or (request.on_progress is not None and _n_evaluated(strategy) > n_reported)


def _n_evaluated(strategy: Strategy) -> int:
    """How many of the prompt's tokens are in the cache or in the current step."""
    request = strategy.request
    outcome = request.outcome
    if request.is_answering or (isinstance(outcome, Completion) and outcome.finish_reason != "cancelled"):
        return request.n_prompt
    try:
        return min(strategy.sequence.length, request.n_prompt)
    except IndexError:  # the step's thread has just taken its cells
        return 0
