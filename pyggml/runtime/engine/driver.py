"""Does for coroutines what would block their event loop: encoding prompts, and taking turns at the scheduler's steps.

One thread waits on behalf of all of an LLM's coroutines, however many there are, and only while any of them waits.
To the scheduler it is a caller like any other, so coroutines and threads share one batch.
"""

from __future__ import annotations

import atexit
import contextlib
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from pyggml.runtime.engine.scheduler import Scheduler
from pyggml.system.forking import at_fork
from pyggml.system.pools import submit

N_ENCODERS = 2  # so that one long prompt holds up no other; more would only take the GIL from the loop

T = TypeVar("T")


class _Watch(NamedTuple):
    is_met: Callable[[], bool]
    future: Future[None]


class Driver:
    """Any thread may call it. Only the methods that say so wait."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.reset()
        _all.add(self)

    def reset(self) -> None:
        """Forgets all threads and those who wait, as a forked child must."""
        self._lock = threading.RLock()  # a stream's finalizer may come in at any point
        self._watches: list[_Watch] = []
        self._is_driving = False
        self._threads: list[threading.Thread] = []  # the one that drives, and any that are just ending
        self._encoders: ThreadPoolExecutor | None = None

    def prepare(self, work: Callable[[], T]) -> Future[T]:
        """Runs what comes before a request's first step."""
        with self._lock:
            self._encoders = self._encoders or ThreadPoolExecutor(N_ENCODERS, "pyggml-encode")
            return submit(self._encoders, work)

    def run_until(self, is_met: Callable[[], bool]) -> Future[None]:
        """Runs steps until the condition holds, which must be so at the latest when some request has ended."""
        future = Future[None]()
        with self._lock:
            self._watches.append(_Watch(is_met, future))
            # At exit, Python closes the coroutines that are left, and would wait for ever for a thread to start.
            if not self._is_driving and not sys.is_finalizing():
                thread = threading.Thread(target=self._drive, name="pyggml-drive", daemon=True)
                thread.start()
                self._is_driving = True
                self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        return future

    def finish_preparing(self) -> None:
        """Waits until every request that was made has reached the scheduler."""
        with self._lock:
            encoders = self._encoders
            self._encoders = None
        if encoders:
            encoders.shutdown()

    def join(self) -> None:
        """Waits for the thread, which ends once the requests have."""
        for thread in self._threads:
            thread.join()

    def abandon(self) -> None:
        """Ends the thread after its current step, whoever still waits."""
        with self._lock:
            self._watches = []
        self.join()

    def _drive(self) -> None:
        while self._notify():
            try:
                self.scheduler.advance(needless=self._has_news)
            except BaseException as error:  # a caller that took the turn itself would get it too
                self._notify(error)

    def _has_news(self) -> bool:
        watches = tuple(self._watches)
        return not watches or any(watch.is_met() for watch in watches)

    def _notify(self, error: BaseException | None = None) -> bool:
        """Wakes those whose wait is over, or after an `error` all. Says whether the thread is to go on."""
        with self._lock:
            watches = self._watches
            self._watches = []
            over = []
            for watch in watches:
                is_met = watch.is_met()
                if is_met or error:
                    over.append((watch.future, None if is_met else error))
                else:
                    self._watches.append(watch)
            goes_on = self._is_driving = bool(self._watches or error)
        for future, failure in over:
            if failure:
                future.set_exception(failure)
            else:
                future.set_result(None)
        return goes_on


async def finished(future: Future[T]) -> T:
    """The future's result. Unlike `asyncio.wrap_future`, cancelling the task leaves the work alone."""
    import asyncio

    loop = asyncio.get_running_loop()
    event = asyncio.Event()

    def wake(_: object) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has been closed
            loop.call_soon_threadsafe(event.set)

    if not future.done():
        future.add_done_callback(wake)
        await event.wait()
    return future.result()


def is_in_event_loop() -> bool:
    """Whether the calling thread runs an asyncio loop. A program without one is spared the import."""
    asyncio = sys.modules.get("asyncio")
    with contextlib.suppress(RuntimeError, AttributeError):  # there is none, or another thread is importing it
        return bool(asyncio and asyncio.get_running_loop())
    return False


def _abandon_all() -> None:
    """No step may run while the interpreter frees its memory."""
    for driver in list(_all):
        driver.abandon()


def _reset_all() -> None:
    for driver in _all:
        driver.reset()


_all = weakref.WeakSet[Driver]()
atexit.register(_abandon_all)
at_fork(after_in_child=_reset_all)
