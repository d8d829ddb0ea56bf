"""Compiles a graph's missing kernels in several processes at once. Threads would only take turns, in Python and LLVM.

Each process claims the next kernel by making a file, and stores the code in the cache. The assistants are only an
aid: whatever they fail to leave there is compiled as usual when it is needed.
"""

from __future__ import annotations

import contextlib
import gc
import os
import pickle
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from pyggml.cpu.kernel_cache import Wanted, cache_folder
from pyggml.cpu.kernel_sources import SOURCES, modules_of
from pyggml.system.assistants import assistant
from pyggml.system.cores import default_threads
from pyggml.system.forking import no_fork
from pyggml.system.memory import uncollected

KERNELS_A_PROCESS = 3  # starting one takes as long as compiling so many
MAX_PROCESSES = 6  # by then the largest kernel sets the time


def precompile(missing: Iterable[Wanted], n_threads: int) -> None:
    """Returns when the kernels are in the cache, or at once if this process is best left to compile them alone."""
    kernels = sorted((wanted for wanted in missing if wanted.kernel.__module__ in SOURCES), key=_size, reverse=True)
    n_processes = min(n_threads, default_threads(), len(kernels) // KERNELS_A_PROCESS, MAX_PROCESSES)
    if n_processes < 2:
        return
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        cache_folder().mkdir(parents=True, exist_ok=True)
        claims = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=cache_folder())))
        (claims / "kernels").write_bytes(pickle.dumps(kernels))
        assistants = [
            stack.enter_context(assistant(__name__, str(claims), PYGGML_CACHE=str(cache_folder().parent)))
            for _ in range(n_processes - 1)
        ]
        _compile_unclaimed(kernels, claims)
        for process in filter(None, assistants):
            process.wait()


def _size(wanted: Wanted) -> int:
    """The slowest to compile should start first, and those are the kernels with the most source behind them."""
    return sum(len(SOURCES[module]) for module in modules_of(wanted.kernel.__module__, wanted.variant))


def _compile_unclaimed(kernels: list[Wanted], claims: Path) -> None:
    with no_fork, uncollected():
        for index, (kernel, variant) in enumerate(kernels):
            with contextlib.suppress(FileExistsError):
                (claims / str(index)).touch(exist_ok=False)
                kernel(*variant)


if __name__ == "__main__":
    gc.disable()
    _claims = Path(sys.argv[1])
    _compile_unclaimed(pickle.loads((_claims / "kernels").read_bytes()), _claims)
    os._exit(0)  # the parent is waiting, and Python would take a while to free what Numba made
