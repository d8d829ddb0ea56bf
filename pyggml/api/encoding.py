"""Encode long texts in one thread, so that many requests at once take no more memory than one."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from pyggml.system.pools import submit

T = TypeVar("T")

_thread = ThreadPoolExecutor(1, "pyggml-encode")


def one_at_a_time(work: Callable[[], T]) -> T:
    """For text that no context limits. Encoding takes 200 bytes a character, which malloc then keeps by thread."""
    context = contextvars.copy_context()  # which says, for one, that a request may download nothing
    return submit(_thread, lambda: context.run(work)).result()
