"""A progress bar for work that may take a while, such as reading a large model's weights."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pyggml.system.log import LOG

MIN_BYTES = 512 << 20  # less takes about a second


@contextmanager
def byte_progress(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with each number of bytes done. The bar shows on a terminal's stderr, then vanishes.

    It is there by default, or the program would seem to hang. A log level above WARNING hides it.
    """
    if total >= MIN_BYTES:
        LOG.debug("%s: %.1f GB", description, total / 1e9)
    if total < MIN_BYTES or not (sys.stderr and sys.stderr.isatty() and LOG.isEnabledFor(logging.WARNING)):
        yield lambda n_bytes: None
        return
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress

    columns = *Progress.get_default_columns(), DownloadColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        task = progress.add_task(description, total=total)
        yield lambda n_bytes: progress.advance(task, n_bytes)
