"""How much memory this process holds, and giving back what it no longer needs."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import sys
from collections.abc import Iterator


def own_memory() -> int:
    """The bytes in memory that are not pages of files, which the system can drop."""
    import psutil

    usage = psutil.Process().memory_info()
    return int(usage.rss - getattr(usage, "shared", 0))


def give_back_memory() -> None:
    """Frees what only cycles of references hold, and has glibc return its free pages to the system."""
    gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """For work such as an import, which makes very many objects that the collector would search in vain."""
    was_enabled = gc.isenabled()
    try:
        if was_enabled:  # else another thread's pause could end here, and nobody would end ours
            gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()
