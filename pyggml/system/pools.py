"""Python's thread pools take no work once the main thread has ended, although other threads may go on for days."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def submit(pool: ThreadPoolExecutor, work: Callable[..., T], *arguments: object) -> Future[T]:
    """As `pool.submit`. If the pool refuses, the caller's thread does the work."""
    try:
        return pool.submit(work, *arguments)
    except RuntimeError:
        future = Future[T]()
    try:
        future.set_result(work(*arguments))
    except Exception as error:
        future.set_exception(error)
    return future
