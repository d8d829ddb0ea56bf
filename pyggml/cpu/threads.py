"""Long-lived worker threads. A run borrows a team of them, and an idle team uses no CPU."""

from __future__ import annotations

import atexit
import os
import sys
import threading
from typing import Any

from pyggml.cpu.interpreter import address_of, ffi, leader, worker
from pyggml.cpu.simd import CACHE_LINE
from pyggml.graph.graph import MAX_THREADS
from pyggml.graph.storage import address, allocate

_system: Any
ffi.cdef("int sched_yield(void); int usleep(unsigned); int SwitchToThread(void); void Sleep(unsigned);")
if sys.platform == "win32":
    _system = ffi.dlopen("kernel32")
    _YIELD_CPU, _SLEEP, _SLEEP_TIME = _system.SwitchToThread, _system.Sleep, 1
else:
    _system = ffi.dlopen(None)
    _YIELD_CPU, _SLEEP, _SLEEP_TIME = _system.sched_yield, _system.usleep, 50


class Team:
    """Workers, and the struct through which they meet the calling thread."""

    def __init__(self) -> None:
        self._memory = allocate(ffi.sizeof("team") + MAX_THREADS * CACHE_LINE)
        self._address = address(self._memory)
        shared: Any = ffi.cast("team *", self._address)
        shared.cursors, shared.sleep_time = self._address + ffi.sizeof("team"), _SLEEP_TIME
        shared.yield_cpu, shared.sleep = address_of(_YIELD_CPU), address_of(_SLEEP)
        self._lead: Any = ffi.cast("void (*)(int64_t, int64_t)", leader())  # cffi releases the GIL for the call
        self._bells: list[threading.Lock] = []  # a worker sleeps on its own, until it is released
        self._workers: list[threading.Thread] = []
        self._dismissed = False

    def run(self, job: int, n_threads: int) -> None:
        """Runs the job struct at an address."""
        while len(self._bells) < n_threads - 1:
            self._hire()
        self._ring(n_threads - 1)
        self._lead(self._address, job)

    def dismiss(self) -> None:
        """Ends the workers."""
        self._dismissed = True
        self._ring(len(self._bells))
        for thread in self._workers:
            thread.join()

    def _ring(self, n_workers: int) -> None:
        for bell in self._bells[:n_workers]:
            if bell.locked():
                bell.release()

    def _hire(self) -> None:
        work: Any = ffi.cast("void (*)(int64_t, int64_t)", worker())
        bell, index = threading.Lock(), len(self._bells) + 1
        bell.acquire()

        def serve() -> None:
            while not self._dismissed and bell.acquire() and not self._dismissed:
                work(self._address, index)

        thread = threading.Thread(target=serve, name=f"pyggml-{index}", daemon=True)
        self._bells.append(bell)  # first, so that no Ctrl-C can make two workers share an index and its scratch
        thread.start()
        self._workers.append(thread)


_idle: list[Team] = []


def run(job: int, n_threads: int) -> None:
    """`Team.run` on a team that nobody else is using."""
    try:
        team = _idle.pop()
    except IndexError:
        team = Team()
    try:
        team.run(job, n_threads)
    finally:
        _idle.append(team)


@atexit.register
def _dismiss_idle_teams() -> None:
    while _idle:
        _idle.pop().dismiss()


if hasattr(os, "register_at_fork"):  # threads do not survive a fork, and Python warns of any that are running
    os.register_at_fork(before=_dismiss_idle_teams, after_in_child=_idle.clear)
